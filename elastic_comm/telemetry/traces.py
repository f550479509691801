"""A worker's recent calls and Python stacks, also while one of its threads holds the GIL."""

import faulthandler
import functools
import os
import secrets
import signal
import socket
import struct
import sys
import threading
import time
import traceback

from elastic_comm.config.parsers import join_address
from elastic_comm.core import _engine, call_record
from elastic_comm.proto import telemetry_pb2 as tpb

FRAMES_MAX = 64
STACK_LENGTH_MAX = 256 << 10
_GRPC_THREAD = "(_poll_wrapper)"
_STACK_SIGNALS = range(signal.SIGRTMAX - 8, signal.SIGRTMAX - 16, -1)


def take_trace(recorder: _engine.Recorder, order: tpb.Order) -> tpb.Trace:
    return tpb.Trace(
        number=order.trace_number,
        entries=call_record.trim(recorder.entries(), order.trace_entries),
        stacks=_stacks()[:STACK_LENGTH_MAX].encode(errors="replace").decode(),
        clock_nanoseconds=time.monotonic_ns(),
    )


def is_the_users(thread: threading.Thread) -> bool:
    return not (thread.name.startswith("ec-") or thread.name.endswith(_GRPC_THREAD))


def _stacks() -> str:
    """In faulthandler's form. It reads no source, since the file system may be what hangs."""
    frames, lines = sys._current_frames(), []
    for thread in threading.enumerate():
        if thread.ident in frames and is_the_users(thread):
            lines.append(f"Thread {thread.name} (most recent call first):")
            walked = zip(
                traceback.walk_stack(frames[thread.ident]), range(FRAMES_MAX), strict=False
            )
            lines += [
                f'  File "{frame.f_code.co_filename}", line {line} in {frame.f_code.co_name}'
                for (frame, line), _ in walked
            ]
            lines.append("")
    return "\n".join(lines)


class DumpServer:
    """A port on which a thread of the engine gives the trace, encrypted, to who proves the key."""

    def __init__(self, recorder: _engine.Recorder, address: str) -> None:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self.key = secrets.token_hex(32)
        words = struct.unpack("<8I", bytes.fromhex(self.key))
        with socket.create_server((address, 0), family=family) as listener:
            self.address = join_address(address, listener.getsockname()[1])
            self.native = _engine.DumpServer(recorder, listener.fileno(), words, *_stack_writer())


@functools.cache
def _stack_writer() -> tuple[int, int]:
    """A file, and a signal that nobody else uses on which faulthandler writes all stacks to it."""
    for number in _STACK_SIGNALS:
        if signal.getsignal(number) is signal.SIG_DFL:
            file = os.memfd_create("elastic-comm-stacks")
            faulthandler.register(number, file, all_threads=True)
            return file, number
    return -1, 0
