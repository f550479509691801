"""Stragglers, stalls and metrics, from records and workers' samples."""
