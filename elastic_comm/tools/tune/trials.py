"""What to time, and the timing itself, which every rank does.

A candidate runs under a table that names it, on the job's own group. So what is timed is what a
worker does once it has that table.
"""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from elastic_comm.api.communicator import Communicator
from elastic_comm.backend.tuned import section_of, shape_of
from elastic_comm.config.tuning import CHOICES, HALF, NCCL_HALF, Entry, Table
from elastic_comm.core.calls import IN_BLOCKS, Collective, Signature, code_of
from elastic_comm.cuda.intranode.plans import Geometry
from elastic_comm.dispatch import backends
from elastic_comm.dispatch.routing import Query, route
from elastic_comm.errors import ConfigError
from elastic_comm.tools.bench.sweep import CheckedCall, Row, join
from elastic_comm.tools.bench.workload import Case
from elastic_comm.tools.tune import candidates, site, verdict

_BANDWIDTH_BYTES_MIN = 64 << 20
_TYPES: list[np.dtype[Any]] = [np.dtype(np.float32), np.dtype(np.float16)]


@dataclass(frozen=True)
class Trials:
    """It holds only what JSON can. `smallest` and `largest` bound the bytes of the larger array."""

    collectives: list[str]
    smallest: int
    largest: int
    device: str
    symmetric: bool
    seconds: float
    rounds: int
    allow_rounding: bool = False

    def cases(self, ranks: int) -> list[Case]:
        """One for each power of two in a message or a block."""
        if ranks < 2:
            raise ConfigError("tune needs two ranks or more: give -n, or start it under `run`")
        counts = [1 << exponent for exponent in range(self.largest.bit_length())]
        cases = [
            case
            for name in self.collectives
            for dtype in _TYPES[: 1 + (name + HALF in CHOICES[self.device])]
            for count in ([0] if name == "barrier" else counts)
            if self.smallest <= (case := Case(name, ranks, count, dtype)).nbytes <= self.largest
            or not count
        ]
        if not cases:
            raise ConfigError("no size from -b to -e gives a message or block of a power of two")
        return cases

    def stands_for_larger(self, case: Case) -> bool:
        """Whether it is the last on a GPU, and so large that only bandwidth counts."""
        is_last = 2 * case.nbytes > self.largest
        return self.device == "cuda" and is_last and case.nbytes >= _BANDWIDTH_BYTES_MIN


def rows_of_job(trials: Trials) -> Generator[Row, None, None]:
    """On rank 0 a row that describes the job, and then one for each case. Elsewhere nothing."""
    with join(trials.device, algo="auto", cuda_protocol="auto", tuning=()) as comm:
        cases = trials.cases(comm.size)
        yield from (row for row in Tuner(comm, trials).rows(cases) if comm.rank == 0)


class Tuner:
    def __init__(self, comm: Communicator, trials: Trials) -> None:
        self._comm, self._trials, self._group = comm, trials, comm._usable_group()
        self._shape = shape_of(self._group.topology, trials.device)
        self._without_nccl = site.why_no_nccl(comm) if trials.device == "cuda" else None

    def rows(self, cases: Sequence[Case]) -> Iterator[Row]:
        yield {
            "shape": self._shape._asdict(),
            "options": asdict(self._trials),
            "without_nccl": self._without_nccl,
            **site.describe(self._comm),
        }
        previous: dict[str, str | None] = {}
        for case in cases:
            if names := self._candidates(case):
                times, wrong = self._measure(case, names)
                right = {name: times[name] for name in names if name == names[0] or not wrong[name]}
                section = section_of(_signature(case), self._trials.device)
                choice = best = verdict.choose(right, names[0], previous.get(section))
                if best == NCCL_HALF and not self._trials.allow_rounding:
                    del right[NCCL_HALF]
                    choice = verdict.choose(right, names[0], previous.get(section))
                previous[section] = choice
                yield {
                    "collective": section,
                    "bytes": _block_bytes(case),
                    "default": names[0],
                    "choice": choice,
                    "holds_above": self._trials.stands_for_larger(case),
                    "withheld": best if best != choice else None,
                    "time_us": times,
                    "wrong": wrong,
                }

    def _candidates(self, case: Case) -> list[str]:
        group, collective = self._group, Collective[case.collective.upper()]
        if self._trials.device == "cpu":
            return candidates.on_host(collective, group.topology, _block_bytes(case))
        signature = _signature(case)
        transports = group.services.config.transports
        query = Query(collective, True, transports, group.size, group.shares_memory)
        geometry = self._geometry(signature) if route(query).backend is backends.intranode else None
        return candidates.on_gpu(signature, query, geometry, self._without_nccl is None)

    def _geometry(self, signature: Signature) -> Geometry | None:
        from elastic_comm.cuda.intranode.device_group import DeviceGroup

        kernels = self._comm._dispatcher.backends.get(backends.intranode)
        found = kernels.connect(self._group, signature)
        return found.geometry if isinstance(found, DeviceGroup) else None

    def _measure(
        self, case: Case, names: list[str]
    ) -> tuple[dict[str, list[float]], dict[str, int]]:
        """Each candidate's time in each round, and its wrong elements."""
        trials = self._trials
        in_place = Collective[case.collective.upper()] not in IN_BLOCKS  # As programs call them.
        call = CheckedCall(
            self._comm, case, trials.device, symmetric=trials.symmetric, in_place=in_place
        )
        times: dict[str, list[float]] = {name: [] for name in names}
        wrong = dict.fromkeys(names, 0)
        for index in range(trials.rounds):
            first = index % len(names)
            for name in names[first:] + names[:first]:
                self._use(case, None if name == names[0] else name)
                if index == 0:
                    wrong[name] = call.wrong_elements()
                call.run()  # It makes the plan.
                seconds = call.seconds_per_call(trials.seconds / trials.rounds)
                times[name].append(round(1e6 * seconds, 3))
                if index == trials.rounds - 1:
                    wrong[name] = max(wrong[name], call.wrong_elements())
        return times, wrong

    def _use(self, case: Case, choice: str | None) -> None:
        section = section_of(_signature(case), self._trials.device)
        entries = [Entry(section, _block_bytes(case).bit_length(), choice)] if choice else []
        self._comm._dispatcher.use_tuning(self._group, [Table(self._shape, tuple(entries))])
        self._comm._take_slow_path()


def _signature(case: Case) -> Signature:
    return Signature(Collective[case.collective.upper()], code_of(case.dtype), elements=case.count)


def _block_bytes(case: Case) -> int:
    return case.count * case.dtype.itemsize
