"""One call of any collective, and its result as NumPy alone computes it."""

import functools
from dataclasses import dataclass

import numpy as np

from support.dtypes import NARROW_FLOATS

COLLECTIVES = (
    *("all_reduce", "reduce", "broadcast", "all_gather"),
    *("reduce_scatter", "all_to_all", "gather", "scatter"),
)
REDUCING = ("all_reduce", "reduce", "reduce_scatter")
LAYOUTS = ("plain", "strided", "reversed", "unaligned", "symmetric")
GUARD = 0xA5


@dataclass(frozen=True)
class Case:
    collective: str
    dtype: np.dtype
    rows: int
    row: tuple = ()
    op: str = "sum"
    root: int = 0
    uneven: bool = False
    output: str = "given"  # Or "absent", or "aliased": this rank's part lies in its place.
    layout: str = "plain"
    blocking: bool = True
    seed: int = 0

    def counts(self, size):
        """Rows from each rank to each rank."""
        if not self.uneven:
            return np.full((size, size), self.rows)
        return np.random.default_rng(self.seed).integers(0, self.rows + 1, (size, size))

    def input(self, rank, size):
        counts = self.counts(size)
        rows = {
            "all_gather": counts[0, rank],
            "gather": counts[0, rank],
            "reduce_scatter": counts[0].sum(),
            "scatter": counts[0].sum(),
            "all_to_all": counts[rank].sum(),
        }.get(self.collective, self.rows)
        random, shape = np.random.default_rng((self.seed, rank)), (rows, *self.row)
        if self.dtype.kind in "iu":
            limits = np.iinfo(self.dtype)
            return random.integers(limits.min, limits.max, shape, self.dtype, endpoint=True)
        # Floats whose sums and products are exact in any order, even in fp8.
        values = (-1, 1, 0.5, 2) if self.op in ("prod", "min", "max") else (-1, 0, 1)
        table = np.array((0, 1) if self.dtype == bool else values).astype(self.dtype)
        return table.take(random.integers(len(table), size=shape, dtype=np.uint16))

    def expected(self, rank, size):
        if self.collective in ("reduce", "gather") and rank != self.root:
            return None
        inputs, counts = [self.input(r, size) for r in range(size)], self.counts(size)
        if self.collective == "all_to_all":
            return np.concatenate([block(x, counts[r], rank) for r, x in enumerate(inputs)])
        if self.collective in ("all_gather", "gather"):
            return np.concatenate(inputs)
        whole = combined(inputs, self.op) if self.collective in REDUCING else inputs[self.root]
        return block(whole, counts[0], rank) if "scatter" in self.collective else whole

    def arguments(self, rank, size):
        arguments, counts = {}, self.counts(size)
        if self.collective in REDUCING:
            arguments["op"] = self.op
        if self.collective in ("reduce", "broadcast", "gather", "scatter"):
            arguments["root"] = self.root
        if self.uneven and self.collective == "all_to_all":
            arguments |= {"send_counts": counts[rank], "recv_counts": counts[:, rank]}
        elif self.uneven and self.collective not in ("all_reduce", "reduce", "broadcast"):
            arguments["counts"] = list(counts[0])
        return arguments


def block(array, counts, rank):
    return array[counts[:rank].sum() :][: counts[rank]]


def combined(inputs, op):
    dtype = inputs[0].dtype
    wide = [x.astype(np.float32) if dtype in NARROW_FLOATS else x for x in inputs]
    ufunc = {"prod": np.multiply, "min": np.minimum, "max": np.maximum}.get(op, np.add)
    total = functools.reduce(ufunc, wide)
    if op == "avg":
        total = total // len(inputs) if dtype.kind in "iu" else total / len(inputs)
    return total.astype(dtype)


class Placed:
    """A copy of an array in the given layout, between guard bytes."""

    def __init__(self, comm, values, layout):
        stride = 2 if layout == "strided" else 1
        margin = 65 if layout == "unaligned" else 64
        nbytes = values.nbytes * stride + 2 * margin
        self._memory = (comm.empty if layout == "symmetric" else np.empty)(nbytes, np.uint8)
        self._memory[:] = GUARD
        flat = self._memory[margin:-margin].view(values.dtype)[::stride]
        self.array = (flat[::-1] if layout == "reversed" else flat).reshape(values.shape)
        self.array[...] = values

    def check_guards(self):
        raw = np.dtype(f"u{self.array.itemsize}")
        self.array.view(raw)[...] = np.full(raw.itemsize, GUARD, np.uint8).view(raw)[0]
        assert (self._memory == GUARD).all(), "memory outside the view has changed"


@functools.lru_cache(maxsize=1)
def input_and_result(case, rank, size):
    return case.input(rank, size), case.expected(rank, size)


def run_case(comm, case):
    rank, size = comm.rank, comm.size
    values, expected = input_and_result(case, rank, size)
    placed = [Placed(comm, values, case.layout)]
    x, out = placed[0].array, None
    if case.output != "absent" and expected is not None:
        placed.append(Placed(comm, np.ones_like(expected), case.layout))
        out = placed[1].array
    aliased = case.output == "aliased" and case.layout in ("plain", "symmetric") and out is not None
    if aliased and "gather" in case.collective:
        x = block(out, case.counts(size)[0], rank)
        x[...] = values
    elif aliased and "scatter" in case.collective:
        out = block(x, case.counts(size)[0], rank)
    elif aliased and case.collective != "all_to_all":
        out = x

    call = getattr(comm, case.collective)
    result = call(x, out=out, blocking=case.blocking, **case.arguments(rank, size))
    result = result if case.blocking else result.wait()

    if expected is None:
        assert result is None
    else:
        assert out is None or result is out
        assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
        if result.tobytes() != expected.tobytes():  # Far quicker, but tells 0 from -0.
            np.testing.assert_array_equal(comparable(result), comparable(expected))
    if result is not x and not aliased:
        assert x.tobytes() == values.tobytes(), "the input has changed"
    for each in placed:
        each.check_guards()


def comparable(array):
    return array.astype(np.float32) if array.dtype in NARROW_FLOATS else array
