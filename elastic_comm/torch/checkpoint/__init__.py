"""Checkpoints on disk, whole or in shards."""
