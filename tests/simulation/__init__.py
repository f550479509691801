"""Runs the real controller and workers on a seeded clock, network and store.

docs/internals/testing.md describes the simulation.
"""
