"""The vocabulary of a call: its collective, element type and reduction, and its signature."""

import functools
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np


class Collective(IntEnum):
    """Numbered as in engine/protocol/wire.h. Their order means nothing: ask `TRAITS`."""

    BARRIER = 0
    ALL_REDUCE = 1
    BROADCAST = 2
    REDUCE = 3
    ALL_GATHER = 4
    REDUCE_SCATTER = 5
    ALL_TO_ALL = 6
    GATHER = 7
    SCATTER = 8
    SEND = 9
    RECV = 10


class Reduction(IntEnum):
    """Numbered as in engine/reduce/reduce.h."""

    SUM = 0
    PROD = 1
    MIN = 2
    MAX = 3
    AVG = 4


class Purpose(IntEnum):
    """Who made a call, so that a user's collective never pairs with one of the library's."""

    HOST = 0
    CUDA = 1
    COMMIT = 2
    AGREE = 3
    STATE = 4
    SPLIT = 5
    CUDA_SETUP = 6
    WINDOW = 7
    COMPARE = 8
    LAUNCH_ORDER = 14
    NCCL = 15


# An element type's code is its index here, as in engine/reduce/reduce.h.
TYPE_NAMES = (
    *("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"),
)
HALF_FLOATS = frozenset(map(TYPE_NAMES.index, ("float16", "bfloat16")))
REDUCTIONS = {reduction.name.lower(): reduction for reduction in Reduction}


class Traits(NamedTuple):
    is_p2p: bool = False  # Between two ranks, and not a call of the whole group.
    reduces: bool = False
    has_root: bool = False
    in_blocks: bool = False  # An array has a block for each rank, so `out` is not shaped as `x`.


TRAITS = {
    Collective.BARRIER: Traits(),
    Collective.ALL_REDUCE: Traits(reduces=True),
    Collective.BROADCAST: Traits(has_root=True),
    Collective.REDUCE: Traits(reduces=True, has_root=True),
    Collective.ALL_GATHER: Traits(in_blocks=True),
    Collective.REDUCE_SCATTER: Traits(reduces=True, in_blocks=True),
    Collective.ALL_TO_ALL: Traits(in_blocks=True),
    Collective.GATHER: Traits(has_root=True, in_blocks=True),
    Collective.SCATTER: Traits(has_root=True, in_blocks=True),
    Collective.SEND: Traits(is_p2p=True),
    Collective.RECV: Traits(is_p2p=True),
}
# The table's columns. A collective that has no row fails here.
P2P = frozenset(each for each in Collective if TRAITS[each].is_p2p)
REDUCING = frozenset(each for each in Collective if TRAITS[each].reduces)
ROOTED = frozenset(each for each in Collective if TRAITS[each].has_root)
IN_BLOCKS = frozenset(each for each in Collective if TRAITS[each].in_blocks)

_LIBRARY_CALLS = {
    Purpose.COMMIT: "the end of a step",
    Purpose.AGREE: "agree()",
    Purpose.STATE: "the start of steps()",
    Purpose.COMPARE: "a comparison of the state",
    Purpose.SPLIT: "split()",
    Purpose.CUDA_SETUP: "the set-up of a call on the GPU",
    Purpose.WINDOW: "a window",
}


@functools.cache
def dtype_of(code: int) -> np.dtype[Any]:
    name = TYPE_NAMES[code]
    if hasattr(np, name):
        return np.dtype(name)
    import ml_dtypes  # Only now, since that takes longer than all the rest of a worker's start.

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


@functools.lru_cache(maxsize=256)
def code_of(dtype: np.dtype[Any]) -> int:
    """Raises `ValueError` for a type that has none."""
    code = TYPE_NAMES.index(dtype.name)
    if dtype != dtype_of(code):
        raise ValueError(dtype)
    return code


def is_narrow_float(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name and dtype.itemsize < 4


class Signature(NamedTuple):
    """What every rank's call must have in common. It travels with each transfer."""

    collective: int
    dtype: int = 0
    reduction: int = 0
    purpose: int = Purpose.HOST
    root: int = 0
    elements: int = 0  # Of the whole message, or for even blocks of one block.
    counts_digest: int = 0  # 32 bits; not 0 where the blocks are uneven.

    @property
    def is_narrow_average(self) -> bool:
        return self.reduction == Reduction.AVG and is_narrow_float(dtype_of(self.dtype))

    @property
    def averages_subnormals(self) -> bool:
        """Whether it averages fp16 or fp8, in which gradients are often subnormal numbers."""
        return self.is_narrow_average and TYPE_NAMES[self.dtype] != "bfloat16"

    def __str__(self) -> str:
        if self.purpose in _LIBRARY_CALLS:
            return _LIBRARY_CALLS[Purpose(self.purpose)]
        collective = Collective(self.collective)
        if collective is Collective.BARRIER:
            return "barrier()"
        words = [f"{TYPE_NAMES[self.dtype]}[{self.elements}]"]
        if self.counts_digest:
            words.append(f"counts=#{self.counts_digest:08x}")
        if collective in REDUCING:
            words.append(f"op={Reduction(self.reduction).name.lower()}")
        if collective in ROOTED:
            words.append(f"root={self.root}")
        if self.purpose in (Purpose.CUDA, Purpose.LAUNCH_ORDER, Purpose.NCCL):
            words.append("on the GPU")
        return f"{collective.name.lower()}({', '.join(words)})"
