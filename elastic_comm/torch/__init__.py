"""PyTorch: the `"elastic"` backend, and elastic training."""
