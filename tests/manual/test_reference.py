"""The API reference has every public name, with the signature that the code has."""

import inspect
import re

import interface
import numpy as np
import pytest
from manual_pages import ROOT

import elastic_comm as ec

pytest.importorskip("torch")

# What each page writes before a name, and the prefixes of interface.py that this stands for.
PREFIXES = {
    "api.md": {
        "ec.": [""],
        "comm.": ["Communicator."],
        "step.": ["Step."],
        "attempt.": ["Attempt."],
        "change.": ["Change."],
        "work.": ["Work."],
        "window.": ["Window."],
        "elastic_comm.cuda.": ["cuda."],
    },
    "torch.md": {
        "": ["torch."],
        "elastic.": ["torch.Elastic."],
        "replicas.": ["torch.Replicas."],
        "step.": ["torch.Elastic.step.", "torch.Replicas.step."],
    },
}


def entries():
    """Each name and its parameters, if any, from text blocks, headings and tables' first cells."""
    for page, prefixes in PREFIXES.items():
        text = (ROOT / "docs/reference" / page).read_text()
        fenced = "".join(re.findall(r"^```text\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
        cells = " ".join(re.findall(r"^(?:#+|\|) ([^|\n]*)", text, re.MULTILINE))
        # Outside text blocks, a name without a prefix is an argument or belongs to a kernel.
        dotted = [span for span in re.findall(r"`(.*?)`", cells) if re.match(r"\w+\.", span)]
        for entry in re.sub(r"\n +", " ", fenced).splitlines() + dotted:
            prefix, name, parameters = re.fullmatch(
                r"([\w.]+\.|)(\w+)(?:\((.*)\))?", entry
            ).groups()
            yield from ((each + name, parameters) for each in prefixes[prefix])


def offered():
    objects = interface.public_objects()
    for name, value in objects.copy().items():
        if inspect.isclass(value):
            objects |= {f"{name}.{key}": each for key, each in interface.members(value).items()}
    return objects


def parameters_of(function):
    parameters = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, each.default) for each in parameters if each.name != "self"]


def test_each_entry_is_as_in_the_code():
    objects = offered()
    for name, written in entries():
        assert name in objects
        if written is None:
            assert not inspect.isfunction(objects[name]), f"{name} lacks its signature"
        else:
            documented = eval(f"lambda {written}: None", {"np": np})
            assert parameters_of(documented) == parameters_of(objects[name]), name


def test_each_public_name_has_an_entry():
    kinds = ("Communicator", "Step", "Attempt", "Change", "Work", "Window", "torch")
    names = {name for name in offered() if name.split(".")[0] in kinds and "." in name}
    # PyTorch's classes have attributes that are not public, so there only the released ones count.
    names = {
        name for name in names if not name.startswith("torch.") or name in interface.released()
    }
    described_in_prose = {"torch.Elastic.step", "torch.Replicas.step", "torch.Elastic.step.share"}
    assert sorted(names - described_in_prose - {name for name, _ in entries()}) == []
    text = (ROOT / "docs/reference/api.md").read_text()
    assert [name for name in ec.__all__ if not re.search(rf"\bec\.{name}\b", text)] == []
