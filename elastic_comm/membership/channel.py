"""The one place where a client opens a channel to a controller, and says who it is."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import grpc

from elastic_comm.config import Config
from elastic_comm.security.certificates import Certificates, read_certificates, uses_tls
from elastic_comm.security.renewal import Renewed
from elastic_comm.security.tokens import configured_tokens

Options = Sequence[tuple[str, int | str]]

_OPTIONS: Options = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", -1),
    # A connection of its own, so that each attempt is a fresh one.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 200),
)
_SIGNS_OF_CLOSING = ("socket closed", "reset by peer", "broken pipe", "end of tcp", "alert")


class Target(NamedTuple):
    """One replica. Both fields are HOST:PORT."""

    name: str  # As the user gave it, which is what the replica must prove to be.
    address: str  # One of the name's addresses, or where a replica of that name pointed.


def explain_failure(config: Config, details: str) -> str | None:
    """Puts gRPC's words for a failed connection plainly, where TLS may be the cause."""
    words = details.lower()
    if "failed to connect" not in words:
        return None
    if "certificate_verify_failed" in words:
        reason = details.partition("CERTIFICATE_VERIFY_FAILED")[2].removesuffix("OK").strip(" :.")
        return f"its certificate is not trusted ({reason or 'see tls_ca'})"
    if "hostname verification" in words or "not in peer certificate" in words:
        return "its certificate is for another name; see tls_server_name"
    if "wrong_version_number" in words:
        return "it does not speak TLS"
    if any(sign in words for sign in _SIGNS_OF_CLOSING):
        if not uses_tls(config):
            return "it closed the connection; if it uses TLS, set tls_ca"
        return "it closed the connection; it may want a tls_cert that its own tls_ca signed"
    return None


def check_credentials(config: Config) -> None:
    """Raises ConfigError for files that cannot work. Once it has passed, nothing here raises."""
    _credentials(config)


def open_channel(config: Config, target: Target, options: Options = ()) -> grpc.aio.Channel:
    address = f"dns:///{target.address}"
    # The authority is also the name that gRPC looks for in the certificate.
    authority = config.tls_server_name or target.name
    options = (*_OPTIONS, ("grpc.default_authority", authority), *options)
    if (files := _credentials(config).get().certificates) is None:
        return grpc.aio.insecure_channel(address, options)
    return grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(*files), options)


def call_metadata(config: Config) -> tuple[tuple[str, str], ...]:
    """Sent with every call."""
    tokens = _credentials(config).get().tokens
    return (("authorization", f"Bearer {tokens[0]}"),) if tokens else ()


class _Credentials(NamedTuple):
    tokens: tuple[str, ...]
    certificates: Certificates | None


@functools.cache
def _credentials(config: Config) -> Renewed[_Credentials]:
    def read() -> _Credentials:
        certificates = read_certificates(config) if uses_tls(config) else None
        return _Credentials(configured_tokens(config), certificates)

    return Renewed(read)
