"""NCCL as a comparison needs it: all ranks in one process, blocking, and with no checks."""

import contextlib
import os
from ctypes import byref, c_int, c_size_t, c_void_p

from elastic_comm.cuda.nccl import library

_FLOAT32, _SUM, _SYMMETRIC = 7, 0, 1


class Nccl:
    """One communicator for each listed GPU, all in this process. Make only one of these.

    Tuned, it has no support for graphs that are replayed beside other calls, which makes small
    replayed calls much faster. NCCL reads that setting once in a process.
    """

    def __init__(self, path, gpus, tuned):
        if (crowd := max(map(gpus.count, gpus))) > 1:
            # Ranks may share a GPU from 2.30 on, if all their blocks fit on it at once.
            os.environ["NCCL_MULTI_RANK_GPU_ENABLE"] = "1"
            os.environ.setdefault("NCCL_MAX_CTAS", str(128 // crowd))
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.pop("NCCL_GRAPH_MIXING_SUPPORT", None)
        if tuned:
            os.environ["NCCL_GRAPH_MIXING_SUPPORT"] = "0"
        self._library = library.load(str(path))
        self._call = self._library.call
        comms = (c_void_p * len(gpus))()
        self._call("CommInitAll", comms, len(gpus), (c_int * len(gpus))(*gpus))
        self._comms = [c_void_p(comm) for comm in comms]

    def version(self):
        return library.version_name(self._library.version)

    @contextlib.contextmanager
    def group(self):
        self._call("GroupStart")
        yield
        self._call("GroupEnd")

    def all_reduce(self, rank, x, out, stream):
        where = self._comms[rank], stream.ptr
        self._call("AllReduce", x.data.ptr, out.data.ptr, x.size, _FLOAT32, _SUM, *where)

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
