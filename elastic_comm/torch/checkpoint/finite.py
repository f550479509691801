"""Keeps weights that are no longer finite out of checkpoints, and from passing for a result."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from elastic_comm.state.entries import shortened
from elastic_comm.torch.checkpoint.tensor_file import pieces

Tensor = Any


def not_finite(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, float]:
    """By name: NaN where a tensor has one, and infinity where it has only that."""
    names, largest = [], []
    for name, tensor in tensors:
        tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        if (tensor.is_floating_point() or tensor.is_complex()) and tensor.numel():
            names.append(name)
            largest.append(_largest_magnitude(tensor))
    values = (float(each) for each in largest)  # Only now, so that a GPU is waited for once.
    return {name: x for name, x in zip(names, values, strict=True) if not math.isfinite(x)}


def _largest_magnitude(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    if tensor.itemsize == 1:  # It takes a wider copy.
        return torch.stack([_largest_magnitude(part.float()) for part in pieces(tensor)]).max()
    # `aminmax` is faster, but copies what is not contiguous.
    least, most = tensor.aminmax() if tensor.is_contiguous() else (tensor.amin(), tensor.amax())
    return torch.maximum(-least, most)


class Finite:
    """Parameters must stay finite, and buffers and moments numbers, unless they began otherwise."""

    def __init__(self, models: dict[str, Any], optimizers: dict[str, Any]) -> None:
        self._models, self._optimizers = models, optimizers
        self._exempt = set(self._found())

    def _tensors(self, *, parameters: bool) -> Iterator[tuple[str, Tensor]]:
        for label, model in self._models.items():
            for name, value in model.state_dict(keep_vars=True).items():
                if isinstance(value, torch.nn.Parameter) == parameters:
                    yield f"{label}'s {name}", value
        for label, optimizer in () if parameters else self._optimizers.items():
            for number, moments in enumerate(optimizer.state.values()):
                for name, value in moments.items() if isinstance(moments, dict) else ():
                    yield f"{label}'s {name} of parameter {number}", value

    def _found(self) -> list[str]:
        weights, others = (
            not_finite(
                (name, value)
                for name, value in self._tensors(parameters=parameters)
                if isinstance(value, torch.Tensor) and value.layout is torch.strided
            )
            for parameters in (True, False)
        )
        return [*weights, *(name for name, value in others.items() if math.isnan(value))]

    def problem(self) -> str | None:
        found = [name for name in self._found() if name not in self._exempt]
        return f"these are not finite: {shortened(found, ', ')}" if found else None

    def require(self, steps: int) -> None:
        if problem := self.problem():
            raise FloatingPointError(f"training has diverged; after {steps} steps {problem}")
