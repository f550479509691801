"""PyTorch's operations as a communicator's calls on flat tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from elastic_comm.api.collectives import Collectives
from elastic_comm.api.integration import CallWork

Tensor = Any

REDUCTIONS = {"SUM": "sum", "PRODUCT": "prod", "MIN": "min", "MAX": "max", "AVG": "avg"}
_NAMES: dict[int, str] = {
    kind.value: name for name, kind in dist.ReduceOp.RedOpType.__members__.items()
}
_LINEAR = frozenset({"SUM", "AVG", "PREMUL_SUM"})
_BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}


class Started:
    """One operation. `afterwards` must run once all of `works` have succeeded."""

    def __init__(self, works: list[CallWork]) -> None:
        self.works = works
        self.afterwards: list[Callable[[], object]] = []


class Calls(Started):
    """Starts one operation."""

    def __init__(
        self, group: Collectives, rank: int, size: int, *, blocking: bool, timeout: float
    ) -> None:
        super().__init__([])
        self._group, self._rank, self._size = group, rank, size
        self._blocking, self._timeout = blocking, timeout
        self.watcher: Callable[[str, Any], None] | None = None

    def _call(self, method: Callable[..., Any], *arguments: Any) -> None:
        if self.watcher is not None and arguments:
            self.watcher(method.__name__, arguments[0])
        work = method(*arguments, blocking=self._blocking, timeout=self._timeout)
        if isinstance(work, CallWork):
            self.works.append(work)

    def _output(self, tensor: Tensor, *, keep: bool = False) -> Tensor:
        """A flat tensor whose contents end up in `tensor`, and with `keep` start as its own."""
        tensor = _plain(tensor)
        if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
            return _row(tensor)
        staged = tensor.new_empty(tensor.shape)
        if keep:
            staged.copy_(tensor)
        self.afterwards.append(lambda: tensor.copy_(staged))
        return _row(staged)

    def _outputs(self, tensors: Sequence[Tensor], name: str) -> tuple[Tensor, list[int]]:
        """One flat tensor that ends up in a tensor for each rank, and their lengths."""
        parts, counts = self._for_each_rank(tensors, name)
        flat = parts[0].new_empty(sum(counts), dtype=parts[0].dtype.to_real())

        def hand_out() -> None:
            for part, piece in zip(parts, flat.split(counts), strict=True):
                values = torch.view_as_complex(piece.view(-1, 2)) if part.is_complex() else piece
                part.copy_(values.view(part.shape))

        self.afterwards.append(hand_out)
        return flat, counts

    def _inputs(self, tensors: Sequence[Tensor], name: str) -> tuple[Tensor, list[int]]:
        parts, counts = self._for_each_rank(tensors, name)
        return torch.cat([_flat(part) for part in parts]), counts

    def _for_each_rank(
        self, tensors: Sequence[Tensor], name: str
    ) -> tuple[list[Tensor], list[int]]:
        if len(tensors) != self._size:
            raise ValueError(f"{name} has {len(tensors)} tensors, but the group {self._size} ranks")
        parts = [_plain(tensor) for tensor in tensors]
        return parts, [part.numel() * (1 + part.is_complex()) for part in parts]

    def _reduce_bitwise(self, x: Tensor, name: str, take: Callable[[Tensor], object]) -> None:
        if x.is_floating_point():
            raise TypeError(f"ReduceOp.{name} is not defined for {x.dtype}")
        rows = x.new_empty((self._size, x.numel()))
        self._call(self._group.all_gather, x, rows.view(-1))
        self.afterwards.insert(0, lambda: take(functools.reduce(_BITWISE[name], rows)))

    def barrier(self) -> None:
        self._call(self._group.barrier)

    def broadcast(self, tensor: Tensor, root: int) -> None:
        x = _input(tensor) if root == self._rank else self._output(tensor)
        self._call(self._group.broadcast, x, root)

    def all_reduce(self, tensor: Tensor, op: Any) -> None:
        if tensor.is_sparse:
            return self._all_reduce_sparse(tensor, op)
        x, name = self._output(tensor, keep=True), _name(op)
        if name in _BITWISE:
            return self._reduce_bitwise(x, name, x.copy_)
        self._call(self._group.all_reduce, _scaled(x, op, name), x, REDUCTIONS.get(name, "sum"))

    def _all_reduce_sparse(self, tensor: Tensor, op: Any) -> None:
        """It blocks, since the lengths of the later calls come from the first."""
        if _name(op) != "SUM":
            raise ValueError(f"sparse tensors take ReduceOp.SUM, not ReduceOp.{_name(op)}")
        own, gather = tensor.detach().coalesce(), self._group.all_gather
        counts = gather(torch.tensor([own._nnz()], device="cpu"), timeout=self._timeout).tolist()
        indices, values = (
            gather(part.cpu(), counts=counts, timeout=self._timeout)
            for part in (own.indices().T, own.values())
        )
        total = torch.sparse_coo_tensor(indices.T, values, own.shape, check_invariants=True)
        with torch.no_grad():
            tensor.copy_(total.coalesce().to(tensor.device))

    def reduce(self, tensor: Tensor, op: Any, root: int) -> None:
        at_root, name = root == self._rank, _name(op)
        x = self._output(tensor, keep=True) if at_root else _input(tensor)
        if name in _BITWISE:
            return self._reduce_bitwise(x, name, x.copy_ if at_root else lambda _: None)
        self._call(self._group.reduce, _scaled(x, op, name), x, REDUCTIONS.get(name, "sum"), root)

    def all_gather(self, outputs: Sequence[Tensor], tensor: Tensor) -> None:
        out, counts = self._outputs(outputs, "the output list")
        self._call(self._group.all_gather, _input(tensor), out, counts)

    def all_gather_single(self, output: Tensor, tensor: Tensor) -> None:
        self._call(self._group.all_gather, _input(tensor), self._output(output))

    def gather(self, outputs: Sequence[Tensor], tensor: Tensor, root: int) -> None:
        x, out = _input(tensor), None
        if root == self._rank:
            out, counts = self._outputs(outputs, "gather_list")
            _require_equal(counts, x, "gather_list")
        self._call(self._group.gather, x, out, root)

    def scatter(self, output: Tensor, inputs: Sequence[Tensor], root: int) -> None:
        x, out = None, self._output(output)
        if root == self._rank:
            x, counts = self._inputs(inputs, "scatter_list")
            _require_equal(counts, out, "scatter_list")
        self._call(self._group.scatter, x, out, root)

    def reduce_scatter(self, output: Tensor, inputs: Sequence[Tensor], op: Any) -> None:
        self._reduce_scatter(output, *self._inputs(inputs, "the input list"), op)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, op: Any) -> None:
        x = _input(tensor)
        self._reduce_scatter(output, x, self._even(len(x), "the input"), op)

    def _reduce_scatter(self, output: Tensor, x: Tensor, counts: list[int], op: Any) -> None:
        out, name = self._output(output), _name(op)
        if name in _BITWISE:
            return self._reduce_bitwise(x, name, lambda y: out.copy_(y.split(counts)[self._rank]))
        reduction = REDUCTIONS.get(name, "sum")
        self._call(self._group.reduce_scatter, _scaled(x, op, name), out, reduction, counts)

    def all_to_all(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        x, sent = self._inputs(inputs, "the input list")
        out, received = self._outputs(outputs, "the output list")
        self._call(self._group.all_to_all, x, out, sent, received)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_rows: Sequence[int], input_rows: Sequence[int]
    ) -> None:
        x, out = _input(tensor), self._output(output)
        if x.untyped_storage().data_ptr() == out.untyped_storage().data_ptr():
            x = x.clone()
        if not output_rows and not input_rows:
            return self._call(self._group.all_to_all, x, out)
        sent = self._split(tensor, len(x), input_rows, "input")
        received = self._split(output, len(out), output_rows, "output")
        self._call(self._group.all_to_all, x, out, sent, received)

    def _split(self, tensor: Tensor, elements: int, rows: Sequence[int], name: str) -> list[int]:
        rows = rows or self._even(len(tensor), f"the {name}")
        if sum(rows) != len(tensor):
            raise ValueError(f"{name}_split_sizes add up to {sum(rows)}, not {len(tensor)} rows")
        return [count * (elements // max(len(tensor), 1)) for count in rows]

    def _even(self, length: int, name: str) -> list[int]:
        if length % self._size:
            raise ValueError(f"{self._size} ranks cannot share {name} of length {length} evenly")
        return [length // self._size] * self._size

    def send(self, tensor: Tensor, peer: int) -> None:
        self._call(self._group.send, _input(tensor), peer)

    def recv(self, tensor: Tensor, peer: int) -> None:
        self._call(self._group.recv, self._output(tensor), peer)


def _name(op: Any) -> str:
    """As `op.op.name`, which searches all names each time."""
    return _NAMES[op.op.value]


def awaited(tensor: Tensor) -> Tensor:
    """A functional collective's result as a plain tensor, for which the current stream waits."""
    return tensor.trigger_wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor


