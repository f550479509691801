"""Algorithms: pure functions that return plans, and the choice among them."""
