"""A worker of a chaos run. It trains, checks each step, and tells the director what it saw."""

import contextlib
import dataclasses
import faulthandler
import logging
import os
import signal
import time
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import numpy as np

from elastic_comm.api.bootstrap import join
from elastic_comm.api.communicator import Communicator
from elastic_comm.backend.generation import Generation
from elastic_comm.config import Config
from elastic_comm.errors import Evicted
from elastic_comm.proto import control_pb2 as pb
from elastic_comm.tools.chaos.body import Line
from elastic_comm.tools.chaos.messages import next_order, pending_orders, tell
from elastic_comm.tools.chaos.options import Options
from elastic_comm.tools.chaos.phases import PHASES
from elastic_comm.tools.chaos.schedule import Fault, InjectedError
from elastic_comm.tools.chaos.traps import LineTrap, Progress, Trap
from elastic_comm.tools.chaos.workload import VALIDATION_STEPS, Workload
from elastic_comm.training.attempt import _earlier_failures
from elastic_comm.training.step import Step

STEPS_MAX = 1 << 62
WARM_UP_STEPS = 7
_ACCUSATIONS = (pb.Fault.PEER_LOST, pb.Fault.LINK_BROKEN, pb.Fault.TIMEOUT)


class TrainingWorker:
    def __init__(self, options: Options, gpu: int | None) -> None:
        self._gpu = gpu
        self._trap: Trap | LineTrap | None = None
        # When to set a trap, and the order for it.
        self._waiting: tuple[Callable[[], bool], dict[str, Any]] | None = None
        self._generation: Generation | None = None
        self._member = ""
        xp: ModuleType = np
        if gpu is not None:
            from elastic_comm.tools.chaos.gpu import GpuMemory

            self._device = GpuMemory(gpu, options.shared_gpu)
            xp = self._device.cupy
        self._workload = Workload(xp, options)

    def warm_up(self) -> None:
        """Alone, so that a group never waits for the compiler."""
        with join(Config(), self._gpu) as comm:
            for step in comm.steps(WARM_UP_STEPS, self._workload.make_state(is_initial=True)):
                self.body(comm, step, lambda *_, **__: None)

    def train(self, config: Config) -> None:
        with join(config, self._gpu) as comm:
            self._comm = comm
            state = self._workload.make_state(is_initial=not comm.joined_late)
            tell("initialised", run_id=comm.run_id)
            self.obey_until("go")
            for step in comm.steps(STEPS_MAX, state):
                self._before_step(comm, step.index)
                # From a validation in which it was frozen. The loop then has it join again.
                with contextlib.suppress(Evicted):
                    self.body(comm, step, tell)
                if self._workload.all_are_done:
                    step.stop()
            _complain(self._workload.check_state(step.index + step.committed, whole=True))
            tell("finished")

    def body(self, comm: Communicator, step: Step, say: Callable[..., None]) -> None:
        workload, steps = self._workload, step.index + 1
        with step:
            workload.run(comm, step)
        say("committed" if step.committed else "discarded", index=step.index)
        if step.committed:
            _complain(workload.check_step(step.index))
            workload.update()
            if steps % VALIDATION_STEPS == 0:
                _complain(workload.validate(comm, steps))
            _complain(workload.check_state(steps))

    def _before_step(self, comm: Communicator, steps: int) -> None:
        self._note_generation(comm, steps)
        for order in pending_orders():
            self._obey(order)
        if self._waiting and self._waiting[0]():
            order, self._waiting = self._waiting[1], None
            self._set_trap(order)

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
        group = {"number": new.number, "members": names, "links": _links(comm)}
        tell("generation", member=member, steps=steps, **group)

    def obey_until(self, kind: str) -> dict[str, Any]:
        while (order := next_order())["kind"] != kind:
            self._obey(order)
        return order

    def _obey(self, order: dict[str, Any]) -> None:
        match order["kind"]:
            case "arm":
                self._arm(order)
                tell("armed")
            case "disarm":
                if self._trap:
                    self._trap.disarm()
                tell("disarmed")
            case "measure":
                tell("usage", gauges=self._device.usage())
            case "finish":
                self._workload.done = True

    def _arm(self, order: dict[str, Any]) -> None:
        workload, generation = self._workload, self._generation
        match order["when"]:
            case "all are armed":
                workload.armed = True
                self._waiting = lambda: workload.all_are_armed, order
            case "the group changes":
                self._waiting = lambda: self._generation is not generation, order
            case _:
                self._set_trap(order)

    def _set_trap(self, order: dict[str, Any]) -> None:
        fault, is_alone = Fault(order["fault"]), order["when"] != "all are armed"

        def strike() -> None:
            tell("fired", **self._whole_state())
            if fault is Fault.HANG:
                self.obey_until("raise")
            if fault in (Fault.HANG, Fault.RAISE):
                raise InjectedError
            signal.raise_signal(fault.signal)  # At this thread, so that it takes no further step.

        def may_fire() -> bool:
            """A job stops at a step in which two workers fail in turn, as two hosts' might."""
            return not (is_alone and fault is Fault.RAISE and _earlier_failures(self._comm._worker))

        if order["line"]:
            self._trap = LineTrap(Line(*order["line"]), strike, may_fire)
        else:
            phase = PHASES[order["phase"]]
            self._trap = Trap(phase.point, strike, self._progress_in(phase.stage))
        tell("set")

    def _progress_in(self, stage: str) -> Progress:
        if stage == "vote":  # A mailbox's posts count as received only when the call ends.
            return lambda: self._traffic()[:1]
        return self._traffic if self._gpu is None else _clock

    def _whole_state(self) -> dict[str, int]:
        """Until a step commits, the state is that of the steps before it."""
        worker = self._comm._worker if self._generation else None
        return {"steps": worker.lifecycle.position.steps} if worker and worker.step_open else {}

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
    trainer = TrainingWorker(Options(**options), gpu)
    if gpu is not None:
        trainer.warm_up()
    tell("ready")
    order = trainer.obey_until("join")
    os.environ.update(order["environment"])
    try:
        trainer.train(dataclasses.replace(Config.load(), **order["settings"]))
    except Exception as error:
        tell("failed", error=type(error).__name__)
        raise
