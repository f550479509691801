"""The `"elastic"` backend of `torch.distributed`."""

BACKEND = "elastic"
