"""The backends that use NCCL. Importing this package alone needs no GPU library."""

from elastic_comm.config import Config
from elastic_comm.core.gpu_probe import require_gpu
from elastic_comm.cuda.nccl import library
from elastic_comm.errors import ConfigError


def require_nccl(config: Config) -> library.Library:
    """The library, or a `ConfigError` that says why this process cannot use it."""
    try:
        nccl = library.require(config.nccl_library)
        require_gpu()
    except ConfigError as problem:
        raise ConfigError(f"nccl is among the transports, but {problem}") from None
    return nccl
