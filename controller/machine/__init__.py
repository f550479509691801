"""The state machine of a job. It has no I/O, clock, thread or randomness."""
