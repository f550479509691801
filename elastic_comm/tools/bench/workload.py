"""One rank's arrays for a collective, and the result that they must give."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

COLLECTIVES = (
    *("all_reduce", "reduce", "broadcast", "all_gather", "reduce_scatter"),
    *("all_to_all", "gather", "scatter", "sendrecv", "barrier"),
)
REDUCING = frozenset({"all_reduce", "reduce", "reduce_scatter"})
ROOTED = frozenset({"reduce", "broadcast", "gather", "scatter"})
WORKS_IN_PLACE = frozenset({*REDUCING, *ROOTED, "all_gather"})
_JOINS = frozenset({"all_gather", "gather", "all_to_all"})  # The output has a block of each rank.
_CUTS = frozenset({"reduce_scatter", "scatter", "all_to_all"})  # The input has one for each.

# Inputs repeat, so that checking needs neither much time nor much memory. The period is a prime, so
# that a misplaced slice shows.
PERIOD = 4093
_PERIODS_AT_ONCE = 256
_VALUE_MAX = 100
_RIVALS = 4  # For a minimum or maximum. Among many more, a lost one would seldom show.
_PRODUCT_FACTORS = 8  # Each is 1 or 2, and 256 is within the range of every float.
_DIGITS = {
    "float8_e5m2": 3,
    "float8_e4m3fn": 4,
    "bfloat16": 8,
    "float16": 11,
    "float32": 24,
    "float64": 53,
}
_UFUNCS = {"sum": np.add, "avg": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}


@dataclass(frozen=True)
class Case:
    """`count` is the number of elements in the message, or in one rank's block."""

    collective: str
    ranks: int
    count: int
    dtype: np.dtype[Any]
    op: str = "sum"
    root: int = 0

    @classmethod
    def of_size(
        cls, collective: str, ranks: int, nbytes: int, dtype: np.dtype[Any], op: str, root: int
    ) -> "Case":
        """Rounds `nbytes`, the size of the larger array, down to whole elements but not to none."""
        blocks = ranks if collective in _JOINS | _CUTS else 1
        count = 0 if collective == "barrier" else max(nbytes // (blocks * dtype.itemsize), 1)
        return cls(collective, ranks, count, dtype, op, root)

    @property
    def input_elements(self) -> int:
        return self.count * (self.ranks if self.collective in _CUTS else 1)

    @property
    def output_elements(self) -> int:
        return self.count * (self.ranks if self.collective in _JOINS else 1)

    @property
    def nbytes(self) -> int:
        return max(self.input_elements, self.output_elements) * self.dtype.itemsize

    @property
    def bus_factor(self) -> float:
        """Bytes over the busiest link for each byte of the message, as nccl-tests counts them."""
        share = (self.ranks - 1) / self.ranks
        if self.collective == "all_reduce":
            return 2 * share
        return share if self.collective in _JOINS | _CUTS else 1.0


@functools.lru_cache(maxsize=256)
def contribution(dtype: np.dtype[Any], op: str, rank: int, ranks: int) -> NDArray[Any]:
    """One period of a rank's input. No partial result is rounded, in whatever order ranks reduce.

    Where not all ranks can take part at one position, they take turns.
    """
    lowest, highest, at_once = 1, _VALUE_MAX, ranks
    if dtype == np.bool_:
        lowest, highest, at_once = 0, 1, 2
    elif op in ("min", "max"):
        at_once = _RIVALS
    elif "float" in dtype.name:
        exact = 1 << _DIGITS[dtype.name]  # So are all whole numbers below it.
        if op == "prod":
            highest, at_once = 2, _PRODUCT_FACTORS
        else:
            at_once = min(ranks, exact // 4)
            highest = min(highest, exact // at_once)
    values = np.random.default_rng(rank).integers(lowest, highest, PERIOD, endpoint=True)
    if op == "prod" and dtype.kind in "iu":
        values |= 1  # Even factors would soon make every product 0.
    values[(np.arange(PERIOD) + rank) % ranks >= at_once] = {"prod": 1, "min": highest}.get(op, 0)
    return values.astype(dtype)


@functools.lru_cache(maxsize=16)
def _reduced(dtype: np.dtype[Any], op: str, ranks: int) -> NDArray[Any]:
    floating = "float" in dtype.name
    wide = np.dtype(f"f{max(dtype.itemsize, 4)}") if floating else dtype
    periods = (contribution(dtype, op, rank, ranks).astype(wide) for rank in range(ranks))
    total: NDArray[Any] = functools.reduce(_UFUNCS[op], periods)
    if op == "avg":
        total = total / wide.type(ranks) if floating else total.astype(np.int64) // ranks
    return total.astype(dtype)


def _bits(array: Any) -> Any:
    return array.view(f"u{array.dtype.itemsize}")


class BenchWorkload:
    """`library` is NumPy or CuPy, and `empty` allocates arrays of it from (elements, dtype)."""

    def __init__(
        self,
        case: Case,
        rank: int,
        *,
        in_place: bool,
        library: ModuleType = np,
        empty: Callable[[int, np.dtype[Any]], Any] = np.empty,
    ) -> None:
        self.case, self.rank, self.in_place, self._library = case, rank, in_place, library
        if not in_place:
            self.input = empty(case.input_elements, case.dtype)
            self.output = empty(case.output_elements, case.dtype)
            return
        whole = empty(max(case.input_elements, case.output_elements), case.dtype)
        own = whole[rank * case.count : (rank + 1) * case.count]
        self.input = whole if case.input_elements == whole.size else own
        self.output = whole if case.output_elements == whole.size else own

    def wrong_elements(self, call: Callable[[], object]) -> int:
        """Makes one call, which must have finished when it returns, on fresh arrays."""
        case = self.case
        given = contribution(case.dtype, case.op, self.rank, case.ranks)
        results = self._results()
        for block, period in results:
            self._fill(block, ~_bits(period))  # Whatever the call leaves alone is wrong.
        self._fill(self.input, given)
        call()
        wrong = sum(self._differences(block, period) for block, period in results)
        return wrong + (0 if self.in_place else self._differences(self.input, given))

    def _results(self) -> list[tuple[Any, NDArray[Any]]]:
        """Each block of the output, with one period of what it must hold."""
        case, name = self.case, self.case.collective
        if name == "barrier" or (name in ("reduce", "gather") and self.rank != case.root):
            return []
        if name in REDUCING:
            periods = [_reduced(case.dtype, case.op, case.ranks)]
        else:
            sender = (self.rank - 1) % case.ranks if name == "sendrecv" else case.root
            senders = range(case.ranks) if name in _JOINS else [sender]
            periods = [contribution(case.dtype, case.op, rank, case.ranks) for rank in senders]
        start = self.rank * case.count if name in _CUTS else 0
        blocks = self.output.reshape(len(periods), case.count)
        return [(blocks[i], np.roll(period, -start)) for i, period in enumerate(periods)]

    def _pieces(self, array: Any, period: NDArray[Any]) -> list[tuple[Any, Any]]:
        periods = min(_PERIODS_AT_ONCE, array.size // PERIOD + 1)
        run, bits = self._library.asarray(np.tile(_bits(period), periods)), _bits(array)
        starts = range(0, array.size, run.size)
        return [(bits[at : at + run.size], run[: array.size - at]) for at in starts]

    def _fill(self, array: Any, period: NDArray[Any]) -> None:
        for piece, values in self._pieces(array, period):
            piece[...] = values

    def _differences(self, array: Any, period: NDArray[Any]) -> int:
        count = self._library.count_nonzero
        return sum(int(count(piece != values)) for piece, values in self._pieces(array, period))
