"""The environment that a launcher gives to all its workers."""

import os

from elastic_comm.config import PREFIX, Config
from elastic_comm.launcher import torchrun


def common_environment(
    config: Config, workers: int, nodes: int, *, embedded: bool
) -> dict[str, str]:
    # With a controller of its own, each host would train a job of its own.
    unreachable = embedded and nodes > 1
    settings = {
        "CONTROLLER": None if unreachable else config.controller,
        "JOB": config.job,
        "SIZE": workers * nodes if unreachable else config.size,
        "MIN_SIZE": config.min_size,
        "MAX_SIZE": config.max_size,
        "RUN_ID": config.run_id,
        "SCRIPT_ID": config.script_id,
        "LEAVE_ON_SIGTERM": 1,
    }
    if embedded and not unreachable:
        settings["TLS"] = 0  # Whatever the settings say of a cluster's controller.
    threads = max(1, len(os.sched_getaffinity(0)) // workers)
    environment = {"OMP_NUM_THREADS": str(threads), **os.environ, "PYTHONUNBUFFERED": "1"}
    for name, value in settings.items():
        environment.pop(PREFIX + name, None)
        if value is not None:
            environment[PREFIX + name] = str(value)
    for name in torchrun.GLOBAL_VARIABLES:
        environment.pop(name, None)
    return environment
