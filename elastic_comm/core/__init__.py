"""Calls and arrays: how they are described and checked."""
