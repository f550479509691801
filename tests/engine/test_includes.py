"""The engine's folders are layers, and its includes show that."""

import graphlib
import re
from pathlib import PurePosixPath

from support.commands import ROOT

ENGINE = ROOT / "engine"
# From the bottom up. A file includes only from its own folder and from those before it.
LAYERS = [
    *("base", "reduce", "protocol", "telemetry", "transport", "transport/rdma"),
    *("core", "proxy", "relay", "cuda", "python"),
]
INCLUDES = {
    file.relative_to(ENGINE).as_posix(): re.findall(r'#include "(.+)"', file.read_text())
    for file in ENGINE.rglob("*")
    if file.suffix in (".h", ".cpp")
}


def folder_of(name):
    return str(PurePosixPath(name).parent)


def test_every_file_is_in_a_layer_and_is_included_by_its_full_name():
    assert {folder_of(name) for name in INCLUDES} == set(LAYERS)
    assert {header for headers in INCLUDES.values() for header in headers} <= set(INCLUDES)


def test_no_file_includes_from_a_layer_above_its_own():
    upwards = [
        f"{name} includes {header}"
        for name, headers in INCLUDES.items()
        for header in headers
        if LAYERS.index(folder_of(header)) > LAYERS.index(folder_of(name))
    ]
    assert not upwards


def test_no_headers_include_each_other_in_a_circle():
    graphlib.TopologicalSorter(INCLUDES).prepare()  # Raises CycleError, which names the files.
