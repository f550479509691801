"""The one place where a client opens a channel to a controller, and says who it is."""

from collections.abc import Sequence
from typing import NamedTuple

import grpc

from elastic_comm.config import Config

Options = Sequence[tuple[str, int | str]]

_OPTIONS: Options = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", -1),
    # A connection of its own, so that each attempt is a fresh one.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 200),
)


class Target(NamedTuple):
    """One replica. Both fields are HOST:PORT."""

    name: str  # As the user gave it, which is what the replica must prove to be.
    address: str  # One of the name's addresses, or where a replica of that name pointed.


def open_channel(config: Config, target: Target, options: Options = ()) -> grpc.aio.Channel:
    options = (*_OPTIONS, ("grpc.default_authority", target.name), *options)
    return grpc.aio.insecure_channel(f"dns:///{target.address}", options)


def call_metadata(config: Config) -> tuple[tuple[str, str], ...]:
    """Sent with every call."""
    return ()
