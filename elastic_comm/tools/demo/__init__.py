"""Trains a small language model through a kill and a join. Internal to the command line."""
