"""NCCL as a comparison needs it: all ranks in one process, blocking, and with no checks."""

import contextlib
import ctypes
import os
import subprocess
from ctypes import Structure, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from unittest import mock

from elastic_comm.cuda.nccl import library

_FLOAT32, _SUM, _ROOT, _SYMMETRIC = 7, 0, 0, 1
_UNSET = -(1 << 31)


class _Config(Structure):
    """ncclConfig_t as of 2.17."""

    _fields_ = (
        *(("size", c_size_t), ("magic", c_uint), ("version", c_uint), ("blocking", c_int)),
        *(("cluster", c_int), ("blocks_min", c_int), ("blocks_max", c_int), ("net", c_char_p)),
    )


def switch_peer_access_off(path):
    """Makes NCCL use pinned memory between all ranks. Call it before the first communicator.

    NCCL_P2P_DISABLE allows peer access up to a distance of 0, which is that of ranks on one GPU.
    No variable of the environment sets a lower limit, so this writes NCCL's own variable.
    """
    listing = subprocess.check_output(["nm", "--defined-only", path], text=True)
    offsets = {name: at for at, _, name in (line.split()[:3] for line in listing.splitlines())}
    if "_ZL20ncclTopoUserP2pLevel" not in offsets:
        raise RuntimeError(f"{path} has no symbol for its P2P level; take NCCL from its wheel")
    known = ctypes.cast(ctypes.CDLL(str(path)).ncclGetVersion, c_void_p).value
    start = known - int(offsets["ncclGetVersion"], 16)
    # -1 and -2 say that it has not been read, or is not set.
    c_int.from_address(start + int(offsets["_ZL20ncclTopoUserP2pLevel"], 16)).value = -3


class Nccl:
    """One communicator for each listed GPU, all in this process.

    Tuned, it has no support for graphs that are replayed beside other calls, which makes small
    replayed calls much faster. NCCL reads that setting once in a process. `blocks` and `protocol`
    replace its own choices.
    """

    def __init__(self, path, gpus, tuned, blocks=None, protocol=None):
        import cupy

        limits = blocks or _UNSET, blocks or _UNSET
        if (crowd := max(map(gpus.count, gpus))) > 1:
            # Ranks may share a GPU from 2.30 on, if all their blocks fit on it at once.
            os.environ["NCCL_MULTI_RANK_GPU_ENABLE"] = "1"
            limits = blocks or 1, blocks or 128 // crowd
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.pop("NCCL_GRAPH_MIXING_SUPPORT", None)
        if tuned:
            os.environ["NCCL_GRAPH_MIXING_SUPPORT"] = "0"
        self._library = library.load(str(path))
        self._call = self._library.call
        self._comms, unique = [c_void_p() for _ in gpus], library.UniqueId()
        config = _Config(ctypes.sizeof(_Config), 0xCAFEBEEF, 21700, 1, _UNSET, *limits)
        options = ctypes.cast(ctypes.pointer(config), ctypes.POINTER(type(library.NON_BLOCKING)))
        self._call("GetUniqueId", byref(unique))
        with (
            mock.patch.dict(os.environ, {"NCCL_PROTO": protocol} if protocol else {}),
            self.group(),
        ):
            for rank, (gpu, comm) in enumerate(zip(gpus, self._comms, strict=True)):
                with cupy.cuda.Device(gpu):
                    self._call("CommInitRankConfig", byref(comm), len(gpus), unique, rank, options)

    def version(self):
        return library.version_name(self._library.version)

    @contextlib.contextmanager
    def group(self):
        self._call("GroupStart")
        yield
        self._call("GroupEnd")

    def call(self, collective, rank, x, out, stream):
        """An fp32 sum, or a copy. The root is rank 0."""
        name, *terms = {
            "all_reduce": ("AllReduce", _SUM),
            "reduce_scatter": ("ReduceScatter", _SUM),
            "all_gather": ("AllGather",),
            "broadcast": ("Broadcast", _ROOT),
        }[collective]
        arrays = x.data.ptr, out.data.ptr, min(x.size, out.size), _FLOAT32
        self._call(name, *arrays, *terms, self._comms[rank], stream.ptr)

    def windows(self, devices, elements):
        """An fp32 array for each rank, in one of NCCL's symmetric windows."""
        import cupy

        arrays, windows = [], [c_void_p() for _ in devices]
        for device in devices:
            with device:
                address = c_void_p()
                self._call("MemAlloc", byref(address), c_size_t(4 * elements))
                memory = cupy.cuda.UnownedMemory(address.value, 4 * elements, self, device.id)
                arrays.append(cupy.ndarray(elements, "f4", cupy.cuda.MemoryPointer(memory, 0)))
        with self.group():
            for comm, x, window in zip(self._comms, arrays, windows, strict=True):
                span = c_void_p(x.data.ptr), c_size_t(x.nbytes)
                self._call("CommWindowRegister", comm, *span, byref(window), _SYMMETRIC)
        if not all(window.value for window in windows):
            raise RuntimeError("it has no symmetric windows on these GPUs")
        return arrays
