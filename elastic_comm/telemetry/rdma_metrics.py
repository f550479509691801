"""Shows a worker's rails to Prometheus."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from elastic_comm.host.rdma.transport import Rdma

_FALLBACKS = "Times that a worker with RDMA devices had to do without them."
_DIRECT_FALLBACKS = "Times that a worker's RDMA devices turned out not to reach its GPU's memory."
_WRITTEN = "Bytes that RDMA devices wrote straight into inboxes."


class RailCollector(Collector):
    def __init__(self, rdma: Rdma, job: str, member_id: str) -> None:
        self._rdma, self._labels = rdma, [job, member_id]

    def collect(self) -> Iterator[Metric]:
        totals, names = self._rdma.latest, ["training_job", "member"]
        # Every port from zero, so that rate() sees its first failure.
        failures = {port: totals.failures[port] for port in {*totals.rails, *totals.failures}}
        rails = {port: totals.rails[port] for port in failures}
        for kind, name, meaning, values in (
            (CounterMetricFamily, "rail_sent_bytes", "Bytes sent on rails.", totals.sent_bytes),
            (CounterMetricFamily, "rail_failures", "Rails that failed.", failures),
            (GaugeMetricFamily, "rails", "Rails that work.", rails),
        ):
            family = kind(f"elastic_comm_{name}", meaning, labels=[*names, "port"])
            for port, value in values.items():
                family.add_metric([*self._labels, port], value)
            yield family
        direct = self._rdma.gpudirect
        name = "elastic_comm_inbox_received_bytes_total"
        written = CounterMetricFamily(name, _WRITTEN, labels=[*names, "memory"])
        for memory in ("pinned", "gpu"):
            written.add_metric([*self._labels, memory], direct.bytes_received(memory == "gpu"))
        yield written
        for name, meaning, count in (
            ("rdma_fallbacks", _FALLBACKS, totals.fallbacks),
            ("gpudirect_fallbacks", _DIRECT_FALLBACKS, direct.fallbacks),
            ("gpudirect_sent_bytes", "Bytes sent straight from device memory.", direct.bytes_sent),
        ):
            counter = CounterMetricFamily(f"elastic_comm_{name}", meaning, labels=names)
            counter.add_metric(self._labels, count)
            yield counter
