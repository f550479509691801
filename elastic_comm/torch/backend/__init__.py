"""The `"elastic"` backend of `torch.distributed`."""
