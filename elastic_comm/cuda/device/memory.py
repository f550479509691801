"""Memory that processes share by file descriptor. The device's context must be current."""

import contextlib
import ctypes
import mmap
import os
from typing import Any, NamedTuple, Self

from elastic_comm.cuda.device.driver import Device, DriverError, check, cu
from elastic_comm.cuda.device.pinned_file import PinnedFile, new_file
from elastic_comm.util.integers import ceil_div

_DESCRIPTOR = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_ON_DEVICE = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
_READ = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READ
_READ_WRITE = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
_HAS_GPUDIRECT = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED
# Addresses and sizes of device memory are multiples of this.
GRANULE_BYTES = 2 << 20


class DeviceMemory:
    """A mapping of device memory. The pages last as long as any mapping, even if the owner dies."""

    def __init__(self, device: Device, handle: Any, nbytes: int, access: Any) -> None:
        self.nbytes = nbytes
        self._handle = handle
        self._grant = grant = cu.CUmemAccessDesc()
        grant.location.type, grant.location.id, grant.flags = _ON_DEVICE, device.ordinal, access
        with contextlib.ExitStack() as undo:
            undo.callback(lambda: cu.cuMemRelease(self._handle))
            self.address = int(check(cu.cuMemAddressReserve(nbytes, GRANULE_BYTES, 0, 0)))
            undo.callback(cu.cuMemAddressFree, self.address, nbytes)
            check(cu.cuMemMap(self.address, nbytes, 0, handle, 0))
            undo.callback(cu.cuMemUnmap, self.address, nbytes)
            check(cu.cuMemSetAccess(self.address, nbytes, [grant], 1))
            self._undo = undo.pop_all()

    @classmethod
    def allocate(cls, device: Device, bytes_at_least: int) -> Self:
        properties = cu.CUmemAllocationProp()
        properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type, properties.location.id = _ON_DEVICE, device.ordinal
        properties.requestedHandleTypes = _DESCRIPTOR
        # Without this, no NIC could reach it.
        properties.allocFlags.gpuDirectRDMACapable = check(
            cu.cuDeviceGetAttribute(_HAS_GPUDIRECT, device.handle)
        )
        recommended = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
        granule = max(
            check(cu.cuMemGetAllocationGranularity(properties, recommended)), GRANULE_BYTES
        )
        nbytes = ceil_div(bytes_at_least, granule) * granule
        handle = check(cu.cuMemCreate(nbytes, properties, 0))
        return cls(device, handle, nbytes, _READ_WRITE)

    @classmethod
    def of_peer(cls, device: Device, descriptor: int, nbytes: int, writable: bool = False) -> Self:
        """Maps a peer's memory, and closes the descriptor."""
        nbytes = ceil_div(nbytes, GRANULE_BYTES) * GRANULE_BYTES
        try:
            handle = check(cu.cuMemImportFromShareableHandle(descriptor, _DESCRIPTOR))
        finally:
            os.close(descriptor)
        return cls(device, handle, nbytes, _READ_WRITE if writable else _READ)

    def alias(self, device: Device) -> Self:
        """Maps the same pages at another address."""
        handle = check(cu.cuMemRetainAllocationHandle(self.address))
        return type(self)(device, handle, self.nbytes, _READ_WRITE)

    def replace_pages(self, device: Device) -> None:
        """Moves the contents to pages that nobody else maps. No kernel may use it meanwhile."""
        with contextlib.closing(self.allocate(device, self.nbytes)) as other:
            check(
                cu.cuMemcpyDtoDAsync(other.address, self.address, self.nbytes, device.side_stream)
            )
            check(cu.cuStreamSynchronize(device.side_stream))
            check(cu.cuMemUnmap(self.address, self.nbytes))
            self._handle, other._handle = other._handle, self._handle
            check(cu.cuMemMap(self.address, self.nbytes, 0, self._handle, 0))
            check(cu.cuMemSetAccess(self.address, self.nbytes, [self._grant], 1))

    def clear(self, device: Device) -> None:
        check(cu.cuMemsetD8Async(self.address, 0, self.nbytes, device.side_stream))
        check(cu.cuStreamSynchronize(device.side_stream))

    def export(self) -> int:
        return int(check(cu.cuMemExportToShareableHandle(self._handle, _DESCRIPTOR, 0)))

    def close(self) -> None:
        """No kernel may use it any more."""
        self._undo.close()


class HostPage:
    """Host pages that the device can access. They map a file, or else anonymous memory."""

    def __init__(self, descriptor: int = -1, nbytes: int = mmap.PAGESIZE) -> None:
        self.buffer = mmap.mmap(descriptor, nbytes)
        self.host_address = ctypes.addressof(ctypes.c_char.from_buffer(self.buffer))
        self.address = pin(self.host_address, nbytes)

    def close(self) -> None:
        """Unregisters the pages. They stay mapped, since another thread may be about to revoke."""
        cu.cuMemHostUnregister(self.host_address)


class _Pinning(NamedTuple):
    read_only: bool = False

    def pin(self, address: int, nbytes: int) -> int:
        return pin(address, nbytes, self.read_only)

    def unpin(self, address: int) -> None:
        cu.cuMemHostUnregister(address)


class PinnedMemory(PinnedFile):
    """Host memory with the methods of `DeviceMemory`, for GPUs that cannot map each other's."""

    _descriptor: int | None = None  # Only its owner keeps one.

    @classmethod
    def allocate(cls, device: Device, nbytes: int) -> Self:
        try:
            with contextlib.ExitStack() as undo:
                descriptor = new_file("elastic-comm-pinned", nbytes)
                undo.callback(os.close, descriptor)
                memory = cls(_Pinning(), os.dup(descriptor), nbytes)
                undo.pop_all()
        except OSError as problem:
            raise DriverError(f"cannot allocate {nbytes} bytes to pin: {problem}") from None
        memory._descriptor = descriptor
        return memory

    @classmethod
    def of_peer(cls, device: Device, descriptor: int, nbytes: int, writable: bool = False) -> Self:
        return cls(_Pinning(not writable and device.can_pin_read_only()), descriptor, nbytes)

    def clear(self, device: Device) -> None:
        ctypes.memset(self.host_address, 0, self.nbytes)

    def export(self) -> int:
        assert self._descriptor is not None
        return os.dup(self._descriptor)

    def close(self) -> None:
        super().close()
        del self.mapping
        if self._descriptor is not None:
            os.close(self._descriptor)


class GpuMemory(NamedTuple):
    """Device memory, with the interface that host/rdma/gpudirect.py needs."""

    gpu: Device
    address: int
    nbytes: int

    def export(self) -> int:
        kind = cu.CUmemRangeHandleType.CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD
        try:
            return int(check(cu.cuMemGetHandleForAddressRange(self.address, self.nbytes, kind, 0)))
        except DriverError as problem:
            raise OSError(f"the GPU's driver gives none: {problem}") from None

    def read(self, offset: int, nbytes: int) -> bytes:
        data, stream = bytearray(nbytes), self.gpu.side_stream
        check(cu.cuMemcpyDtoHAsync(data, self.address + offset, nbytes, stream))
        check(cu.cuStreamSynchronize(stream))
        return bytes(data)


def pin(address: int, nbytes: int, read_only: bool = False) -> int:
    """Pins host memory, and returns its address on the GPU."""
    flags = cu.CU_MEMHOSTREGISTER_DEVICEMAP | cu.CU_MEMHOSTREGISTER_READ_ONLY * read_only
    check(cu.cuMemHostRegister(address, nbytes, flags))
    return int(check(cu.cuMemHostGetDevicePointer(address, 0)))
