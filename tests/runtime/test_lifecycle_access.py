"""The lifecycle changes only through its methods, and only under `Agent.changed`."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import elastic_comm
from elastic_comm.membership import lifecycle

PACKAGE = Path(elastic_comm.__file__).parent
IS_LIFECYCLE = re.compile(r"(^|[._])lifecycle$")
IS_PART_OF_IT = re.compile(r"(^|[._])lifecycle\.")
CHANGES_A_MESSAGE = {"CopyFrom", "MergeFrom", "Clear", "ClearField", "append", "extend"}


def is_assigned(node):
    return isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load)


def changing_methods():
    """Those that assign a field, change a message, or call a method that does."""
    [definition] = ast.parse(inspect.getsource(lifecycle.Lifecycle)).body
    methods = [each for each in definition.body if isinstance(each, ast.FunctionDef)]
    found = set()

    def changes(node):
        is_own = isinstance(node, ast.Attribute | ast.Subscript) and "self." in ast.unparse(node)
        return is_own and (is_assigned(node) or getattr(node, "attr", "") in known)

    for _ in methods:
        known = found | CHANGES_A_MESSAGE
        found = {each.name for each in methods if any(map(changes, ast.walk(each)))}
        if found <= known:
            return found


CHANGING_METHODS = changing_methods()


def violations(node, *, is_locked=False):
    if isinstance(node, ast.With):
        is_locked |= any(ast.unparse(each.context_expr).endswith(".changed") for each in node.items)
    elif isinstance(node, ast.FunctionDef | ast.Lambda):
        is_locked = False
    elif is_assigned(node) and IS_PART_OF_IT.search(ast.unparse(node)):
        yield f"line {node.lineno} assigns {ast.unparse(node)}"
    elif isinstance(node, ast.Attribute):
        if node.attr in CHANGES_A_MESSAGE and IS_PART_OF_IT.search(ast.unparse(node)):
            yield f"line {node.lineno} calls {ast.unparse(node)}"
        needs_lock = node.attr in CHANGING_METHODS and IS_LIFECYCLE.search(ast.unparse(node.value))
        if needs_lock and not is_locked:
            yield f"line {node.lineno} calls {ast.unparse(node)} without the lock"
    for child in ast.iter_child_nodes(node):
        yield from violations(child, is_locked=is_locked)


def test_the_package_changes_the_lifecycle_only_by_its_methods_and_under_the_lock():
    sources = {
        path: text for path in PACKAGE.rglob("*.py") if "lifecycle" in (text := path.read_text())
    }
    assert PACKAGE / "runtime/agent.py" in sources
    found = [f"{path}: {each}" for path in sources for each in violations(ast.parse(sources[path]))]
    assert not found


@pytest.mark.parametrize(
    "source",
    [
        "with agent.changed: agent.lifecycle.holder = True",
        "other, self._lifecycle.in_steps = 1, True",
        "lifecycle.on_probation &= False",
        "lifecycle.member.host = ''",
        "lifecycle.member.transports.append('tcp')",
        "worker.lifecycle.set_position(position)",
        "lifecycle.set_member(member)",
        "lifecycle.request_exit(end, detail)",
        "with agent.changed: later = lambda: lifecycle.retract()",
    ],
)
def test_a_change_from_outside_is_found(source):
    assert len(list(violations(ast.parse(source)))) == 1
