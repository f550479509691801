"""Finds optimizers and scalers that a loop uses and its state lacks.

A joiner that lacks one comes to differ from the others. After a restart all would lack it alike.
"""

from typing import Any

import torch

from elastic_comm.state.checksum import leaves_of
from elastic_comm.torch.loop.training_state import TrainingState
from elastic_comm.training.rebinding import Bindings


class Unlisted:
    """It looks at the variables of the function that runs the loop, ever more rarely."""

    def __init__(self, state: TrainingState, bindings: Bindings) -> None:
        self._state, self._bindings = state, bindings
        self._calls = 0
        self._updates: dict[int, list[float]] = {}  # By an optimizer's id, at the last look.

    def find(self) -> str | None:
        """A variable's name."""
        self._calls += 1
        if self._calls.bit_count() == 1:
            for name, value in self._bindings.variables():
                # Not by `isinstance`, which may run a proxy's code.
                kind = type(value)
                if issubclass(kind, torch.optim.Optimizer) and self._lacks_optimizer(value):
                    return name
                if issubclass(kind, torch.amp.GradScaler) and self._lacks_scaler(value):
                    return name
        return None

    def _lacks_optimizer(self, optimizer: Any) -> bool:
        if any(optimizer is each for each in self._state.optimizers.values()):
            return False
        moments = [
            value
            for parameter in self._state.parameters.known.values()
            for value in optimizer.state.get(parameter, {}).values()
            if isinstance(value, torch.Tensor)
        ]
        # Fused kernels leave no version, but count their steps.
        updates = [each._version if each.ndim else float(each) for each in moments]
        before, self._updates[id(optimizer)] = self._updates.get(id(optimizer), updates), updates
        if updates == before:
            return False
        # A listed object may hold it.
        listed = {view.address for view in self._state.state.flatten().arrays}
        return not any(
            getattr(each, "_local_tensor", each).data_ptr() in listed for each in moments
        )

    def _lacks_scaler(self, scaler: Any) -> bool:
        if not scaler.is_enabled() or scaler._scale is None:
            return False
        paths = (path for path, _ in leaves_of(self._state.state))
        return not (
            self._state.scalers or any(path.endswith("_growth_tracker']") for path in paths)
        )
