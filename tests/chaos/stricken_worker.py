"""The chaos workload as a script for the real launcher: `stricken_worker.py FOLDER`.

Whenever the group is complete, it injects the next fault of PLAN, and leaves a file to say so.
"""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import elastic_comm as ec
from elastic_comm.tools.chaos.body import lines_of
from elastic_comm.tools.chaos.messages import tell
from elastic_comm.tools.chaos.options import Options
from elastic_comm.tools.chaos.phases import PHASES
from elastic_comm.tools.chaos.schedule import InjectedError
from elastic_comm.tools.chaos.training_worker import TrainingWorker
from elastic_comm.tools.chaos.traps import LineTrap, Trap

WORKERS, CALM_STEPS = 3, 12
IN_STEP, IN_UPDATE = lines_of("a step")[-3], lines_of("the update")[-1]
IN_VALIDATION = lines_of("a validation")[-2]


def fail(comm):
    raise InjectedError


def hang(comm):
    threading.Event().wait()


def kill_others(comm):
    for member in comm._worker.group.generation.members:
        if member.pid != os.getpid():
            os.kill(member.pid, signal.SIGKILL)


def kill_all(comm):
    kill_others(comm)
    signal.raise_signal(signal.SIGKILL)


def fail_as_last_holder(comm):
    kill_others(comm)
    while not comm._worker.voting.joiners_wait():
        time.sleep(0.01)
    fail(comm)


# By name: the rank that strikes (None for each), where and how.
PLAN = {
    "exception": (1, IN_UPDATE, fail),
    "all killed in the update": (2, IN_UPDATE, kill_all),
    "all killed in the restart": (0, "restart.filling", kill_all),
    "hang": (0, IN_VALIDATION, hang),
    "all killed in a snapshot": (0, "snapshot.midway", kill_all),
    "exception in the last holder": (1, IN_UPDATE, fail_as_last_holder),
    "exception in all": (None, IN_STEP, fail),
}


def next_fault(folder):
    return next((name for name in PLAN if not (folder / name).exists()), None)


def arm(comm, folder, name):
    rank, place, how = PLAN[name]

    def strike():
        (folder / name).touch()
        how(comm)

    if rank in (None, comm.rank) and isinstance(place, str):
        Trap(PHASES[place].point, strike, tuple)
    elif rank in (None, comm.rank):
        LineTrap(place, strike, lambda: True)


def main(folder):
    trainer = TrainingWorker(Options(step_seconds=0.005, state_bytes=64 << 10), None)
    workload, generation = trainer._workload, None
    with ec.init() as comm:
        if not comm.joined_late and next_fault(folder) == "all killed in the restart":
            arm(comm, folder, "all killed in the restart")
        for step in comm.steps(1 << 40, workload.make_state(is_initial=not comm.joined_late)):
            if generation is None:
                tell(
                    "began",
                    steps=step.index,
                    problems=[*workload.check_state(step.index, whole=True)],
                )
            if generation != comm.generation:
                generation, due, fault = (
                    comm.generation,
                    step.index + CALM_STEPS,
                    next_fault(folder),
                )
            is_due = step.index == due and comm.size == WORKERS
            if is_due and fault:
                arm(comm, folder, fault)
            trainer.body(comm, step, lambda *_, **__: None)
            if is_due and not fault:
                step.stop()
        tell("finished", problems=[*workload.check_state(step.index + step.committed, whole=True)])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
