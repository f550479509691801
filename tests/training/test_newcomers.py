"""Whatever is wrong with a join, the members train on."""

import numpy as np
import pytest
from support.workers import hear, heard, results, tell, until

import elastic_comm as ec


class Notes:
    def __init__(self):
        self.value = None

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def _train(comm, flaw=None):
    w, notes, last = np.zeros(1), Notes(), None
    for step in comm.steps(10**6, {"w": w, "notes": notes}):
        with step:
            if flaw == "call":
                comm.all_reduce(np.zeros(2, np.float32))
            comm.barrier()
            if flaw == "late call":
                comm.barrier()
            if flaw == "discards":
                step.discard()
        if step.committed:
            w += 2 if flaw == "update" else 1
            last = step.index
            comm.retry(lambda _: comm.barrier() if flaw != "retry" else comm.all_reduce(np.ones(1)))
            if step.index == 2:
                notes.value = print if flaw == "unsendable" else None
                tell()
                hear()
                until(comm._worker.voting.joiners_wait, "a joiner")
            if comm.rank == 0 and heard():
                step.stop()
    return w[0] - last, comm.size


@pytest.mark.parametrize(
    ("members", "theirs", "own", "error", "words"),
    [
        (2, None, "call", ec.MismatchError, "made different calls"),
        (2, None, "late call", ec.MismatchError, "made different calls"),
        (1, None, "retry", ec.MismatchError, "made different calls"),
        (1, None, "update", ec.MismatchError, r"rank 1 .* differs from rank 0 .* state\['w'\]"),
        (2, None, "update", ec.MismatchError, r"rank 2 .* differs from rank 0 .* state\['w'\]"),
        (2, None, "discards", (RuntimeError, ec.Evicted), "discarded|excluded"),
        (2, "unsendable", None, ec.Evicted, "excluded"),
    ],
)
def test_a_newcomer_harms_only_itself(job, members, theirs, own, error, words):
    initial_members = job.start_all(members, _train, theirs, max_discards=4)
    for initial_member in initial_members:
        initial_member.hear()
    newcomer = job.start(_train, own, max_discards=4)
    for initial_member in initial_members:
        initial_member.tell()
    with pytest.raises(error, match=words):
        newcomer.result()
    initial_members[0].tell()
    assert results(initial_members) == [(1, members)] * members


def _admit_at_a_loops_end(comm, between, flaw=None):
    w = np.zeros(1)
    for step in comm.steps(10**6, {"w": w}):
        with step:
            if step.index == 0:
                tell()
                until(comm._worker.voting.joiners_wait, "a joiner")
        if step.committed:
            step.stop()  # The others hear of it in the generation that admits the joiner.
    assert comm.size == 2
    if between:
        getattr(comm, between)()
    if flaw == "retry":
        comm.retry(lambda _: comm.all_reduce(np.ones(1)))
    comm.retry(lambda _: comm.barrier())
    for step in comm.steps(3, {"w": w}):
        with step:
            if flaw == "call":
                comm.all_reduce(np.ones(1))
            comm.barrier()
        if step.committed:
            w += 2 if flaw == "update" else 1
    return w[0], comm.size


@pytest.mark.parametrize(
    ("between", "flaw"), [("", "call"), ("", "update"), ("grow", "call"), ("shrink", "retry")]
)
def test_a_joiner_that_is_admitted_at_a_loops_end_is_new_in_the_next(job, between, flaw):
    (member,) = job.start_all(1, _admit_at_a_loops_end, between)
    member.hear()
    with pytest.raises(ec.MismatchError):
        job.start(_admit_at_a_loops_end, between, flaw).result()
    assert member.result() == (3, 1)


def _is_new_after_a_sound_loop(comm):
    assert _admit_at_a_loops_end(comm, "") == (3, 2)
    return comm._worker.lifecycle.on_probation or bool(comm._worker.group.generation.newcomers)


def test_such_a_joiner_is_new_no_more_once_it_has_made_a_step(job):
    (member,) = job.start_all(1, _is_new_after_a_sound_loop)
    member.hear()
    assert results([job.start(_is_new_after_a_sound_loop), member]) == [False, False]
