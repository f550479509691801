"""An elastic communicator runtime for fault-tolerant training."""

import importlib
import os
import pkgutil
from typing import TYPE_CHECKING, Any

from elastic_comm.config import Config
from elastic_comm.errors import (
    CommError,
    ConfigError,
    Evicted,
    JobEnded,
    MismatchError,
    PeerLost,
    Released,
    Revoked,
    Timeout,
)
from elastic_comm.version import __version__

if TYPE_CHECKING:
    from elastic_comm.api.bootstrap import init
    from elastic_comm.api.collectives import Child
    from elastic_comm.api.communicator import Communicator, Status
    from elastic_comm.api.init_all import init_all
    from elastic_comm.backend.work import Work
    from elastic_comm.runtime.worker import Change
    from elastic_comm.training.attempt import Attempt
    from elastic_comm.training.step import Step

__all__ = [
    "Attempt",
    "Change",
    "Child",
    "CommError",
    "Communicator",
    "Config",
    "ConfigError",
    "Evicted",
    "JobEnded",
    "MismatchError",
    "PeerLost",
    "Released",
    "Revoked",
    "Status",
    "Step",
    "Timeout",
    "Work",
    "__version__",
    "init",
    "init_all",
]

# A checkout has no built engine, and hides the installed package from programs started in it.
__path__ = pkgutil.extend_path(__path__, __name__)

# gRPC reads these once, on import. Its fork handlers crash forked data loaders.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

# Loaded on first use, so that the controller and the command line do without NumPy and the engine.
_MODULES = {
    "init": "api.bootstrap",
    "init_all": "api.init_all",
    "Attempt": "training.attempt",
    "Child": "api.collectives",
    "Change": "runtime.worker",
    "Communicator": "api.communicator",
    "Status": "api.communicator",
    "Step": "training.step",
    "Work": "backend.work",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(
            importlib.import_module(f"{__name__}.{_MODULES[name]}"), name
        )
        return value
