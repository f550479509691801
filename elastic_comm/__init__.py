"""An elastic communicator runtime for fault-tolerant training."""

import os

# gRPC's fork handlers crash forked data loaders. It reads this once, on import.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
