"""Plans a call as NCCL operations, with local kernels for the reductions that NCCL lacks."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from elastic_comm.backend.executor import Span
from elastic_comm.core.calls import REDUCING, TYPE_NAMES, Collective, Reduction, Signature, dtype_of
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
# NCCL's average scales first, which loses small values, so it is left out too.
REDUCTIONS = {Reduction.SUM: 0, Reduction.PROD: 1, Reduction.MAX: 2, Reduction.MIN: 3}
_BYTES = TYPES["uint8"]
_FLOAT32, _FLOAT32_BYTES = TYPE_NAMES.index("float32"), 4

# A function's name, and its arguments except for the communicator and the stream.
Operation = tuple[str, tuple[int, ...]]


class LocalReduce(NamedTuple):
    """Reduces consecutive rows, in their order. It mirrors kernels/local_reduce.cu."""

    source: int
    target: int
    elements: int
    rows: int
    dtype: int
    reduction: int
    divisor: int


class Widen(NamedTuple):
    """Converts fp16 or bf16 to fp32. It mirrors `Conversion` in kernels/local_reduce.cu."""

    source: int
    target: int
    elements: int
    is_bfloat16: bool
    divisor: int = 1


class Average(Widen):
    """Divides sums of what `Widen` wrote, and converts them back."""


Kernel = LocalReduce | Widen | Average
Action = list[Operation] | Kernel  # The operations of a list run as one NCCL group.


def is_native(signature: Signature) -> bool:
    """Whether NCCL can do the arithmetic. Its minimum and maximum would drop a NaN."""
    name = TYPE_NAMES[signature.dtype]
    picks = signature.reduction in (Reduction.MIN, Reduction.MAX)
    return name in TYPES and not (picks and "float" in name)


class NcclPlan:
    """The plan of a call on contiguous arrays whose elements are aligned."""

    def __init__(self, signature: Signature, lengths: Sequence[int], place: Place) -> None:
        self._signature, self._rank, self._size = signature, place.rank, place.size
        self._collective, self._root = Collective(signature.collective), signature.root
        self._item = dtype_of(signature.dtype).itemsize
        self._is_even = not lengths
        elements = signature.elements
        if self._collective in (Collective.ALL_REDUCE, Collective.REDUCE):
            ends = [elements * rank // place.size for rank in range(place.size + 1)]
            lengths = [end - start for start, end in itertools.pairwise(ends)]
        self._lengths = lengths or [elements] * place.size
        self._reduces_locally = (
            self._collective in REDUCING and not is_native(signature) and place.size > 1
        )
        self._own_bytes = self._lengths[place.rank] * self._item
        self.spare_bytes = place.size * self._own_bytes if self._reduces_locally else 0
        self._wide: NcclPlan | None = None
        if signature.is_narrow_average and is_native(signature) and place.size > 1:
            wide = signature._replace(dtype=_FLOAT32, reduction=Reduction.SUM)
            self._wide = NcclPlan(wide, () if self._is_even else lengths, place)
            self.spare_bytes = sum(self._lengths) * _FLOAT32_BYTES

    def actions(self, source: int, target: int, spare: int) -> list[Action]:
        """Takes the addresses of the input, of the output and of `spare_bytes` of extra memory."""
        actions: list[Action]
        if self._size == 1:
            plain = TYPE_NAMES.index(f"uint{8 * self._item}")
            elements = self._lengths[0] * (source != target)
            actions = [LocalReduce(source, target, elements, 1, plain, Reduction.SUM, 1)]
        elif self._reduces_locally:
            actions = self._reduce_locally(source, target, spare)
        elif self._wide:
            actions = self._average_in_fp32(self._wide, source, target, spare)
        elif self._collective in REDUCING:
            actions = self._reduce(source, target)
        else:
            actions = [self._move(source, target)]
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
            case Collective.SEND:  # The communicator has two ranks.
                return [("Send", (source, nbytes, _BYTES, 1 - self._rank))]
            case Collective.RECV:
                return [("Recv", (target, nbytes, _BYTES, 1 - self._rank))]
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
            (name, (address, nbytes, _BYTES, peer))
            for name, spans in (("Send", sent), ("Recv", received))
            for peer, (address, nbytes) in spans.items()
            if nbytes and not (is_in_place and peer == self._rank)
        ]

    def _reduce(self, source: int, target: int) -> list[Action]:
        signature, name = self._signature, TYPE_NAMES[self._signature.dtype]
        divides = signature.reduction == Reduction.AVG
        how = TYPES[name], REDUCTIONS[Reduction.SUM if divides else Reduction(signature.reduction)]
        elements = signature.elements
        operations: list[Operation]
        if self._collective is Collective.ALL_REDUCE:
            operations = [("AllReduce", (source, target, elements, *how))]
        elif self._collective is Collective.REDUCE:
            operations = [("Reduce", (source, target, elements, *how, self._root))]
        elif self._is_even:
            operations = [("ReduceScatter", (source, target, elements, *how))]
        else:
            operations = [
                ("Reduce", (address, target, nbytes // self._item, *how, rank))
                for rank, (address, nbytes) in enumerate(self._blocks(source))
                if nbytes
            ]
        results = self._result_elements() * divides
        return [operations if elements else [], self._local_reduce(target, target, results, 1)]

    def _result_elements(self) -> int:
        if self._collective is Collective.REDUCE_SCATTER:
            return self._lengths[self._rank]
        has_result = self._collective is Collective.ALL_REDUCE or self._rank == self._root
        return self._signature.elements * has_result

    def _average_in_fp32(
        self, wide: "NcclPlan", source: int, target: int, spare: int
    ) -> list[Action]:
        """In their own type, fp16 and bf16 would either overflow or lose small values."""
        is_bfloat16 = TYPE_NAMES[self._signature.dtype] == "bfloat16"
        sums = spare
        if self._collective is Collective.REDUCE_SCATTER:
            sums, _ = wide._blocks(spare)[self._rank]  # NCCL treats this address as in place.
        return [
            Widen(source, spare, sum(self._lengths), is_bfloat16),
            *wide._reduce(spare, sums),
            Average(sums, target, self._result_elements(), is_bfloat16, self._size),
        ]

    def _reduce_locally(self, source: int, target: int, spare: int) -> list[Action]:
        """Each rank collects one block of all inputs, and reduces it in rank order."""
        length = self._lengths[self._rank]
        rows = dict(enumerate(self._blocks(spare, [length] * self._size)))
        collect = self._swap(dict(enumerate(self._blocks(source))), rows)
        if self._collective is Collective.REDUCE_SCATTER:
            return [collect, self._local_reduce(spare, target, length, self._size)]
        hand_out = self._spread if self._collective is Collective.ALL_REDUCE else self._gather
        return [
            collect,
            self._local_reduce(spare, spare, length, self._size),
            hand_out(spare, target),
        ]

    def _local_reduce(self, source: int, target: int, elements: int, rows: int) -> LocalReduce:
        dtype, reduction = self._signature.dtype, self._signature.reduction
        if reduction == Reduction.AVG:
            return LocalReduce(source, target, elements, rows, dtype, Reduction.SUM, self._size)
        return LocalReduce(source, target, elements, rows, dtype, reduction, 1)
