"""Keeps a model's buffers, such as BatchNorm's statistics, the same on all members."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

Tensor = Any


class _Copy:
    """Room for some tensors, in one flat array for each type and device."""

    def __init__(self, tensors: list[Tensor]) -> None:
        kinds = defaultdict(list)
        for number, tensor in enumerate(tensors):
            kinds[tensor.device, tensor.dtype].append(number)
        self.flats: list[Tensor] = []
        self._parts: list[tuple[list[int], list[Tensor]]] = []
        for (device, dtype), numbers in kinds.items():
            lengths = [tensors[number].numel() for number in numbers]
            self.flats.append(flat := torch.empty(sum(lengths), dtype=dtype, device=device))
            pieces = zip(numbers, flat.split(lengths), strict=True)
            self._parts.append((numbers, [piece.view(tensors[n].shape) for n, piece in pieces]))

    def read(self, tensors: list[Tensor]) -> None:
        with torch.no_grad():
            for numbers, views in self._parts:
                torch._foreach_copy_(views, [tensors[number] for number in numbers])

    def write(self, tensors: list[Tensor]) -> None:
        with torch.no_grad():
            for numbers, views in self._parts:
                torch._foreach_copy_([tensors[number] for number in numbers], views)


class Buffers:
    """The persistent ones. A step ends with rank 0's, or if discarded with those it began with.

    All are copied, since neither BatchNorm's kernels nor `.data` leave a trace of a change.
    """

    def __init__(self, models: Mapping[str, Any]) -> None:
        # By module and name, since a forward pass may put a new tensor in a buffer's place.
        self._slots = {
            f"{label}'s buffer {f'{path}.{name}'.lstrip('.')!r}": (module, name)
            for label, model in models.items()
            for path, module in model.named_modules()
            for name in module._buffers
            if name not in module._non_persistent_buffers_set
        }
        self._forms: dict[str, Any] = {}
        self._before, self._after = _Copy([]), _Copy([])

    def _look(self) -> tuple[list[Tensor], dict[str, Any]]:
        tensors = {
            path: tensor
            for path, (module, name) in self._slots.items()
            if (tensor := module._buffers[name]) is not None
        }
        return list(tensors.values()), {p: (t.shape, t.dtype, t.device) for p, t in tensors.items()}

    def tensors(self) -> list[Tensor]:
        tensors, forms = self._look()
        if forms != self._forms:
            path = next(path for path in self._slots if forms.get(path) != self._forms.get(path))
            raise RuntimeError(
                f"{path} changed its shape, type or device during a step; run one "
                "forward pass before steps(), or register it with persistent=False"
            )
        return tensors

    def remember(self) -> None:
        tensors, forms = self._look()
        if forms != self._forms:
            self._forms, self._before, self._after = forms, _Copy(tensors), _Copy(tensors)
        self._before.read(tensors)

    def restore(self) -> None:
        self._before.write(self.tensors())

    def keep(self) -> None:
        """Notes the present values as the step's result."""
        self._after.read(self.tensors())

    def spread(self, group: Any, root: int = 0) -> None:
        """Gives every rank what the root has kept."""
        if group.size > 1:
            for flat in self._after.flats:
                group.broadcast(flat.view(torch.uint8), root)
        self._after.write(self.tensors())
