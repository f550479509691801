"""The GPU data path."""
