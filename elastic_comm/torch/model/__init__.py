"""Models and optimizers as entries of a loop's state."""
