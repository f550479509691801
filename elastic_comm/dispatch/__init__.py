"""Chooses a backend for each call, and hands the call to it."""
