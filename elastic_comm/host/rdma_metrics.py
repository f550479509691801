"""Shows a worker's rails to Prometheus."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from elastic_comm.host.rdma import Rdma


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
        meaning = "Times that a worker with RDMA devices had to do without them."
        fallbacks = CounterMetricFamily("elastic_comm_rdma_fallbacks", meaning, labels=names)
        fallbacks.add_metric(self._labels, totals.fallbacks)
        yield fallbacks
