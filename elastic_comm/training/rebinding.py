"""Notices `w = w - ...` where `w -= ...` was meant.

The state then keeps the old array, alike on all members, so no comparison of theirs can show it.
What shows it is the caller's variable, which held an entry at first and holds another array now.
"""

import contextlib
import inspect
import itertools
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

from elastic_comm.arrays import is_array
from elastic_comm.training.checksum import Checksum, leaves

ITEMS_MAX = 256  # That are looked at in one container.

Route = tuple[Any, ...]  # A variable's name, and perhaps a key, an index or an attribute within it.


class Caller(NamedTuple):
    """A frame that is found again on the stack. To hold it would keep its variables alive."""

    frame_id: int
    code: object

    @classmethod
    def of_this_function(cls) -> "Caller":
        frame = sys._getframe(2)
        return cls(id(frame), frame.f_code)

    def variables(self) -> dict[str, Any] | None:
        """None once it has returned, or on another thread."""
        for frame, _ in traceback.walk_stack(sys._getframe(1)):
            if id(frame) == self.frame_id and frame.f_code is self.code:
                return _variables_of(frame)
        return None


def _variables_of(frame: FrameType) -> dict[str, Any]:
    own = frame.f_locals
    variables = {**frame.f_globals, **own}
    # Before Python 3.13 a function's frame keeps this copy, and with it whatever is deleted later.
    is_copy = type(own) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and sys.getrefcount(own) == 3:  # Not if the script has it from `locals()`.
        own.clear()
    return variables


def _items(value: Any) -> Iterator[tuple[Any, Any]]:
    items: Any = ()
    if type(value) in (list, tuple):
        items = enumerate(value)
    elif isinstance(value, dict):
        items = dict.items(value)
    elif not isinstance(value, type | type(sys)):
        with contextlib.suppress(AttributeError):  # Not by `getattr`, which may run any code.
            items = object.__getattribute__(value, "__dict__").items()
    return itertools.islice(items, ITEMS_MAX)


def _follow(variables: dict[str, Any], route: Route) -> Any:
    value = variables.get(route[0])
    return dict(_items(value)).get(route[1]) if route[1:] else value


class Bindings:
    """The caller's variables that hold the entries, directly or in an item or attribute."""

    def __init__(self, entries: Mapping[str, Any], caller: Caller) -> None:
        self._entries, self._caller = entries, caller
        self._first = dict(entries)
        self._routes: dict[str, list[Route]] = defaultdict(list)
        self._seen: dict[Route, tuple[int, int]] = {}  # The entry's checksum, and the variable's.
        self._steps, self._next_check = 0, 1
        names = {id(value): name for name, value in entries.items()}
        for variable, value in (caller.variables() or {}).items() if entries else ():
            if id(value) in names:
                self._routes[names[id(value)]].append((variable,))
            elif value is not entries:
                for key, item in _items(value):
                    if id(item) in names:
                        self._routes[names[id(item)]].append((variable, key))

    def after_commit(self) -> None:
        """Checks ever more rarely, since that takes longer than a vote."""
        self._steps += 1
        if self._steps >= self._next_check:
            self.check()

    def check(self) -> None:
        """For wherever the state is about to be handed on."""
        self._next_check = 2 * self._steps
        # Where the mapping itself is given each new array, it stays up to date.
        self._first = {k: v for k, v in self._first.items() if self._entries.get(k) is v}
        if not self._routes or (variables := self._caller.variables()) is None:
            return
        for name, entry in self._first.items():
            for route in self._routes.get(name, ()):
                if _could_replace(value := _follow(variables, route), entry):
                    self._check_route(name, route, _checksum(entry), _checksum(value))

    def _check_route(self, name: str, route: Route, old: int, new: int) -> None:
        if route not in self._seen:
            self._next_check = self._steps + 1
        old_before, new_before = self._seen.get(route, (None, None))
        self._seen[route] = old, new
        # A variable of another name may have been put to a new use. Then the entry still changes.
        if old != new and (route[-1] == name or (old == old_before and new != new_before)):
            raise RuntimeError(
                f"{'.'.join(map(str, route))} was bound anew in the loop, so state[{name!r}] is "
                "out of date, and a joiner or a checkpoint would get that; change it in place, "
                "as in `w -= ...`"
            )


def _could_replace(value: Any, entry: Any) -> bool:
    if value is entry or getattr(value, "_orig_mod", None) is entry:
        return False
    if is_array(entry):
        return is_array(value) and getattr(value, "shape", None) == getattr(entry, "shape", None)
    return hasattr(value, "state_dict")


def _checksum(value: Any) -> int:
    return Checksum().of(leaves(value if is_array(value) else value.state_dict(), ""))
