"""What bounds a round across hosts. The forecast reads these too, so nothing here needs a GPU."""

STAGING_BYTES = 12 << 20
SPILL_BYTES = 32 << 20  # Allocated for the first array that skips memory.
DEVICE_BYTES = 16 << 20
DEVICE_STAGING_BYTES = 2 << 20  # With GPUDirect. They come out of the above.
# For arrays that skip memory: the kernels that pack and unpack them need aligned device memory.
BOUNCE_BYTES = 1 << 20
WORK_BYTES = DEVICE_BYTES - BOUNCE_BYTES
# The first copy and the last overlap with nothing, so a message is cut even if it fits a box.
ROUNDS_WANTED, SHARE_BYTES_MIN = 4, 4 << 20
