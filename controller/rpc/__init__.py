"""The gRPC server, which runs each job's state machine on its event loop."""
