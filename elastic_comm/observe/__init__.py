"""What a worker measures of itself, and how operators are shown it."""
