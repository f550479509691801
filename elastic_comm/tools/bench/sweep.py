"""What to measure, and the measuring itself, which every rank does."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from elastic_comm.core.calls import TYPE_NAMES, dtype_of
from elastic_comm.errors import ConfigError
from elastic_comm.tools.bench.timing import seconds_per_call
from elastic_comm.tools.bench.workload import REDUCING, ROOTED, WORKS_IN_PLACE, BenchWorkload, Case

if TYPE_CHECKING:
    from elastic_comm.api.communicator import Communicator

Row = dict[str, Any]


def dtype_named(name: str) -> np.dtype[Any]:
    """One at a time, since the narrow floats take most of a second to import."""
    return dtype_of(TYPE_NAMES.index(name))


@dataclass(frozen=True)
class Sweep:
    """It holds only what JSON can."""

    collective: str
    sizes: list[int]
    dtypes: list[str]
    ops: list[str]
    root: int
    algo: str
    device: str
    symmetric: bool
    seconds: float
    iters: int | None
    warmup_iters: int

    def cases(self, ranks: int) -> list[Case]:
        if self.root >= ranks:
            raise ConfigError(f"--root {self.root} is not a rank from 0 to {ranks - 1}")
        if self.collective == "sendrecv" and ranks == 1:
            raise ConfigError("sendrecv needs two ranks or more")
        cases = (
            Case.of_size(self.collective, ranks, nbytes, dtype_named(dtype), op, self.root)
            for dtype in self.dtypes
            for op in self.ops
            if (dtype, op) != ("bool", "avg")
            for nbytes in self.sizes
        )
        return list(dict.fromkeys(cases))  # Small sizes may round to the same count.


def bind(comm: "Communicator", workload: BenchWorkload) -> Callable[[], object]:
    """The workload's call, with nothing left to look up while it is timed."""
    case, x, out = workload.case, workload.input, workload.output
    if case.collective == "barrier":
        return comm.barrier
    if case.collective == "sendrecv":
        return partial(_pass_on, comm, x, out)
    off_root = workload.rank != case.root
    if case.collective == "scatter" and off_root:
        x = None
    implied = out is x and case.collective in ("all_reduce", "reduce", "broadcast")
    unused = case.collective in ("reduce", "gather") and off_root
    out = None if implied or unused else out
    op = (case.op,) if case.collective in REDUCING else ()
    root = (case.root,) if case.collective in ROOTED else ()
    # By position, since `partial` builds a dict for each call with keywords.
    arguments = (*root, out) if case.collective == "broadcast" else (out, *op, *root)
    return partial(getattr(comm, case.collective), x, *arguments)


def _pass_on(comm: "Communicator", x: Any, out: Any) -> None:
    with comm.batch():
        comm.send(x, (comm.rank + 1) % comm.size)
        comm.recv(out, (comm.rank - 1) % comm.size)


def across_ranks(comm: "Communicator", op: str, value: float) -> float:
    return float(comm.all_reduce(np.array([value], np.float64), op=op)[0])


class Bench:
    def __init__(self, comm: "Communicator", sweep: Sweep) -> None:
        self._comm, self._sweep = comm, sweep
        self._library: Any = np
        if sweep.device == "cuda":
            import cupy

            self._library = cupy
            for name in sweep.dtypes:
                try:
                    cupy.empty(1, dtype_named(name))
                except (TypeError, ValueError):
                    raise ConfigError(f"this CuPy has no arrays of type {name}") from None

    def rows(self) -> Iterator[Row]:
        for case in self._sweep.cases(self._comm.size):
            name = case.collective
            yield {
                "collective": name,
                "ranks": case.ranks,
                "bytes": case.nbytes,
                "count": case.count,
                "type": case.dtype.name,
                "op": case.op if name in REDUCING else None,
                "root": case.root if name in ROOTED else None,
                "out_of_place": self._measure(case, in_place=False),
                "in_place": self._measure(case, in_place=True) if name in WORKS_IN_PLACE else None,
            }

    def _measure(self, case: Case, in_place: bool) -> Row:
        comm, sweep = self._comm, self._sweep
        workload = BenchWorkload(
            case, comm.rank, in_place=in_place, library=self._library, empty=self._empty
        )
        call = bind(comm, workload)

        def whole_call() -> None:
            call()
            self._finish()

        wrong = workload.wrong_elements(whole_call)
        for _ in range(sweep.warmup_iters):
            whole_call()
        seconds = seconds_per_call(
            call,
            partial(across_ranks, comm, "max"),
            seconds=sweep.seconds,
            calls=sweep.iters,
            finish=self._finish,
        )
        # The first check met a plan and buffers that were new, and this one meets used ones.
        wrong = max(wrong, workload.wrong_elements(whole_call))
        algbw = case.nbytes / seconds / 1e9
        return {
            "time_us": seconds * 1e6,
            "algbw_gb_per_s": algbw,
            "busbw_gb_per_s": algbw * case.bus_factor,
            "wrong": int(across_ranks(comm, "sum", wrong)),
        }

    def _empty(self, elements: int, dtype: np.dtype[Any]) -> Any:
        allocator = self._comm if self._sweep.symmetric else self._library
        return allocator.empty((elements,), dtype)

    def _finish(self) -> None:
        if self._library is not np:
            self._library.cuda.get_current_stream().synchronize()
            if error := self._comm.async_error():
                raise error


def join(sweep: Sweep) -> "Communicator":
    """Joins the job that the environment names, or makes a group of one."""
    import elastic_comm as ec
    from elastic_comm.config import Config

    # There is no step after which to leave, so SIGTERM keeps its usual meaning.
    settings = {"algo": sweep.algo, "leave_on_sigterm": False}
    if sweep.device == "cpu":
        comm = ec.init(config=settings)
    else:
        import cupy

        device = (Config.load().local_rank or 0) % cupy.cuda.runtime.getDeviceCount()
        cupy.cuda.Device(device).use()
        comm = ec.init(config=settings, device=device)
    if comm.joined_late:
        comm.close()
        raise ConfigError(f"job {comm.job!r} is already running; give the bench a job of its own")
    return comm
