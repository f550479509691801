"""A program written against a release keeps working."""

import interface
import pytest

import elastic_comm as ec

pytest.importorskip("torch")


def test_nothing_that_was_released_has_gone():
    assert sorted(interface.released() - interface.facts()) == []


@pytest.mark.parametrize(
    ("changed", "breaks"),
    [
        (lambda self, color, key=0, *, name=None: None, False),
        (lambda self, colour, key=0: None, True),
        (lambda self, color, key: None, True),
        (lambda self, color, name=None, key=0: None, True),
        (lambda self, color, key=0, *, name: None, True),
    ],
)
def test_only_a_change_that_breaks_callers_counts(monkeypatch, changed, breaks):
    monkeypatch.setattr(ec.Communicator, "split", lambda self, color, key=0: None)
    before = interface.facts()
    monkeypatch.setattr(ec.Communicator, "split", changed)
    assert bool(before - interface.facts()) == breaks
