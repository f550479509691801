"""`elastic-comm chaos`: a job that checks itself, under seeded faults."""
