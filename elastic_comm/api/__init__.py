"""What users call: `init`, the communicator and its collectives."""
