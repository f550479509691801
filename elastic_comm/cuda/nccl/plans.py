"""Plans a collective as one group of NCCL's operations, with conversions before and after it."""

import itertools
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from elastic_comm.backend.executor import Span
from elastic_comm.core.calls import (
    HALF_FLOATS,
    REDUCING,
    TYPE_NAMES,
    Collective,
    Reduction,
    Signature,
    dtype_of,
)
from elastic_comm.core.validate import Place

# The types are numbered as in nccl.h. NCCL's fp8 saturates, so it is left out.
TYPES = {
    "int8": 0,
    "uint8": 1,
    "int32": 2,
    "uint32": 3,
    "int64": 4,
    "uint64": 5,
    "float16": 6,
    "float32": 7,
    "float64": 8,
    "bfloat16": 9,
}
REDUCTIONS = {
    Reduction.SUM: 0,
    Reduction.PROD: 1,
    Reduction.MAX: 2,
    Reduction.MIN: 3,
    Reduction.AVG: 4,
}
_BYTES = TYPES["uint8"]
_WIDENED = {"bool": "uint8", "int16": "int32", "uint16": "uint32"}
_ORDERED = {1: "int8", 2: "int32", 4: "int32", 8: "int64"}  # By the bytes of a float.
_OF_BOOLS = {Reduction.SUM: Reduction.MAX, Reduction.PROD: Reduction.MIN}

# A function's name, and its arguments except for the communicator and the stream.
Operation = tuple[str, tuple[int, ...]]


class Halves(Enum):
    """Which sums, products and averages of fp16 and bf16 are computed in fp32, and rounded once."""

    ALL_IN_FP32 = auto()
    AVERAGES_IN_FP32 = auto()  # NCCL's own average scales first, which loses small values.
    NONE_IN_FP32 = auto()


class Conversion(NamedTuple):
    """It mirrors kernels/convert.cu, where each subclass has a kernel."""

    source: int
    target: int
    elements: int
    dtype: int
    reduction: int = Reduction.SUM
    divisor: int = 1


class Encode(Conversion):
    """Converts an input to its `wire_type`."""


class Decode(Conversion):
    """Divides a result in the `wire_type`, and converts it back."""


class Divide(Conversion):
    """Divides a sum in its own type."""


Action = list[Operation] | Conversion  # The operations of a list run as one NCCL group.


def wire_type(signature: Signature, halves: Halves) -> str:
    """The type in which NCCL reduces. Its own minimum and maximum of floats would drop a NaN."""
    name = TYPE_NAMES[signature.dtype]
    if signature.collective not in REDUCING:
        return name
    if "float" not in name:
        return _WIDENED.get(name, name)
    if signature.reduction in (Reduction.MIN, Reduction.MAX):
        return _ORDERED[dtype_of(signature.dtype).itemsize]
    if signature.dtype in HALF_FLOATS:
        is_average = signature.reduction == Reduction.AVG
        widens = halves is Halves.ALL_IN_FP32 or (halves is Halves.AVERAGES_IN_FP32 and is_average)
        return "float32" if widens else name
    return name if name in TYPES else "float32"


def bytes_of(type_name: str) -> int:
    return dtype_of(TYPE_NAMES.index(type_name)).itemsize


def message(name: str, address: int, nbytes: int, peer: int) -> Operation:
    """`name` is Send or Recv."""
    return name, (address, nbytes, _BYTES, peer)


