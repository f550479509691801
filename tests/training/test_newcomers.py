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
