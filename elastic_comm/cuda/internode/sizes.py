"""The sizes that bound an internode round. The forecast reads them too, so this needs no GPU."""

STAGING_BYTES = 12 << 20
SPILL_BYTES = 32 << 20  # Allocated for the first non-contiguous array.
DEVICE_BYTES = 16 << 20
DEVICE_STAGING_BYTES = 2 << 20  # With GPUDirect. These buffers are part of DEVICE_BYTES.
# The kernels that pack and unpack non-contiguous arrays need aligned device memory.
BOUNCE_BYTES = 1 << 20
WORK_BYTES = DEVICE_BYTES - BOUNCE_BYTES
# The first and last copies overlap with nothing, so a message is cut into rounds even if it fits in
# one staging buffer.
ROUNDS_WANTED, SHARE_BYTES_MIN = 4, 4 << 20
