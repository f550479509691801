"""The controller, which decides who belongs to each job.

`job.Job` and what it imports are a pure state machine: no I/O, clock or randomness. `driver`,
`service`, `server`, `metrics` and the stores adapt it to asyncio, gRPC, Prometheus and storage.
"""
