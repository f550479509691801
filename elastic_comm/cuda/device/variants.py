"""Compiles the kernels that are used, through CuPy, which keeps the results on disk.

A variant is an element type and a reduction. It serves every group size and protocol, so recovery
never waits for the compiler.
"""

import ctypes
import functools
import threading
from typing import Any, NamedTuple

import cupy

from elastic_comm.core.calls import REDUCING, TYPE_NAMES, Reduction, Signature
from elastic_comm.cuda import source_of
from elastic_comm.cuda.device.driver import check, cu, device_at

# The types' names in kernels/elements.cuh, in the order of TYPE_NAMES.
_FORMATS = (
    *("Bool", "Int8", "Uint8", "Int16", "Uint16", "Int32", "Uint32", "Int64", "Uint64"),
    *("Float16", "Bfloat16", "Float32", "Float64", "Float8E4M3", "Float8E5M2"),
)
OPTIONS = ("--std=c++17",)
_SHARED_BYTES = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_PROTOCOLS = ("ll", "dense", "batch", "phases", "bulk", "ring")


class Variant(NamedTuple):
    name: str
    file: str
    entries: tuple[str, ...]  # Each is a kernel, called `name`_`entry`.
    definition: str = ""

    def source(self) -> str:
        return self.definition + source_of(self.file)


def _arithmetic(dtype: int, reduction: int) -> tuple[str, str]:
    operation = "sum" if reduction == Reduction.AVG else Reduction(reduction).name.lower()
    element = _FORMATS[dtype]
    if (element, reduction) == ("Bfloat16", Reduction.AVG):
        element = "ScaledBfloat16"
    return operation, element


def _reducing(dtype: int, reduction: Reduction) -> Variant:
    operation, element = _arithmetic(dtype, reduction)
    function = f"elastic_comm_{operation}_{element}"
    kernel = f"ELASTIC_REDUCE({function}, {element}, k{operation.title()})"
    return Variant(
        function,
        "reduce.cu",
        (*_PROTOCOLS, "round"),
        f"#define ELASTIC_VARIANT {kernel}\n",
    )


MOVE = Variant("elastic_comm_move", "move.cu", (*_PROTOCOLS, "pack", "unpack"))
WINDOW = Variant("elastic_comm_window", "window.cu", ("put", "signal", "wait"))
CONTEXT_SWITCH = Variant("elastic_comm_context", "context_switch.cu", ("switch",))
HALT = Variant("elastic_comm_halt", "halt.cu", ("check",))
CHECKSUM = Variant("elastic_comm_checksum", "checksum.cu", ("add",))
PEAK = Variant("elastic_comm_peak", "peak.cu", ("float16", "bfloat16", "float32", "float64"))
REDUCE = [
    [_reducing(dtype, reduction) for reduction in Reduction] for dtype in range(len(TYPE_NAMES))
]
COMMON = (MOVE, REDUCE[_FORMATS.index("Float32")][Reduction.SUM])

_lock = threading.Lock()
_loaded: dict[tuple[int, Variant], tuple[Any, dict[str, Any]]] = {}
# Never freed: in a context that has ended, CuPy would print a traceback for each module at exit.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_loaded))


def variant_for(signature: Signature) -> Variant:
    if signature.collective in REDUCING:
        return REDUCE[signature.dtype][signature.reduction]
    return MOVE


def pipeline_for(signature: Signature) -> Variant:
    """The kernel of calls between hosts. Every variant can copy."""
    if signature.collective in REDUCING:
        return _pipeline(signature.dtype, signature.reduction)
    return _pipeline(_FORMATS.index("Float32"), Reduction.SUM)


@functools.cache
def _pipeline(dtype: int, reduction: int) -> Variant:
    operation, element = _arithmetic(dtype, reduction)
    function = f"elastic_comm_pipeline_{operation}_{element}"
    kernel = f"ELASTIC_PIPELINE({function}, {element}, k{operation.title()})"
    return Variant(function, "pipeline.cu", ("run",), f"#define ELASTIC_VARIANT {kernel}\n")


def load(device: int, variant: Variant) -> dict[str, Any]:
    """Returns the variant's kernels by entry. The device's context must be current."""
    with _lock:
        if (device, variant) not in _loaded:
            nbytes = device_at(device).bulk_shared_bytes
            options = OPTIONS if nbytes else (*OPTIONS, "-DELASTIC_WITHOUT_TMA")
            module = cupy.RawModule(code=variant.source(), options=options)
            kernels = {
                e: module.get_function(f"{variant.name}_{e}").kernel for e in variant.entries
            }
            functions = {entry: cu.CUfunction(kernel.ptr) for entry, kernel in kernels.items()}
            if "bulk" in functions and nbytes:
                check(cu.cuFuncSetAttribute(functions["bulk"], _SHARED_BYTES, nbytes))
            _loaded[device, variant] = kernels, functions
        return _loaded[device, variant][1]
