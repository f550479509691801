"""Compiles the kernels that are used, through CuPy, which keeps the results on disk.

A variant is an element type and a reduction. It serves every group size and protocol, so recovery
never waits for the compiler.
"""

import re
import threading
from importlib import resources
from typing import Any, NamedTuple

import cupy

from elastic_comm.calls import REDUCING, TYPE_NAMES, Reduction, Signature

# In the order of TYPE_NAMES, by their names in kernels/elements.cuh.
_FORMATS = (
    *("Bool", "Int8", "Uint8", "Int16", "Uint16", "Int32", "Uint32", "Int64", "Uint64"),
    *("Float16", "Bfloat16", "Float32", "Float64", "Float8E4M3", "Float8E5M2"),
)
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
OPTIONS = ("--std=c++17",)


class Variant(NamedTuple):
    function: str
    file: str
    definition: str = ""

    def source(self) -> str:
        """One text with the headers in it, since CuPy's cache would not notice them change."""
        return self.definition + _flatten(self.file, set())


def _flatten(file: str, included: set[str]) -> str:
    if file in included:
        return ""
    included.add(file)
    text = (resources.files("elastic_comm") / "kernels" / file).read_text(encoding="utf-8")
    return _INCLUDE.sub(lambda line: _flatten(line[1], included), text.replace("#pragma once", ""))


def _reducing(dtype: int, reduction: Reduction) -> Variant:
    operation = "sum" if reduction is Reduction.AVG else reduction.name.lower()
    function = f"elastic_comm_{operation}_{_FORMATS[dtype]}"
    kernel = f"ELASTIC_REDUCE({function}, {_FORMATS[dtype]}, k{operation.title()})"
    return Variant(function, "reduce.cu", f"#define ELASTIC_VARIANT {kernel}\n")


MOVE = Variant("elastic_comm_move", "move.cu")
PACK = Variant("elastic_comm_pack", "move.cu")
UNPACK = Variant("elastic_comm_unpack", "move.cu")
REDUCE = [
    [_reducing(dtype, reduction) for reduction in Reduction] for dtype in range(len(TYPE_NAMES))
]
COMMON = (MOVE, PACK, UNPACK, REDUCE[_FORMATS.index("Float32")][Reduction.SUM])

_lock = threading.Lock()
_loaded: dict[tuple[int, Variant], Any] = {}


def variant_for(signature: Signature) -> Variant:
    if signature.collective in REDUCING:
        return REDUCE[signature.dtype][signature.reduction]
    return MOVE


def load(device: int, variant: Variant) -> int:
    """The address of the function. The device's context must be current."""
    with _lock:
        if (device, variant) not in _loaded:
            module = cupy.RawModule(code=variant.source(), options=OPTIONS)
            _loaded[device, variant] = module.get_function(variant.function).kernel
        return int(_loaded[device, variant].ptr)
