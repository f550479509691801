"""Which samples make up each step, and how they are loaded."""
