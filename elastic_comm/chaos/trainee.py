"""A worker of a chaos run. It trains, checks each step, and tells the director what it saw."""

import dataclasses
import faulthandler
import logging
import signal
import time
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import numpy as np

from elastic_comm.bootstrap import join
from elastic_comm.chaos.line import next_order, pending_orders, tell
from elastic_comm.chaos.options import Options
from elastic_comm.chaos.phases import PHASES
from elastic_comm.chaos.traps import Trap
from elastic_comm.chaos.workload import Workload
from elastic_comm.communicator import Communicator
from elastic_comm.config import Config
from elastic_comm.generation import Generation
from elastic_comm.proto import control_pb2 as pb

STEPS_MAX = 1 << 62
REHEARSAL_STEPS = 7
_ACCUSATIONS = (pb.Fault.PEER_LOST, pb.Fault.LINK_BROKEN, pb.Fault.TIMEOUT)


class Trainee:
    def __init__(self, options: Options, gpu: int | None) -> None:
        self._gpu = gpu
        self._trap: Trap | None = None
        self._generation: Generation | None = None
        self._member = ""
        xp: ModuleType = np
        if gpu is not None:
            from elastic_comm.chaos.gpu import Gpu

            self._device = Gpu(gpu, options.shared_gpu)
            xp = self._device.cupy
        self._workload = Workload(xp, options)

    def rehearse(self) -> None:
        """Alone, so that a group never waits for the compiler."""
        with join(Config(), self._gpu) as comm:
            for step in comm.steps(REHEARSAL_STEPS, self._workload.make_state(founder=True)):
                with step:
                    self._workload.run(comm, step)
                if step.committed:
                    _complain(self._workload.apply(step.index))

    def train(self, config: Config) -> None:
        workload = self._workload
        with join(config, self._gpu) as comm:
            self._comm = comm
            state = workload.make_state(founder=not comm.joined_late)
            tell("initialised", run_id=comm.run_id)
            self.obey_until("go")
            for step in comm.steps(STEPS_MAX, state):
                self._note_generation(comm, step.index)
                for order in pending_orders():
                    self._obey(order)
                with step:
                    if workload.all_hosts_are_done:
                        step.stop()
                    workload.run(comm, step)
                if step.committed:
                    steps = step.index + 1
                    tell("committed", index=step.index)
                    _complain(workload.apply(step.index))
                else:
                    tell("discarded", index=step.index)
            _complain(workload.check_state(steps, whole=True))
            tell("finished")

    def _note_generation(self, comm: Communicator, steps: int) -> None:
        assert comm._worker.group is not None
        old, new = self._generation, comm._worker.group.generation
        if new is old:
            return
        if old and (fault := old.fault()) and fault.kind in _ACCUSATIONS:
            culprits = [member.launch_id for member in old.members if member.id == fault.culprit]
            tell("accused", culprits=culprits, detail=f"generation {old.number}: {fault.detail}")
        member, self._generation = new.member_ids[new.rank], new
        if member != self._member:
            self._member = member
            _complain(self._workload.check_state(steps, whole=True))
        names = [member.launch_id for member in new.members]
        tell("generation", number=new.number, member=member, members=names, links=_links(comm))

    def obey_until(self, kind: str) -> dict[str, Any]:
        while (order := next_order())["kind"] != kind:
            self._obey(order)
        return order

    def _obey(self, order: dict[str, Any]) -> None:
        match order["kind"]:
            case "arm":
                on_gpu = self._gpu is not None and order["phase"].startswith("collective")
                progress = _clock if on_gpu else self._traffic
                self._trap = Trap(PHASES[order["phase"]], order["signal"], progress)
                tell("armed")
            case "disarm" if self._trap:
                self._trap.disarm()
                tell("disarmed")
            case "measure":
                tell("usage", gauges=self._device.usage())
            case "finish":
                self._workload.busy = False

    def _traffic(self) -> tuple[float, ...]:
        totals = self._comm._worker.agent.engine.recorder.traffic().values()
        return sum(each[0] for each in totals), sum(each[1] for each in totals)


def _clock() -> tuple[float, ...]:
    """The host does not see how far a kernel is."""
    return (time.monotonic(),)


def _links(comm: Communicator) -> list[str]:
    traffic = comm._worker.agent.engine.recorder.traffic()
    return [transport for transport, (sent, *_) in traffic.items() if sent]


def _complain(problems: Iterable[str]) -> None:
    for problem in problems:
        tell("wrong", detail=problem)


def main(options: dict[str, Any], gpu: int | None) -> None:
    """Gets ready, and waits as a spare until it is told to join."""
    faulthandler.enable()
    faulthandler.register(signal.SIGQUIT)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("elastic_comm").setLevel(logging.INFO)
    trainee = Trainee(Options(**options), gpu)
    if gpu is not None:
        trainee.rehearse()
    tell("ready")
    settings = trainee.obey_until("join")["settings"]
    trainee.train(dataclasses.replace(Config.load(), **settings))
