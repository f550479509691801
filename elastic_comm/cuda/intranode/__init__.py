"""The backend for GPUs that reach each other's memory. It runs the project's kernels."""
