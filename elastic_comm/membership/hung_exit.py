"""The two signals by which a launcher and its worker deal with a hang."""

import contextlib
import faulthandler
import functools
import os
import signal

from elastic_comm.config import Config

# To the worker: write the stacks of all threads to stderr, and die. That takes no GIL.
DUMP_AND_DIE = signal.SIGRTMAX - 7
# To its keeper: have the launcher ask the controller now. Any other parent ignores it.
NEWS = signal.SIGURG
_STDERR = 2


def prepare(config: Config) -> None:
    if config.launch_id:
        _register()


@functools.cache
def _register() -> None:
    if signal.getsignal(DUMP_AND_DIE) is signal.SIG_DFL:
        faulthandler.register(DUMP_AND_DIE, _STDERR, all_threads=True, chain=True)


def wake_launcher(config: Config) -> None:
    if config.launch_id:
        with contextlib.suppress(OSError):
            os.kill(os.getppid(), NEWS)
