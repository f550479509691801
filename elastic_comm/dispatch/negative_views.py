"""Runs a call on copies of PyTorch's negative views, such as `z.conj().imag`.

Their memory holds the negatives of their values, which no data path knows of.
"""

import sys

from elastic_comm.core.arrays import View, describe
from elastic_comm.core.calls import Collective
from elastic_comm.core.validate import Call


def are_in(call: Call) -> bool:
    source, target = call.input, call.output
    return (source is not None and source.negated) or (target is not None and target.negated)


class Copies:
    """`call` is the same call without negative views."""

    def __init__(self, call: Call, rank: int) -> None:
        is_in_place, signature = call.output is call.input, call.signature
        source = _resolved(call.input)
        target = source if is_in_place else _resolved(call.output)
        self.call = call._replace(input=source, output=target)
        is_root = (signature.collective, signature.root) == (Collective.BROADCAST, rank)
        is_written = call.output is not None and not (is_root and is_in_place)
        self._view = call.output if is_written and target is not call.output else None

    def put_back(self) -> None:
        """Copies the result into its view, on a GPU in the current stream."""
        if self._view is not None and self.call.output is not None:
            # Only in this mode may any tensor be written.
            with sys.modules["torch"].inference_mode():
                self._view.source.copy_(self.call.output.source)

    def put_back_and_wait(self) -> None:
        """For when the current stream may not be the caller's."""
        self.put_back()
        if self._view is not None and self._view.device is not None:
            sys.modules["torch"].cuda.current_stream(self._view.device).synchronize()


def _resolved(view: View | None) -> View | None:
    if view is None or not view.negated:
        return view
    return describe(view.source.detach().resolve_neg(), "x")
