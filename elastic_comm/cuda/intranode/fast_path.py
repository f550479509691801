"""The fast path to the GPU, for a call on the same arrays as an earlier one.

A training step repeats its calls, and allocators hand out the same addresses again. So a prepared
launch is cached under its arrays' addresses and layouts, which saves checking and planning it.
"""

import sys
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import cupy

from elastic_comm.backend.base import Takes
from elastic_comm.backend.group import Group
from elastic_comm.backend.work import CallWork
from elastic_comm.config import check_timeout
from elastic_comm.core import validate
from elastic_comm.core.calls import IN_BLOCKS, P2P, Collective, Signature
from elastic_comm.cuda.device.arrays import stream_finder
from elastic_comm.cuda.intranode.completions import CudaOperation
from elastic_comm.cuda.intranode.launches import PreparedLaunch

_Layout = Callable[[Any], Hashable]


class Kernels(Protocol):
    """The part of `IntranodeBackend` that the fast path uses."""

    ordinal: int
    launch_cache: dict[Hashable, PreparedLaunch]

    def prepare_fast_call(
        self, group: Group, key: Hashable, call: validate.Call, /
    ) -> PreparedLaunch | None: ...

    def repeat(
        self,
        group: Group,
        prepared: PreparedLaunch,
        held: object,
        stream: int,
        timeout: float,
        overlapped: bool,
        /,
    ) -> CudaOperation | None: ...


def _cupy_layout(x: Any) -> Hashable:
    return x.data.ptr, x.shape, x.strides, x.dtype, x.data.device_id


def _torch_layout(x: Any) -> Hashable:
    try:
        return x.is_cuda and not x.is_neg() and (x.data_ptr(), x.shape, x.stride(), x.dtype)
    except RuntimeError:  # The tensor is not dense, which the slow path reports.
        return None


class _Libraries(dict[type, tuple[_Layout, Callable[[Any], int]] | None]):
    def __missing__(self, kind: type) -> tuple[_Layout, Callable[[Any], int]] | None:
        torch = sys.modules.get("torch")
        is_tensor = torch is not None and kind in (torch.Tensor, torch.nn.Parameter)
        layout = _torch_layout if is_tensor else _cupy_layout if kind is cupy.ndarray else None
        self[kind] = library = None if layout is None else (layout, stream_finder(kind))
        return library


_libraries = _Libraries()


class FastPath:
    """Its methods return False or None for a call that has to take the slow path."""

    def __init__(self, kernels: Kernels, group: Group, timeout: float, takes: Takes) -> None:
        self.group, self._takes = group, takes
        self._kernels, self._timeout = kernels, timeout
        self._on_host, self._lane = group.executor.fast_call, group.lane

    def run(self, collective: int, x: Any, out: Any, op: Any, root: Any, /) -> bool:
        """Makes a blocking call. It passes other kinds of array on to the engine's fast path."""
        if _libraries[type(x)] is None:
            return self._on_host(collective, x, out, op, root)
        return self._queue(collective, x, out, op, root, self._timeout, True) is not None

    def start(
        self,
        collective: int,
        x: Any,
        out: Any,
        op: Any,
        root: Any,
        timeout: float | None,
        stream: int | None = None,
        /,
    ) -> CallWork | None:
        """Starts a non-blocking collective whose result is `out`, or else `x`."""
        seconds = self._timeout if timeout is None else check_timeout(timeout)
        queued = self._queue(collective, x, out, op, root, seconds, False, stream)
        if queued is None:
            return None
        work = CallWork(self.group, queued[0], x if out is None else out)
        work.operation = queued[1]
        return work

    def _queue(
        self,
        collective: int,
        x: Any,
        out: Any,
        op: Any,
        root: Any,
        timeout: float,
        blocking: bool,
        stream: int | None = None,
    ) -> tuple[Signature, CudaOperation] | None:
        library = _libraries[type(x)]
        if library is None or collective in P2P or type(op) is not str or type(root) is not int:
            return None
        layout_of, stream_of = library
        if out is None:
            target: Hashable = collective not in IN_BLOCKS
        else:
            target = type(out) is type(x) and layout_of(out)
        source = layout_of(x)
        if not (source and target):
            return None
        kernels, key = self._kernels, (self._lane, collective, op, root, source, target)
        prepared = kernels.launch_cache.get(key)
        if prepared is None:
            call = _prepare(Collective(collective), self.group.place, x, out, op, root)
            if not self._takes(call.signature):
                return None
            prepared = kernels.prepare_fast_call(self.group, key, call)
            if prepared is None:
                return None
        if stream is None:
            stream = stream_of(kernels.ordinal)
        overlapped = not blocking and stream != 0
        operation = kernels.repeat(self.group, prepared, (x, out), stream, timeout, overlapped)
        return None if operation is None else (prepared.signature, operation)


def _prepare(
    collective: Collective, place: validate.Place, x: Any, out: Any, op: str, root: int
) -> validate.Call:
    if collective in (Collective.ALL_GATHER, Collective.GATHER):
        return validate.join(collective, place, x, out, root, None)
    if collective in (Collective.REDUCE_SCATTER, Collective.SCATTER):
        return validate.cut(collective, place, x, out, op, root, None)
    if collective is Collective.ALL_TO_ALL:
        return validate.all_to_all(place, x, out, None, None)
    return validate.whole(collective, place, x, out, op, root)
