"""Reads the files that TLS needs. gRPC would take bad ones, and fail later without a reason."""

import functools
from datetime import UTC, datetime
from typing import TYPE_CHECKING, NamedTuple

from elastic_comm.config import Config, read_text
from elastic_comm.errors import ConfigError

if TYPE_CHECKING:
    from cryptography.x509 import Certificate


class Certificates(NamedTuple):
    """In PEM."""

    authority: bytes | None
    key: bytes | None
    chain: bytes | None

    def why_not_valid(self) -> str | None:
        """How today lies outside the dates of this end's certificate, if it does."""
        if self.chain is None:
            return None
        own, now = _parse(self.chain)[0], datetime.now(UTC)
        if now > own.not_valid_after_utc:
            return f"expired on {own.not_valid_after_utc:%Y-%m-%d %H:%M} UTC"
        if now < own.not_valid_before_utc:
            return f"is not valid before {own.not_valid_before_utc:%Y-%m-%d %H:%M} UTC"
        return None


def uses_tls(config: Config) -> bool:
    if config.tls is not None:
        return config.tls
    return bool(config.tls_ca or config.tls_cert or config.tls_key)


def read_certificates(config: Config) -> Certificates:
    """Raises ConfigError for files that cannot work."""
    if bool(config.tls_cert) != bool(config.tls_key):
        raise ConfigError("tls_cert and tls_key go together, but only one is set")
    authority = _read_chain(config.tls_ca, "tls_ca") if config.tls_ca else None
    if not (config.tls_cert and config.tls_key):
        return Certificates(authority, None, None)
    chain = _read_chain(config.tls_cert, "tls_cert")
    key = read_text(config.tls_key, "tls_key", secret=True).encode()
    if problem := _why_not_its_key(key, chain):
        raise ConfigError(f"the tls_key {config.tls_key} {problem}")
    found = Certificates(authority, key, chain)
    if problem := found.why_not_valid():
        raise ConfigError(f"the tls_cert {config.tls_cert} {problem}")
    return found


def _read_chain(path: str, setting: str) -> bytes:
    pem = read_text(path, setting).encode()
    try:
        _parse(pem)
    except ValueError:
        raise ConfigError(f"the {setting} {path} holds no certificate in PEM") from None
    return pem


@functools.lru_cache(maxsize=8)
def _parse(pem: bytes) -> "list[Certificate]":
    from cryptography import x509

    return x509.load_pem_x509_certificates(pem)


@functools.lru_cache(maxsize=8)
def _why_not_its_key(key: bytes, chain: bytes) -> str | None:
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    try:
        public = load_pem_private_key(key, password=None).public_key()
    except TypeError:
        return "is encrypted, and there is no way to give its password"
    except (ValueError, UnsupportedAlgorithm):
        return "holds no private key in PEM"
    return None if public == _parse(chain)[0].public_key() else "does not belong to the tls_cert"
