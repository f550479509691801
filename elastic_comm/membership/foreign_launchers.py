"""Notices that another launcher has started this process as one of several."""

import os
import sys

from elastic_comm.config import Config
from elastic_comm.errors import ConfigError

# The variables that hold the number of processes. SLURM_NTASKS is not among them, since a batch
# script has it too, where only one process runs.
_LAUNCHERS = {
    "WORLD_SIZE": "torchrun or a launcher like it",
    "SLURM_STEP_NUM_TASKS": "srun",
    "OMPI_COMM_WORLD_SIZE": "mpirun",
    "MV2_COMM_WORLD_SIZE": "mpirun",
    "PMI_SIZE": "mpirun",
}


def started_together() -> tuple[int, str] | None:
    """How many processes were started with this one, and a clause that says so. None if alone."""
    for variable, launcher in _LAUNCHERS.items():
        text = os.environ.get(variable, "").strip()
        if text.isdecimal() and int(text) > 1:
            return int(text), f"{launcher} started {text} processes ({variable}={text})"
    # Processes that a script spawns itself may have no variables.
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        return dist.get_world_size(), f"torch.distributed has {dist.get_world_size()} processes"
    return None


def refuse_to_train_alone(settings: Config) -> None:
    """A controller or a size says which group is meant. Without both it would be a group of one."""
    if settings.controller is None and settings.size is None and (found := started_together()):
        count, clause = found
        raise ConfigError(
            f"{clause}, and each would train alone, since no controller is set. Start the script "
            f"with `elastic-comm run -n {count}` instead; or run `elastic-comm controller`, and "
            f"set ELASTIC_COMM_CONTROLLER=HOST:PORT and ELASTIC_COMM_SIZE={count}. If each is "
            "meant to train alone, set ELASTIC_COMM_SIZE=1"
        )
