"""Copies of the state in shared memory, which outlive their workers."""
