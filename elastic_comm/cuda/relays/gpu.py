"""The CUDA calls behind the buffers of memory.py."""

from elastic_comm.cuda.device.driver import Device, cu
from elastic_comm.cuda.device.memory import DeviceMemory, GpuMemory, pin


class CudaMemory:
    def __init__(self, device: Device, memory: DeviceMemory) -> None:
        self._device, self._memory = device, memory
        self.address, self.nbytes = memory.address, memory.nbytes

    def export(self) -> int:
        with self._device.setting_up():
            return GpuMemory(self._device, self.address, self.nbytes).export()

    def read(self, offset: int, nbytes: int) -> bytes:
        with self._device.setting_up():
            return GpuMemory(self._device, self.address, self.nbytes).read(offset, nbytes)

    def share(self) -> int:
        with self._device.setting_up():
            return self._memory.export()

    def clear(self) -> None:
        with self._device.setting_up():
            self._memory.clear(self._device)

    def close(self) -> None:
        with self._device.setting_up():
            self._memory.close()


class CudaGpu:
    def __init__(self, device: Device) -> None:
        self._device = device

    def pin(self, address: int, nbytes: int) -> int:
        with self._device.setting_up():
            return pin(address, nbytes)

    def unpin(self, address: int) -> None:
        with self._device.setting_up():
            cu.cuMemHostUnregister(address)

    def allocate(self, nbytes: int) -> CudaMemory:
        with self._device.setting_up():
            memory = DeviceMemory.allocate(self._device, nbytes)
        return CudaMemory(self._device, memory)

    def map(self, descriptor: int, nbytes: int) -> CudaMemory:
        with self._device.setting_up():
            memory = DeviceMemory.of_peer(self._device, descriptor, nbytes, writable=True)
        return CudaMemory(self._device, memory)
