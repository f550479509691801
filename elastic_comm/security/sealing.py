"""Passes a secret to one process through a place that others can read, such as PyTorch's store."""

import hashlib

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from elastic_comm.errors import ConfigError

_KEY_BYTES = 32
_NONCE = bytes(12)  # Each message has a key of its own.


class Recipient:
    def __init__(self) -> None:
        self._key = X25519PrivateKey.generate()
        self.public_key = _public(self._key).hex()

    def unseal(self, sealed: bytes) -> str:
        sender, message = sealed[:_KEY_BYTES], sealed[_KEY_BYTES:]
        try:
            return _cipher(self._key, sender).decrypt(_NONCE, message, None).decode()
        except (InvalidTag, ValueError):
            raise ConfigError(
                "the group's token was meant for another process; do two have the same rank?"
            ) from None


def seal(secret: str, public_key: str) -> bytes:
    key = X25519PrivateKey.generate()
    cipher = _cipher(key, bytes.fromhex(public_key))
    return _public(key) + cipher.encrypt(_NONCE, secret.encode(), None)


def _public(key: X25519PrivateKey) -> bytes:
    return key.public_key().public_bytes_raw()


def _cipher(own: X25519PrivateKey, other: bytes) -> ChaCha20Poly1305:
    shared = own.exchange(X25519PublicKey.from_public_bytes(other))
    both = b"".join(sorted([_public(own), other]))
    return ChaCha20Poly1305(hashlib.sha256(shared + both).digest())
