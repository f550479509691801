"""The lanes and connections that relays use."""

from collections.abc import Sequence

from elastic_comm.backend.generation import Generation
from elastic_comm.backend.members import may_use
from elastic_comm.backend.services import Services
from elastic_comm.backend.streams import streams_wanted
from elastic_comm.core import _engine
from elastic_comm.util.integers import ceil_div

# A link's relay lanes go in turn to windows, and to the FIFOs of each of its ends.
_LANE_KINDS = 3
_LANES_EACH = 1 << 28
_STRIPED_PEERS_MAX = 64


def window_lane(generation: Generation) -> int:
    """All ranks make their windows in the same order."""
    return next(generation.tallies["windows"]) % _LANES_EACH * _LANE_KINDS


def sending_lane(generation: Generation, peer: int) -> int:
    """A new one each time, which the peer has to be told."""
    return next(generation.tallies["lanes", peer]) * _LANE_KINDS + 1 + (generation.rank < peer)


def has_rails(generation: Generation, peer: int) -> bool:
    return _engine.has_rails(generation.native, peer)


def add_stripes(services: Services, generation: Generation, peers: Sequence[int]) -> None:
    """Spreads this rank's TCP streams over those of the links that have no rails."""
    own, linked = generation.members[generation.rank], generation.native.linked()

    def uses_tcp(peer: int) -> bool:
        member = generation.members[peer]
        may_get_rails = peer not in linked and may_use("rdma", own, member)
        return may_use("tcp", own, member) and not (may_get_rails or has_rails(generation, peer))

    streams, wanting = streams_wanted(generation, services.config), list(filter(uses_tcp, peers))
    if streams > 1 and 0 < len(wanting) <= _STRIPED_PEERS_MAX:
        services.connect_stripes(generation, wanting, ceil_div(streams, len(wanting)))
