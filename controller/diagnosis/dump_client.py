"""Fetches the trace of a worker whose Python cannot answer, from engine/telemetry/dump_server.h."""

import asyncio
import contextlib
import struct

from elastic_comm.config.parsers import split_address
from elastic_comm.errors import ConfigError
from elastic_comm.proto import telemetry_pb2 as tpb

BYTES_MAX = 1 << 20
PROOF_BYTES = 64
GREETING = struct.Struct("<8s12s")
_PREAMBLE = struct.Struct("<8sqQ")
_MAGIC = b"ec-dump2"


async def fetch_trace(address: str, key: str) -> tpb.Trace | None:
    """A worker chooses the address, so nothing is sent until a dump server has greeted."""
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms

    data = b""
    try:
        reader, writer = await asyncio.open_connection(*split_address(address))
        with contextlib.closing(writer):
            magic, nonce = GREETING.unpack(await reader.readexactly(GREETING.size))
            if magic != _MAGIC:
                return None
            algorithm = algorithms.ChaCha20(bytes.fromhex(key), bytes(4) + nonce)  # From block 0.
            stream = Cipher(algorithm, mode=None).decryptor()
            writer.write(stream.update(bytes(PROOF_BYTES)))
            while len(data) < BYTES_MAX and (part := await reader.read(1 << 16)):
                data += stream.update(part)
        magic, clock, entry_bytes = _PREAMBLE.unpack_from(data)
    except (OSError, EOFError, ConfigError, ValueError, struct.error):
        return None
    if magic != _MAGIC:
        return None
    entries, stacks = data[_PREAMBLE.size :][:entry_bytes], data[_PREAMBLE.size + entry_bytes :]
    return tpb.Trace(
        entries=entries, stacks=stacks.decode(errors="replace"), clock_nanoseconds=clock
    )
