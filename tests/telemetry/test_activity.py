"""What real workers report of a loop that stands still."""

import contextlib
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.workers import hear, results, tell, until

from elastic_comm.proto import control_pb2 as pb

SIGNS = ("spinning", "blocked", "idle", "locked")
SECONDS = 2  # For which a sign must hold, or else be missing.


def sleeps():
    time.sleep(600)


def spins():
    while True:
        pass


def takes_a_lock_twice():
    lock = threading.Lock()
    with lock, lock:
        pass


def waits_for_an_event():
    threading.Event().wait()


def waits_with_a_timeout():
    threading.Event().wait(600)


def waits_for_a_thread_that_sleeps():
    ThreadPoolExecutor().submit(sleeps).result()


def waits_for_a_child_that_computes():
    program = f"import os\nwhile os.getppid() == {os.getpid()}: pass"
    subprocess.run([sys.executable, "-S", "-c", program])


def writes_slowly():
    with open(os.devnull, "wb", buffering=0) as file:
        while file.write(bytes(1 << 16)):
            time.sleep(0.05)


def takes_new_memory():
    kept = []
    while True:
        kept.append(b"x" * (1 << 18))
        time.sleep(0.05)


def goes_deeper():
    time.sleep(0.1)
    goes_deeper()


EXPECTED = {
    sleeps: {"spinning", "blocked", "idle"},
    spins: {"spinning"},
    takes_a_lock_twice: set(SIGNS),
    waits_for_an_event: set(SIGNS),
    waits_with_a_timeout: {"spinning", "blocked", "idle"},
    waits_for_a_thread_that_sleeps: {"spinning", "blocked", "idle"},
    waits_for_a_child_that_computes: {"spinning"},
    writes_slowly: set(),
    takes_new_memory: set(),
}


def answer_with_activities(comm):
    def answer():
        with contextlib.suppress(EOFError, OSError):
            while True:
                hear()
                tell(comm._worker.agent.report().activity.SerializeToString())

    # Named as the library's threads are, which do not count.
    threading.Thread(target=answer, name="ec-test", daemon=True).start()


def activity(worker):
    worker.tell()
    return pb.Activity.FromString(worker.hear())


def stand_still(comm, behaviour):
    answer_with_activities(comm)
    for step in comm.steps(1):
        with step:
            behaviour()


def signs(worker):
    latest = activity(worker)
    return {sign for sign in SIGNS if getattr(latest, f"{sign}_seconds") >= SECONDS}


def test_each_way_of_standing_still_shows_its_own_signs(job):
    workers = {
        each: job.start(stand_still, each, size=1, job=f"{job.name}-{each.__name__}")
        for each in EXPECTED
    }
    for behaviour, worker in workers.items():
        until(lambda w=worker: activity(w).place == pb.Activity.IN_FIRST_STEP)
        until(lambda w=worker, b=behaviour: signs(w) >= EXPECTED[b], behaviour.__name__)
    until(lambda: activity(workers[sleeps]).idle_seconds > SECONDS + 1)
    assert {each: signs(worker) for each, worker in workers.items()} == EXPECTED


@pytest.mark.slow
def test_a_stack_that_keeps_changing_is_work_without_any_cpu_time(job):
    worker = job.start(stand_still, goes_deeper, size=1)
    until(lambda: activity(worker).idle_seconds)
    until(lambda: (latest := activity(worker)).pause and not latest.idle_seconds)


def pause_in_turn(comm):
    seen = []

    def pause(place):
        agent = comm._worker.agent
        if comm.rank == 0:
            until(lambda: agent.report().activity.place == place)
            seen.append(agent.report().activity.longest_pause > 0)

    for step in comm.steps(3):
        with step:
            if step.index == 2:
                pause(pb.Activity.IN_STEP)
            comm.all_reduce(np.ones(1))
        if step.committed and step.index == 2:
            pause(pb.Activity.OUTSIDE_STEP)
    return seen


@pytest.mark.slow
def test_a_pause_in_a_step_that_ends_is_remembered(job):
    assert results(job.start_all(2, pause_in_turn))[0] == [False, True]