def _plain(tensor: Tensor) -> Tensor:
    """The same memory, out of autograd's sight."""
    tensor = awaited(tensor)
    if tensor.layout is not torch.strided:
        raise TypeError(f"this operation takes dense tensors, not {tensor.layout}")
    return tensor.detach() if tensor.requires_grad else tensor


def _flat(tensor: Tensor) -> Tensor:
    """Its values as a row of real numbers: a view, if its memory holds just those."""
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    return _row(tensor)


def _row(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    return tensor if tensor.ndim == 1 else tensor.reshape(-1)


def _input(tensor: Tensor) -> Tensor:
    return _flat(_plain(tensor))


def require_defined(op: Any, *tensors: Tensor, unview: bool = False) -> None:
    """Real and imaginary parts are reduced apart, which is right only for sums.

    With `unview`, what `view_as_real` has made of a complex tensor counts as one.
    """
    for tensor in tensors:
        base = tensor._base if unview and tensor.shape[-1:] == (2,) else None
        is_complex = tensor.is_complex() or (base is not None and base.is_complex())
        if is_complex and _name(op) not in _LINEAR:
            raise ValueError(
                f"complex tensors take ReduceOp.SUM, AVG or PREMUL_SUM, not ReduceOp.{_name(op)}"
            )


def _scaled(x: Tensor, op: Any, name: str) -> Tensor:
    if name != "PREMUL_SUM":
        return x
    _, factor = op.__getstate__()
    if isinstance(factor, torch.Tensor) and factor.is_complex():
        raise TypeError(f"ReduceOp.PREMUL_SUM takes a real factor, not one of {factor.dtype}")
    return (x * factor).to(x.dtype)


def _require_equal(counts: list[int], tensor: Tensor, name: str) -> None:
    if set(counts) != {len(tensor)}:
        raise ValueError(f"{name} has tensors of {counts} elements, but each needs {len(tensor)}")