class NcclPlan:
    """The plan of a collective on contiguous arrays whose elements are aligned."""

    def __init__(
        self,
        signature: Signature,
        lengths: Sequence[int],
        place: Place,
        halves: Halves = Halves.AVERAGES_IN_FP32,
    ) -> None:
        self._signature, self._rank, self._size = signature, place.rank, place.size
        self._collective, self._root = Collective(signature.collective), signature.root
        self._is_even = not lengths
        self._lengths = lengths or [signature.elements] * place.size
        name = TYPE_NAMES[signature.dtype]
        self._wire = wire_type(signature, halves) if place.size > 1 else name
        self._item = bytes_of(self._wire)
        self._own_bytes = self._lengths[place.rank] * self._item
        is_scattered = self._collective is Collective.REDUCE_SCATTER
        self._inputs = sum(self._lengths) if is_scattered else signature.elements
        self.converts = self._wire != name
        self.spare_bytes = self._inputs * self._item * self.converts
        self._reduction, self._divisor = Reduction(signature.reduction), 1
        is_left_to_nccl = halves is Halves.NONE_IN_FP32 and signature.dtype in HALF_FLOATS
        if self._reduction is Reduction.AVG and not is_left_to_nccl:
            self._reduction, self._divisor = Reduction.SUM, place.size
        elif name == "bool":
            self._reduction = _OF_BOOLS.get(self._reduction, self._reduction)

    def actions(self, source: int, target: int, spare: int) -> list[Action]:
        """Takes the addresses of the input, of the output and of `spare_bytes` of extra memory."""
        actions: list[Action]
        how = self._signature.dtype, self._reduction, self._divisor
        if self._size == 1:
            plain = TYPE_NAMES.index(f"uint{8 * self._item}")
            actions = [Divide(source, target, self._lengths[0] * (source != target), plain)]
        elif self._collective not in REDUCING:
            actions = [self._move(source, target)]
        elif self.converts:
            reduced = spare
            if self._collective is Collective.REDUCE_SCATTER:
                reduced, _ = self._blocks(spare)[self._rank]  # To NCCL, that is in place.
            actions = [
                Encode(source, spare, self._inputs, *how),
                self._reduce(spare, reduced),
                Decode(reduced, target, self._results(), *how),
            ]
        else:
            sums = self._results() * (self._divisor > 1)
            actions = [self._reduce(source, target), Divide(target, target, sums, *how)]
        return [
            action
            for action in actions
            if (action if isinstance(action, list) else action.elements)
        ]

    def _blocks(self, address: int, lengths: Sequence[int] | None = None) -> list[Span]:
        sizes = [length * self._item for length in lengths or self._lengths[: self._size]]
        return list(zip(itertools.accumulate(sizes, initial=address), sizes, strict=False))

    def _move(self, source: int, target: int) -> list[Operation]:
        root, nbytes = self._root, self._signature.elements * self._item
        match self._collective:
            case Collective.BROADCAST:
                return [("Broadcast", (source, target, nbytes, _BYTES, root))] if nbytes else []
            case Collective.ALL_GATHER if self._is_even:
                return [("AllGather", (source, target, nbytes, _BYTES))] if nbytes else []
            case Collective.ALL_GATHER:
                return self._spread(source, target)
            case Collective.GATHER:
                return self._gather(source, target)
            case Collective.SCATTER:
                blocks = dict(enumerate(self._blocks(source))) if self._rank == root else {}
                return self._swap(blocks, {root: (target, self._own_bytes)})
        assert self._collective is Collective.ALL_TO_ALL
        received = self._blocks(target, self._lengths[self._size :])
        return self._swap(dict(enumerate(self._blocks(source))), dict(enumerate(received)))

    def _spread(self, own: int, target: int) -> list[Operation]:
        return [
            ("Broadcast", (own if rank == self._rank else address, address, nbytes, _BYTES, rank))
            for rank, (address, nbytes) in enumerate(self._blocks(target))
            if nbytes
        ]

    def _gather(self, own: int, target: int) -> list[Operation]:
        blocks = dict(enumerate(self._blocks(target))) if self._rank == self._root else {}
        return self._swap({self._root: (own, self._own_bytes)}, blocks)

    def _swap(self, sent: dict[int, Span], received: dict[int, Span]) -> list[Operation]:
        is_in_place = sent.get(self._rank) == received.get(self._rank)
        return [
            message(name, address, nbytes, peer)
            for name, spans in (("Send", sent), ("Recv", received))
            for peer, (address, nbytes) in spans.items()
            if nbytes and not (is_in_place and peer == self._rank)
        ]

    def _reduce(self, source: int, target: int) -> list[Operation]:
        elements, how = self._signature.elements, (TYPES[self._wire], REDUCTIONS[self._reduction])
        if not self._inputs:
            return []
        if self._collective is Collective.ALL_REDUCE:
            return [("AllReduce", (source, target, elements, *how))]
        if self._collective is Collective.REDUCE:
            return [("Reduce", (source, target, elements, *how, self._root))]
        if self._is_even:
            return [("ReduceScatter", (source, target, elements, *how))]
        return [
            ("Reduce", (address, target, nbytes // self._item, *how, rank))
            for rank, (address, nbytes) in enumerate(self._blocks(source))
            if nbytes
        ]

    def _results(self) -> int:
        if self._collective is Collective.REDUCE_SCATTER:
            return self._lengths[self._rank]
        has_result = self._collective is Collective.ALL_REDUCE or self._rank == self._root
        return self._signature.elements * has_result
