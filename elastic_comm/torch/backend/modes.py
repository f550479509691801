"""Shows the backend's calls to dispatch modes, such as `CommDebugMode`.

They watch PyTorch's `c10d` operators, which lead only to backends in C++. So where a mode is
active, the call goes through its operator, and a mode below all others runs it.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C import DispatchKey, DispatchKeySet
from torch.utils import _python_dispatch as modes

# An operator's name, and its arguments that have no default.
Operator = tuple[str, *tuple[Any, ...]]

NO_TENSOR = torch.empty(0, device="cpu")
# Their kernels would hand copies of such views on, or refuse them.
_VIEW_KEYS = DispatchKeySet(DispatchKey.Conjugate).add(DispatchKey.Negative)

_count_modes = torch._C._len_torch_dispatch_stack


def is_watched() -> bool:
    """`no_dispatch()` leaves the modes on their stack, but no operator reaches them."""
    return _count_modes() > 0 and not torch._C._dispatch_tls_is_dispatch_key_excluded(
        DispatchKey.Python
    )


def run_watched(operator: Operator, is_async: bool, run: Callable[[], Any]) -> Any:
    """Returns the work that `run` gives, unless a mode has answered in its place."""
    name, *arguments = operator
    overload = getattr(torch.ops.c10d, name).default
    has_option = any(each.name == "async_op" for each in overload._schema.arguments)
    options = {"async_op": is_async} if has_option else {}
    boxed, runner = [_boxed(argument) for argument in arguments], _Runner(overload, run)
    with _beneath_others(runner), torch._C._ExcludeDispatchKeyGuard(_VIEW_KEYS):
        result = overload(*boxed, **options)
    return runner.work or dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)


class _Runner(modes.TorchDispatchMode):  # type: ignore[misc]
    """Takes the place of one operator's kernel."""

    def __init__(self, overload: Any, run: Callable[[], Any]) -> None:
        super().__init__()
        self._overload, self._run = overload, run
        self.arguments: Sequence[Any] = ()
        self.work: Any = None

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is not self._overload:
            return function(*args, **(kwargs or {}))
        with modes._disable_current_modes():  # Those that trace stay beneath any other.
            self.arguments, self.work = args, self._run()
        # Some operators also return their outputs, which are their first argument.
        returns_outputs = len(function._schema.returns) > 1
        return (args[0], self.work.boxed()) if returns_outputs else self.work.boxed()


@contextlib.contextmanager
def _beneath_others(runner: _Runner) -> Iterator[None]:
    others = _replace_modes([runner])
    for mode in others:
        modes._push_mode(mode)
    try:
        yield
    finally:
        _replace_modes(others)


def _replace_modes(stack: Sequence[Any]) -> list[Any]:
    """Returns the old stack. Its last mode is the first to see an operator."""
    old = [modes._pop_mode() for _ in range(_count_modes())]
    for mode in stack:
        modes._push_mode(mode)
    return old[::-1]


def _boxed(argument: Any) -> Any:
    if isinstance(argument, dist.ProcessGroup):
        return argument.boxed()
    if type(argument) is not dist.ReduceOp:
        return argument
    # Only C++ can box a reduction, as it does for the operator of a group without a backend.
    runner, options = _Runner(torch.ops.c10d.allreduce_.default, dist.Work), dist.AllreduceOptions()
    options.reduceOp = argument
    with modes._disable_current_modes(), runner:
        dist.ProcessGroup(0, 1).allreduce([NO_TENSOR], options)
    return runner.arguments[2]
