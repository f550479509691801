"""Turns a worker's running totals into Prometheus series, at the time of a scrape."""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from elastic_comm.telemetry.meter import StepMeter
from elastic_comm.telemetry.source import Source

RECENT_SECONDS = 30.0  # Ratios cover between one and two of these, however often they are read.

Rows = Mapping[tuple[str, ...], float]


class _Totals(NamedTuple):
    time: float
    committed: float
    lost: float
    blocked: float
    hidden: float
    collectives: dict[tuple[str, str], tuple[int, float, int, float]]


class WorkerCollector(Collector):
    def __init__(self, source: Source, meter: StepMeter) -> None:
        self._source, self._meter, self._recorder = source, meter, source.engine.recorder
        self._lock = threading.Lock()
        self._older = self._newer = _Totals(time.monotonic(), 0, 0, 0, 0, {})
        self._hidden = 0.0

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            now, blocked, hidden = self._recorder.times()
            # A wait is counted a moment after its call, and a counter must never fall.
            self._hidden = max(self._hidden, hidden)
            lost, collectives = sum(self._meter.lost.values()), self._recorder.collectives()
            totals = _Totals(now, self._meter.committed, lost, blocked, self._hidden, collectives)
            if now - self._newer.time >= RECENT_SECONDS:
                self._older, self._newer = self._newer, totals
            older = self._older
        yield from self._place()
        yield from self._steps(totals, older)
        yield from self._collectives(totals, older)
        yield from self._transports(totals)

    def _family(self, name: str, meaning: str, rows: Rows, labels: Sequence[str] = ()) -> Metric:
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"elastic_comm_{name}", meaning, labels=["training_job", "member", *labels])
        for values, value in rows.items():
            family.add_metric([self._source.config.job, self._source.member_id, *values], value)
        return family

    def _place(self) -> Iterator[Metric]:
        generation = self._source.generation
        place = str(generation.rank) if generation else "", self._source.lifecycle.member.host
        yield self._family("member_info", "Where the member stands.", {place: 1}, ("rank", "host"))

    def _steps(self, totals: _Totals, older: _Totals) -> Iterator[Metric]:
        meter = self._meter
        for name, meaning, value in (
            ("compute", "Time of committed steps outside calls.", meter.compute),
            ("waiting", "Time in calls until the last rank had arrived.", meter.waiting),
            ("transfer", "Time in calls after the last rank had arrived.", meter.transfer),
            ("late", "Time by which this rank arrived after the first.", meter.late),
            ("exposed", "Time in which a call kept the worker from computing.", totals.blocked),
            ("hidden", "Time in which a call ran while the worker computed.", totals.hidden),
        ):
            yield self._family(f"{name}_seconds_total", meaning, {(): value})
        lost: Rows = {(phase,): seconds for phase, seconds in meter.lost.items()}
        yield self._family("lost_seconds_total", "Time lost to changes.", lost, ("phase",))
        rows = _share(totals.hidden - older.hidden, totals.blocked - older.blocked)
        yield self._family("hidden_ratio", "Recent share of calls' time under compute.", rows)
        rows = _share(totals.committed - older.committed, totals.lost - older.lost)
        yield self._family("goodput_ratio", "Recent share of time in committed steps.", rows)

    def _collectives(self, totals: _Totals, older: _Totals) -> Iterator[Metric]:
        labels, counts = ("collective", "device"), totals.collectives
        for index, (name, meaning) in enumerate(
            (
                ("calls", "Calls that succeeded."),
                ("seconds", "Their time, with that of waiting for other ranks."),
                ("bytes", "The larger of their input and output."),
                ("bus_bytes", "Their bytes times the bus factor of nccl-tests."),
            )
        ):
            rows: Rows = {key: count[index] for key, count in counts.items()}
            yield self._family(f"collective_{name}_total", meaning, rows, labels)
        bandwidths: dict[tuple[str, ...], float] = {}
        for key, (_, seconds, _, bus_bytes) in counts.items():
            _, seconds_before, _, bus_bytes_before = older.collectives.get(key, (0, 0, 0, 0))
            if seconds > seconds_before:
                bandwidths[key] = (bus_bytes - bus_bytes_before) / (seconds - seconds_before)
        name = "collective_bus_bandwidth_bytes_per_second"
        yield self._family(name, "Recent bus bytes over time in calls.", bandwidths, labels)

    def _transports(self, totals: _Totals) -> Iterator[Metric]:
        moved: dict[tuple[str, ...], float] = {}
        errors: dict[tuple[str, ...], float] = {}
        for transport, (sent, received, lost) in self._recorder.traffic().items():
            moved[transport, "sent"], moved[transport, "received"] = sent, received
            errors[transport,] = lost
        on_gpu = [count[3] for (_, device), count in totals.collectives.items() if device == "cuda"]
        if on_gpu:
            moved["cuda", "sent"] = moved["cuda", "received"] = sum(on_gpu)
        yield self._family("transport_bytes_total", "Payload.", moved, ("transport", "direction"))
        yield self._family("transport_errors_total", "Links that broke.", errors, ("transport",))


def _share(part: float, rest: float) -> Rows:
    return {(): part / (part + rest)} if part + rest > 0 else {}
