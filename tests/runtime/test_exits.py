"""What the package leaves to the interpreter's end."""

import os
import subprocess
import sys

import pytest

SLOW_EXIT = """
import asyncio, ctypes
from elastic_comm.membership.control_thread import control_loop

async def set_timers():
    for seconds in (0.8, 1.6):
        loop.call_later(seconds, int)

loop = control_loop()
asyncio.run_coroutine_threadsafe(set_timers(), loop).result()
# As CUDA's destructors do, this keeps the process for a while after Python has ended.
libc = ctypes.CDLL(None)
libc["__cxa_atexit"](libc.usleep, ctypes.c_void_p(2_000_000), None)
"""


def test_a_timer_of_the_control_thread_does_not_outlive_python():
    assert subprocess.run([sys.executable, "-c", SLOW_EXIT]).returncode == 0


LATE_INIT = """
import atexit, os

@atexit.register  # Before the package's own handlers, and so run after them.
def last_act():
    with ec.init(job=os.environ["ELASTIC_COMM_JOB"] + "-late") as comm:
        print(comm.size)

import elastic_comm as ec

ec.init().barrier()
"""


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="no thread can start at exit")
def test_an_exit_handler_can_still_join_a_job(controller):
    settings = {"CONTROLLER": controller.address, "JOB": "exit-handler", "SIZE": "1"}
    environment = os.environ | {f"ELASTIC_COMM_{name}": value for name, value in settings.items()}
    ended = subprocess.run([sys.executable, "-c", LATE_INIT], env=environment, capture_output=True)
    assert (ended.returncode, ended.stdout) == (0, b"1\n")


FAILED_CLOSE = """
import atexit

atexit.register(lambda: print(first.status, second.status))  # It runs after the package's own.

import elastic_comm as ec
from elastic_comm.api.integration import Integration

first, second = ec.init(), ec.init()
Integration(first).set_checkpoint_error(OSError("the disk is full"))
"""


def test_a_communicator_that_fails_to_close_at_exit_leaves_no_other_open():
    ended = subprocess.run([sys.executable, "-c", FAILED_CLOSE], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (1, "aborted closed\n")
    assert "the disk is full" in ended.stderr
