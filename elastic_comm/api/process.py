"""What a process does for its communicators when it is told to end, forks or exits."""

import atexit
import contextlib
import functools
import logging
import multiprocessing
import os
import signal
import sys
import threading
from dataclasses import replace
from typing import NoReturn

from elastic_comm.api.communicator import Communicator
from elastic_comm.config import PREFIX, Config
from elastic_comm.core import _engine
from elastic_comm.membership import exit_report, launcher_note
from elastic_comm.runtime.agent import Agent
from elastic_comm.runtime.worker import Worker

log = logging.getLogger("elastic_comm")

# Held here until they have shut down: a member stays one even if its handle is dropped.
_open: dict[Communicator, Worker] = {}
# The members that have finished since the latest `init`. How this process exits still counts.
_finished: list[exit_report.Finished] = []
# Jobs that the script has named and finished, and that wait for this process to exit.
_awaiting_exit: dict[str, Config] = {}
_terminated = False
_exit_at_once = os._exit


def start(comm: Communicator) -> None:
    """Starts its agent, and answers for it until that has shut down."""
    for other in _open.copy().values():
        other.dispatcher.stop_halting()  # This one may have to outlive a fault of theirs.
    worker = _open[comm] = comm._worker
    settings = worker.agent.config
    _finished.clear()
    launcher_note.write("")
    if settings.controller:
        worker.on_finish = functools.partial(_note_finished, worker.agent)
    if multiprocessing.parent_process() is not None:
        os._exit = _close_and_exit
    if settings.leave_on_sigterm:
        _leave_on_sigterm(comm)
    worker.agent.start().add_done_callback(lambda _: _open.pop(comm, None))


def is_only_open(comm: Communicator) -> bool:
    others = (worker for each, worker in _open.copy().items() if each is not comm)
    return all(worker.agent.has_shut_down for worker in others)


def is_in_job(settings: Config) -> bool:
    for worker in _open.copy().values():
        config = worker.agent.config
        same_job = (config.controller, config.job) == (settings.controller, settings.job)
        if config.controller and same_job and worker.lifecycle.exit_reason is None:
            return True
    return False


def tell_launcher(settings: Config) -> Config:
    """Of the job that this process is about to join. Returns the settings to join it with."""
    earlier = launcher_note.followed_job()
    members = [each.lifecycle for each in _open.copy().values()]
    is_busy = any(each.member.supervised and each.exit_reason is None for each in members)
    launcher_note.follow(settings, is_busy=is_busy)
    _release_earlier_jobs()
    is_next_job = earlier not in (None, settings.job) and not launcher_note.is_launchers_job(
        settings
    )
    if is_next_job and settings.run_id == os.environ.get(PREFIX + "RUN_ID"):
        return replace(settings, run_id=None)  # A replacement was given that for the earlier job.
    return settings


def _release_earlier_jobs() -> None:
    for job, config in _awaiting_exit.copy().items():
        if not launcher_note.is_followed(config):
            _awaiting_exit.pop(job, None)
            exit_report.report_moving_on(config)


def _leave_on_sigterm(comm: Communicator) -> None:
    # A handler of the user's own stays.
    on_main_thread = threading.current_thread() is threading.main_thread()
    if on_main_thread and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _on_sigterm)
    if _terminated:
        comm.leave()


def _on_sigterm(*_: object) -> None:
    global _terminated
    _terminated = True
    # `close` may return a moment before its communicator is taken off the list.
    if all(worker.agent.has_shut_down for worker in _open.copy().values()):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
    for comm in _open.copy():
        comm.leave()


def _note_finished(agent: Agent) -> None:
    if agent.lifecycle.member.supervised:
        if not launcher_note.is_launchers_job(agent.config):
            _awaiting_exit[agent.config.job] = agent.config
            _release_earlier_jobs()
    elif not agent.session.ends_with_a_peer:  # Or the record does not outlast the job.
        _finished.append(exit_report.Finished(agent.config, agent.lifecycle.member.id))


def _uncaught_error() -> BaseException | None:
    error = getattr(sys, "last_value", None)
    return error if isinstance(error, BaseException) and not hasattr(sys, "ps1") else None


def close_all() -> None:
    """In the order in which they were made, also after one of them has raised."""
    with contextlib.ExitStack() as stack:
        for comm in reversed(_open.copy()):
            stack.callback(comm.__exit__, None, _uncaught_error(), None)


def close_at_exit() -> None:
    """Python ignores an exit handler's error, and would exit with 0."""
    try:
        close_all()
    except Exception:
        _engine.fail_at_exit()
        raise


def _report_exit() -> None:
    if error := _uncaught_error():
        exit_report.report_failure(_finished, f"raised {type(error).__name__}")
    else:
        exit_report.report_status_later(_finished)


def _close_and_exit(status: int) -> NoReturn:
    """`multiprocessing` ends a forked process with `os._exit`, past this module's exit handlers."""
    try:
        if threading.current_thread() is threading.main_thread():
            if status:
                exit_report.report_failure(_finished, f"exited with status {status}")
            else:
                close_all()
    except Exception:
        log.exception("closing failed")
        status = 1
    finally:
        _exit_at_once(status)


def _detach_after_fork() -> None:
    for worker in _open.values():
        worker.detach_after_fork()
    _open.clear()
    _awaiting_exit.clear()
    _finished.clear()
    # Data loaders end their children with SIGTERM, which may then be in native code.
    if signal.getsignal(signal.SIGTERM) is _on_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


atexit.register(_report_exit)  # The last to be registered runs first.
atexit.register(close_at_exit)
os.register_at_fork(after_in_child=_detach_after_fork)
