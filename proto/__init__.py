"""The versioned gRPC contract, and the stubs that `make stubs` generates from it."""
