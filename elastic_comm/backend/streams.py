"""How many TCP connections carry a GPU's data between hosts."""

import os

from elastic_comm.backend.generation import Generation
from elastic_comm.config import Config

STREAMS_USUAL_MAX = 8


def streams_wanted(generation: Generation, config: Config) -> int:
    """How many TCP connections, each with a thread, this rank would use at once."""
    members = generation.members
    neighbours = sum(member.host == members[generation.rank].host for member in members)
    cores = min(len(os.sched_getaffinity(0)), (os.cpu_count() or 1) // neighbours)
    return config.tcp_streams or min(max(cores - 1, 1), STREAMS_USUAL_MAX)
