"""A program written against a release keeps working."""

import interface
import pytest

pytest.importorskip("torch")


def test_nothing_that_was_released_has_gone():
    assert interface.breaks(interface.released(), interface.facts()) == []


def test_only_what_the_manual_documents_is_frozen():
    assert [fact for fact in interface.released() if not interface.is_documented(fact)] == []


@pytest.mark.parametrize(
    ("changed", "breaks"),
    [
        (lambda color, key=0, *, name=None: None, False),
        (lambda color=None, key=0: None, False),
        (lambda colour, key=0: None, True),
        (lambda color, key: None, True),
        (lambda color, key=1: None, True),
        (lambda color, *, key=0: None, True),
        (lambda color, name=None, key=0: None, True),
        (lambda color, key=0, *, name: None, True),
    ],
)
def test_only_a_change_that_breaks_callers_counts(changed, breaks):
    before = set(interface.python_facts("split", lambda color, key=0: None))
    assert bool(interface.breaks(before, set(interface.python_facts("split", changed)))) == breaks


def test_an_attribute_of_instances_may_become_a_property_but_may_not_go():
    class Released:
        def __init__(self):
            self.index = 0

    class WithProperty:
        index = property(lambda self: 0)

    class Renamed:
        def __init__(self, other):
            self.number = other.index = 0

    before, kept, lost = (
        set(interface.python_facts("Step", kind)) for kind in (Released, WithProperty, Renamed)
    )
    assert interface.breaks(before, kept) == []
    assert interface.breaks(before, lost) == ["Step.index"]
