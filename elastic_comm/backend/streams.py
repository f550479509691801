"""How many TCP connections carry a GPU's data between hosts."""

import os

from elastic_comm.backend.group import Group

STREAMS_USUAL_MAX = 8


def streams_wanted(group: Group) -> int:
    """How many TCP connections, each with a thread, this rank would use at once."""
    members = group.generation.members
    neighbours = sum(member.host == members[group.generation.rank].host for member in members)
    cores = min(len(os.sched_getaffinity(0)), (os.cpu_count() or 1) // neighbours)
    return group.services.config.tcp_streams or min(max(cores - 1, 1), STREAMS_USUAL_MAX)
