"""How many items a loss is the mean of, so that gradients are those of the whole batch."""
