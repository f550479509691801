"""Notices `w = w - ...` where `w -= ...` was meant.

The state then keeps the old array, alike on all members, so no comparison of theirs can show it.
What shows it is the caller's variable, which held an entry at first and holds another array now.
"""

import contextlib
import inspect
import itertools
import sys
import traceback
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

from elastic_comm.core.arrays import is_array
from elastic_comm.state.checksum import Checksum, leaves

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
    """Its callers' variables that hold the entries, directly or in an item or attribute.

    `copied` is a mapping of the script's from which entries were taken once and for all.
    """

    def __init__(self, entries: Mapping[str, Any], copied: Mapping[str, Any] | None = None) -> None:
        self._entries, self._first, self._copied = entries, dict(entries), copied or {}
        self._routes: dict[Caller, dict[Route, str]] = {}  # To the entry of that name.
        self._fresh: set[tuple[Caller, Route]] = set()  # Those that held it at the last `watch`.
        self._seen: dict[Route, tuple[int, int]] = {}  # The entry's checksum, and the variable's.
        self._steps, self._next_check = 0, 1

    def watch(self, caller: Caller) -> "Bindings":
        """For the start of each loop. Variables that earlier calls have found stay watched."""
        self._routes = {k: v for k, v in self._routes.items() if k.variables() is not None}
        self._fresh, self._seen, self._steps, self._next_check = set(), {}, 0, 1
        names = {id(value): name for name, value in self._first.items()}
        for variable, value in (caller.variables() or {}).items() if names else ():
            found: list[tuple[Route, Any]] = [((variable,), value)]
            if id(value) not in names and value is not self._entries:
                found = [((variable, key), item) for key, item in _items(value)]
            for route, item in found:
                if id(item) in names:
                    self._routes.setdefault(caller, {})[route] = names[id(item)]
                    self._fresh.add((caller, route))
        return self

    def variables(self) -> Iterator[tuple[str, Any]]:
        """Those of the callers that hold an entry, with their items and attributes."""
        for caller in self._routes:
            for name, value in (caller.variables() or {}).items():
                yield name, value
                yield from (
                    (f"{name}.{key}", item)
                    for key, item in _items(value)
                    if type(key) in (str, int)
                )

    def is_due(self) -> bool:
        """For each commit. A check is due ever more rarely, since it takes longer than a vote."""
        self._steps += 1
        return self._steps >= self._next_check

    def check(self) -> None:
        """For wherever the state is about to be handed on."""
        self._next_check = 2 * self._steps
        for name, value in self._copied.items():
            if value is not self._entries.get(name, value):
                raise _bound_anew(f"state[{name!r}]", name)
        # Where the mapping itself is given each new array, it stays up to date.
        self._first = {k: v for k, v in self._first.items() if self._entries.get(k) is v}
        for caller, routes in self._routes.items():
            variables = caller.variables() or {}
            for route, name in routes.items():
                value = _follow(variables, route)
                if name in self._first and _could_replace(value, self._first[name]):
                    is_namesake = route[-1] == name and (caller, route) in self._fresh
                    self._check_route(name, route, value, is_namesake)

    def _check_route(self, name: str, route: Route, value: Any, is_namesake: bool) -> None:
        if route not in self._seen:
            self._next_check = self._steps + 1
        old_before, new_before = self._seen.get(route, (None, None))
        old, new = self._seen[route] = _checksum(self._first[name]), _checksum(value)
        # Any other variable may have been put to a new use. Then the entry still changes.
        if old != new and (is_namesake or (old == old_before and new != new_before)):
            raise _bound_anew(".".join(map(str, route)), name)


def _bound_anew(variable: str, name: str) -> RuntimeError:
    return RuntimeError(
        f"{variable} was bound anew, so the entry {name!r} of the state is out of date, and a "
        "joiner or a checkpoint would get that; change it in place, as in `w -= ...`"
    )


def _could_replace(value: Any, entry: Any) -> bool:
    if value is entry or getattr(value, "_orig_mod", None) is entry:
        return False
    if is_array(entry):
        return is_array(value) and getattr(value, "shape", None) == getattr(entry, "shape", None)
    return hasattr(value, "state_dict")


def _checksum(value: Any) -> int:
    return Checksum().of(leaves(value if is_array(value) else value.state_dict(), ""))
