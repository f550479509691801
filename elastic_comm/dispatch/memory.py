"""Allocates arrays that peers read in place: `comm.empty` and `comm.window`."""

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from elastic_comm.backend.group import Group
from elastic_comm.core import arrays
from elastic_comm.dispatch.backends import Backends, intranode

if TYPE_CHECKING:
    from elastic_comm.cuda.intranode.window import Window


def empty(backends: Backends, device: int | None, shape: int | Sequence[int], dtype: Any) -> Any:
    library, lengths, element = _describe(shape, dtype)
    if device is not None:
        return backends.get(intranode).empty(library, lengths, element)
    if not math.prod(lengths):
        return arrays.allocate(library, lengths, element, None)
    memory = backends.services.engine.share(math.prod(lengths) * element.itemsize)
    array = arrays.wrap(memory, memory.address, element, lengths)
    return array if library == "numpy" else arrays.as_torch(array)


def window(backends: Backends, group: Group, shape: int | Sequence[int], dtype: Any) -> "Window":
    library, lengths, element = _describe(shape, dtype)
    if not math.prod(lengths):
        raise ValueError(f"a window of shape {lengths} would be empty")
    if not (backends.has_gpu and group.is_whole):
        raise ValueError("a window needs a communicator from init(device=) with a GPU")
    if group.is_stopped():
        raise group.error()
    return backends.get(intranode).window(
        group, backends.services.gpudirect, library, lengths, element
    )


def _describe(shape: int | Sequence[int], dtype: Any) -> tuple[str, tuple[int, ...], np.dtype[Any]]:
    element = arrays.supported_dtype(dtype, "the array")
    lengths = tuple(map(operator.index, shape if isinstance(shape, Sequence) else (shape,)))
    if min(lengths, default=0) < 0:
        raise ValueError(f"shape {lengths} has a negative length")
    return "torch" if str(dtype).startswith("torch.") else "numpy", lengths, element
