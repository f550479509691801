"""Reads the engine's record of recent calls and steps."""

import struct
from enum import IntEnum
from typing import NamedTuple

from elastic_comm.core.calls import Signature

SAMPLES_PER_SECOND_MAX = 250  # From all of a job's members together.
LANE_KINDS = 3  # As in engine/protocol/wire.h.
_ENTRY = struct.Struct("<qqQQIIIiIIBBBBBBxx")  # Recorder::Entry in engine/telemetry/recorder.h.
ENTRY_BYTES = _ENTRY.size


class State(IntEnum):
    PENDING = 0
    DONE = 1
    FAILED = 2


class Kind(IntEnum):
    ON_HOST = 0
    ON_DEVICE = 1
    STEP = 2


class Entry(NamedTuple):
    began: int  # In nanoseconds of its host's monotonic clock.
    ended: int
    elements: int  # Of a step: its index.
    device_nanoseconds: int
    generation: int
    lane: int
    number: int
    peer: int  # -1 for a collective.
    root: int
    group_size: int
    collective: int
    dtype: int
    reduction: int
    purpose: int
    state: int
    kind: int

    def __str__(self) -> str:
        if self.kind == Kind.STEP:
            return f"step {self.elements}"
        fields = self.collective, self.dtype, self.reduction, self.purpose, self.root, self.elements
        try:
            return str(Signature(*fields))
        except (ValueError, IndexError):
            return "a call of another version"


def decode(data: bytes) -> list[Entry]:
    """Oldest first."""
    whole = data[: len(data) - len(data) % ENTRY_BYTES]
    return sorted(map(Entry._make, _ENTRY.iter_unpack(whole)))


def trim(data: bytes, entries_max: int) -> bytes:
    """Keeps the calls in flight, and then the newest."""
    if len(data) <= entries_max * ENTRY_BYTES:
        return data
    entries = sorted(decode(data), key=lambda entry: entry.state == State.PENDING)
    return b"".join(_ENTRY.pack(*entry) for entry in entries[len(entries) - entries_max :])
