"""One GPU, as all GPU backends use it."""
