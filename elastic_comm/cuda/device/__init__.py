"""What all GPU backends use: the driver, device memory, arrays and compiled kernels."""
