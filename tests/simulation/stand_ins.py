"""Puts the simulated clock, threads, chance, network and engine under the real code."""

import concurrent.futures._base
import contextlib
import gc
import logging
import os
import random
import secrets
import sys
import threading
import time
import uuid
from types import SimpleNamespace
from unittest import mock

from elastic_comm.backend import work
from elastic_comm.backend.group import Group
from elastic_comm.config import Config
from elastic_comm.controller.machine import presence, proposer
from elastic_comm.controller.rpc import leadership
from elastic_comm.controller.store import lease
from elastic_comm.core import _engine
from elastic_comm.dispatch.dispatcher import Dispatcher
from elastic_comm.host.links import Links
from elastic_comm.launcher import client, jobs, restarts, supervisor, torchrun
from elastic_comm.membership import channel, control_thread, launcher_note
from elastic_comm.proto.control_pb2_grpc import ControllerStub
from elastic_comm.snapshots import claims, copying, slot_writer, slots, snapshot, stripes
from elastic_comm.telemetry.activity import ActivityMonitor
from elastic_comm.telemetry.metrics import WorkerMetrics
from elastic_comm.training.transfer import on_host, protocol
from simulation import control_plane, data_plane, hosts
from simulation.scheduler import Condition, Flag, Scheduler, Time


def _but(module, **changes):
    return SimpleNamespace(**{**vars(module), **changes})


def _chance():
    return Scheduler.current.random


def _replacements():
    """Pairs of a real thing and its stand-in. All that is not listed here runs as it is."""
    named = lambda: SimpleNamespace(hex=Scheduler.current.process.name)  # noqa: E731
    return [
        (time, _but(time, **{k: getattr(Time, k) for k in vars(Time) if k[0] != "_"})),
        (threading, _but(threading, Condition=Condition, Event=Flag)),
        (random, _but(random, SystemRandom=_chance)),
        (
            secrets,
            _but(
                secrets,
                token_hex=lambda _: _chance().randbytes(3).hex(),
                token_bytes=bytes,
                randbits=lambda bits: _chance().getrandbits(bits),
            ),
        ),
        (uuid, _but(uuid, uuid4=named)),
        (control_thread.control_loop, lambda: Scheduler.current.process),
        (control_thread.on_control_thread, lambda: Scheduler.current.thread is None),
        (launcher_note.is_followed, lambda _: Scheduler.current.world.plan.has_launcher),
        (channel.open_channel, control_plane.Channel),
        (ControllerStub, lambda channel: channel),
        (lease.EtcdLease, control_plane.Lease),
        (_engine, _but(_engine, Engine=data_plane.Engine)),
        (Links, data_plane.Links),
        (Group, data_plane.Group),
        (Dispatcher, data_plane.Dispatcher),
        (WorkerMetrics, data_plane.Metrics),
        (supervisor.WorkerProcess, hosts.WorkerProcess),
        (jobs.HungWorkers, hosts.HungWorkers),
        (supervisor.common_environment, lambda config, *_, **__: {"config": config}),
        (torchrun.Rendezvous, hosts.Rendezvous),
        (client._ask, hosts.ask),
        (slots.Slot, hosts.Slot),
        (slot_writer.SlotWriter, hosts.SlotWriter),
        (stripes.Cut, hosts.Cut),
        (claims.free_bytes, lambda: 1 << 30),
        (snapshot.script_digest, lambda: Scheduler.current.process.script),
    ]


class _Log(logging.Handler):
    def emit(self, record):
        world = Scheduler.current.world
        process, message = Scheduler.current.process, record.getMessage()
        world.note(process, f"logs: {message}")
        if "does not start again" in message:
            world.refusals[process] = message
        if (
            record.module in ("snapshot", "taker") and "edited" not in message
        ):  # Nothing here damages a slot.
            world.fail("snapshot", message)
        is_of_a_newcomer = any(each in message for each in ("go on without", "going on without"))
        is_true = is_of_a_newcomer and any(each.oddity for each in world.trainers.values())
        if record.levelno >= logging.ERROR and not is_true:
            world.fail("calls", message, record.exc_info and record.exc_info[1])


@contextlib.contextmanager
def installed():
    """It takes a few milliseconds, so many simulations share it."""
    stand_ins = {id(real): stand_in for real, stand_in in _replacements()}
    modules = [module for name, module in sys.modules.items() if name.startswith("elastic_comm.")]
    log = logging.getLogger("elastic_comm")
    with contextlib.ExitStack() as stack:

        def replace(owner, name, value):
            stack.enter_context(mock.patch.object(owner, name, value))

        for module in [*modules, concurrent.futures._base]:
            for name, value in list(vars(module).items()):
                if id(value) in stand_ins:
                    replace(module, name, stand_ins[id(value)])
        # Polls that would take much of the time, and decide nothing.
        replace(work, "SIGNAL_CHECK_SECONDS", 5.0)
        replace(leadership, "LOOK_EVERY_SECONDS", 0.25)
        replace(presence, "MISSING_HEARTBEATS", 6)  # Longer than any but the lasting cuts.
        replace(proposer, "RESTART_TIMEOUT_SECONDS", hosts.PATIENCE_S)
        replace(restarts, "FOLLOWER_TIMEOUT_SECONDS", hosts.PATIENCE_S)
        # So that even these states travel in two pieces, and from two donors.
        replace(on_host, "PIECE_BYTES", 16)
        replace(protocol, "STRIPED_BYTES_MIN", 0)
        replace(on_host, "run_all", lambda jobs, _: [job() for job in jobs])
        replace(ActivityMonitor, "start", lambda _: None)  # It inspects real threads.
        replace(Config, "__post_init__", lambda _: None)  # It takes longer than a worker's life.
        for module in (launcher_note, slots):
            replace(module, "os", _but(os, environ=hosts.Environment()))
        replace(copying, "ctypes", hosts.slow_ctypes)
        replace(stripes, "STRIPE_BYTES_MIN", 1)
        replace(log, "handlers", [_Log()])
        replace(log, "propagate", False)
        stack.callback(log.setLevel, log.level)
        # Finalisers must run between simulations, and not at a chance moment of one.
        stack.callback(gc.enable)
        gc.disable()
        yield
