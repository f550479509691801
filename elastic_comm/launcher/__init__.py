"""Starts a job's workers on one host and replaces those that die. Internal to the command line."""
