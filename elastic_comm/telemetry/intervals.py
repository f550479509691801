"""Sums a worker's measurements up into the few numbers that the controller compares."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from statistics import median

from elastic_comm.backend.generation import Generation
from elastic_comm.core import _engine
from elastic_comm.proto import telemetry_pb2 as tpb
from elastic_comm.telemetry.meter import ClosedInterval, ReceiveStats

SLOWEST_LINKS = 3
LINK_BYTES_MIN = 16 << 10  # Less than this arrives in one piece, however slow the link is.
CALLS_IN_INTERVAL_MIN = 10


def summarise(closed: ClosedInterval, generation: Generation) -> tpb.Window:
    compute, waiting, transfer, late, load, receive_stats = zip(*closed.steps, strict=True)
    count = len(compute)
    interval = tpb.Window(
        number=closed.number,
        step_seconds=(sum(compute) + sum(waiting) + sum(transfer)) / count,
        compute_seconds=_lower_quartile(compute),
        mean_compute_seconds=sum(compute) / count,
        waiting_seconds=sum(waiting) / count,
        transfer_seconds=sum(transfer) / count,
        late_seconds=sum(late) / count,
        load=_lower_quartile(load),
    )
    _add_links(interval, receive_stats, generation)
    return interval


def _lower_quartile(values: Sequence[float]) -> float:
    """Other work on a host lengthens some of the steps; a slow rank is slow in all of them."""
    return sorted(values)[len(values) // 4]


def _add_links(
    interval: tpb.Window, totals: Sequence[ReceiveStats], generation: Generation, scale: float = 1.0
) -> None:
    history = defaultdict(list)
    for rank, total, nanoseconds in itertools.chain.from_iterable(totals):
        history[rank].append((total, nanoseconds))
    links = []
    for rank, readings in history.items():
        steps = [(b[0] - a[0], b[1] - a[1]) for a, b in itertools.pairwise(readings)]
        if steps and (nbytes := median(step[0] for step in steps)) >= LINK_BYTES_MIN:
            seconds = median(step[1] for step in steps) * 1e-9
            links.append(tpb.LinkSample(rank=rank, bytes=nbytes * scale, seconds=seconds * scale))
    # Loopback is no measure for a network.
    host = generation.members[generation.rank].host
    links = [link for link in links if generation.members[link.rank].host != host] or links
    if links:
        links.sort(key=lambda link: link.seconds / link.bytes, reverse=True)
        interval.slowest_links.extend(links[:SLOWEST_LINKS])
        interval.usual_link.CopyFrom(links[len(links) // 2])


class IntervalsOutsideSteps:
    """For a worker that makes collectives outside `steps`: the share of time that it computes."""

    def __init__(self, recorder: _engine.Recorder) -> None:
        self._recorder = recorder
        self._generation = self._calls = 0
        self._began = self._blocked = 0.0
        self._receive_stats: ReceiveStats = []

    def forget(self) -> None:
        self._generation = 0

    def close(self, generation: Generation, calls: int) -> tpb.Window | None:
        """`calls` counts the collectives of the whole group in this generation."""
        goes_on = generation.number == self._generation
        if goes_on and 0 <= calls - self._calls < CALLS_IN_INTERVAL_MIN:
            return None
        now, blocked, _ = self._recorder.times()
        receive_stats, interval = generation.native.receive_stats(), None
        if goes_on:
            seconds = now - self._began
            share = min((blocked - self._blocked) / seconds, 1.0)
            interval = tpb.Window(
                step_seconds=1,
                compute_seconds=1 - share,
                mean_compute_seconds=1 - share,
                transfer_seconds=share,
                load=1,
            )
            _add_links(interval, [self._receive_stats, receive_stats], generation, 1 / seconds)
        self._generation, self._calls = generation.number, calls
        self._began, self._blocked, self._receive_stats = now, blocked, receive_stats
        return interval
