"""`init_all`: a whole group in one process."""

import asyncio
import concurrent.futures
import contextlib
import os
import threading
import uuid
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from elastic_comm.api.bootstrap import init
from elastic_comm.api.communicator import Communicator
from elastic_comm.config import Config, ConfigSource
from elastic_comm.core.gpu_probe import require_gpu
from elastic_comm.errors import ConfigError
from elastic_comm.membership.control_thread import control_loop
from elastic_comm.security.tokens import new_token

# The controller serves every such group, until the process ends.
_serving = contextlib.AsyncExitStack()
# It speaks no TLS, whatever the settings say. This keeps the host's other users out.
_TOKEN = new_token()
_address: str | None = None
_lock = threading.Lock()


def init_all(
    devices: Iterable[Any],
    timeout: float | None = None,
    config: ConfigSource | None = None,
) -> list[Communicator]:
    """One communicator for each listed GPU, in rank order, all in this process.

    One thread can make the calls of all ranks in turn. A GPU may be listed more than once;
    its ranks then need a stream each.
    """
    gpus = list(devices)
    if not gpus or any(gpu is None or str(gpu) == "cpu" for gpu in gpus):
        raise ConfigError(f"devices={gpus!r} is not a list of one or more GPUs")
    # Streams that share a hardware queue would hold up the kernels that theirs wait for.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    settings = Config.load(config, timeout=timeout)
    require_gpu()
    job, size, address = f"init-all-{uuid.uuid4().hex[:8]}", len(gpus), _controller(settings)
    with contextlib.ExitStack() as undo:
        comms = []
        for rank, gpu in enumerate(gpus):
            own = replace(settings, local_rank=rank, tls=False, token=_TOKEN, token_file=None)
            comms.append(init(address, job, size, 1, size, gpu, blocking=False, config=own))
            comms[-1]._worker.agent.session.ends_with_a_peer = True
            undo.callback(comms[-1].close)
            undo.callback(comms[-1].abort)
        with concurrent.futures.ThreadPoolExecutor(size) as threads:
            list(threads.map(_connect, comms))
        undo.pop_all()
    return comms


def _controller(settings: Config) -> str:
    from elastic_comm.controller.rpc.server import serve

    global _address
    with _lock:
        if _address is None:
            starting = asyncio.run_coroutine_threadsafe(
                _serving.enter_async_context(serve(config=Config(token=_TOKEN))), control_loop()
            )
            _address = starting.result(settings.connect_timeout).address
        return _address


def _connect(comm: Communicator) -> None:
    """A generation's first call waits for the other ranks, which a single thread could not do."""
    import cupy

    comm.ready.wait()
    cupy.cuda.Device(comm._dispatcher.device).use()
    with cupy.cuda.Stream(non_blocking=True):
        comm.all_reduce(cupy.empty(0, cupy.float32), blocking=False).wait()
