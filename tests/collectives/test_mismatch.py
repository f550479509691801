"""Ranks that make different calls get MismatchError, never a hang or a result."""

import numpy as np
import pytest
from support.services import ControllerProcess
from support.workers import WAIT_SECONDS, Job, hear, meet, results, tell

import elastic_comm as ec
from elastic_comm.backend import generation
from elastic_comm.core._engine import FaultKind
from elastic_comm.proto import control_pb2 as pb

LARGE = 1 << 20


def ones(length=4, dtype=np.float32):
    return np.ones(length, dtype)


def in_step(comm):
    for step in comm.steps(1):
        with step:
            pass


USUAL = "all_reduce(float32[4], op=sum)"
# What rank 1 does where the others call USUAL, and how the error must show it.
ODD_CALLS = {
    "count": (lambda c: c.all_reduce(ones(5)), "all_reduce(float32[5], op=sum)"),
    "nothing": (lambda c: c.all_reduce(ones(0)), "all_reduce(float32[0], op=sum)"),
    "other plan": (lambda c: c.all_reduce(ones(LARGE)), f"all_reduce(float32[{LARGE}], op=sum)"),
    "type": (lambda c: c.all_reduce(ones(4, np.int32)), "all_reduce(int32[4], op=sum)"),
    "reduction": (lambda c: c.all_reduce(ones(), op="max"), "all_reduce(float32[4], op=max)"),
    "broadcast": (lambda c: c.broadcast(ones(), 1), "broadcast(float32[4], root=1)"),
    "barrier": (lambda c: c.barrier(), "barrier()"),
    "agree": (lambda c: c.agree(True), "agree()"),
    "steps": (in_step, "the start of steps()"),
}


def await_every_call():
    """The error otherwise waits only briefly for a late rank's call, and then leaves it out."""
    generation.MISMATCH_GATHER_SECONDS = WAIT_SECONDS


def each_odd_call(comm):
    await_every_call()
    messages = []
    for odd, _ in ODD_CALLS.values():
        meet(3)
        with pytest.raises(ec.MismatchError) as caught:
            odd(comm) if comm.rank == 1 else comm.all_reduce(ones())
        messages.append(str(caught.value))
        comm.shrink()
    return messages


@pytest.mark.parametrize("algo", ["auto", "ring", "tree"])
def test_every_rank_learns_of_every_call(plain_job, transport, algo):
    for messages in plain_job.run(3, each_odd_call, transports=transport, algo=algo, host="h"):
        for message, (_, shown) in zip(messages, ODD_CALLS.values(), strict=True):
            assert f"rank 0 on h, rank 2 on h called {USUAL}; rank 1 on h called {shown}" in message


def uneven_all_to_all(comm):
    sent = [2, 3 if comm.rank == 0 else 2, 2, 2]
    comm.all_to_all(ones(sum(sent)), send_counts=sent, recv_counts=[2] * 4)


DISAGREEMENTS = {
    "each its own root": lambda c: c.broadcast(ones(), c.rank),
    "each another's root": lambda c: c.broadcast(ones(LARGE), (c.rank + 1) % c.size),
    "one odd root": lambda c: c.reduce(ones(), root=int(c.rank == 3)),
    "odd gather": lambda c: c.gather(ones(4 + (c.rank == 3))),
    "counts": lambda c: c.reduce_scatter(ones(6), counts=[1, 2, 1, 2] if c.rank else [2, 1, 1, 2]),
    "pairwise counts": uneven_all_to_all,
    "order": lambda c: [c.all_reduce(ones(n)) for n in ((1, 2) if c.rank % 2 else (2, 1))],
}


def each_disagreement(comm):
    for name, call in DISAGREEMENTS.items():
        with pytest.raises(ec.MismatchError):
            call(comm)
            pytest.fail(f"rank {comm.rank} returned from {name!r}")
        comm.shrink()
    return comm.all_reduce(ones()).tolist()


@pytest.mark.parametrize("algo", ["auto", "ring", "tree", "halving_doubling"])
def test_no_rank_returns_from_a_mismatched_call(plain_job, algo):
    assert plain_job.run(4, each_disagreement, algo=algo) == [[4] * 4] * 4


def send_other_length(comm, sent, expected):
    await_every_call()
    with pytest.raises(ec.MismatchError) as caught:
        comm.recv(ones(expected), 0) if comm.rank else comm.send(ones(sent), 1)
        comm.barrier()
    return str(caught.value)


@pytest.mark.parametrize(("sent", "expected"), [(4, 5), (4, LARGE), (LARGE, 4)])
def test_send_and_recv_must_agree(plain_job, sent, expected):
    for message in plain_job.run(2, send_other_length, sent, expected):
        assert f"send(float32[{sent}])" in message and f"recv(float32[{expected}])" in message


def skip_in_step(comm):
    await_every_call()
    for step in comm.steps(5):
        with step:
            if step.index == 2:
                meet(3)
            if (comm.rank, step.index) != (1, 2):
                comm.all_reduce(ones())
        assert step.committed and step.index < 2


def test_a_step_does_not_swallow_a_mismatch(plain_job):
    for worker in plain_job.start_all(3, skip_in_step):
        with pytest.raises(ec.MismatchError, match=r"rank 1 on \S+ called the end of a step"):
            worker.result()


def arrive_late(comm):
    meet(3)
    if comm.rank == 2:
        hear()
    with pytest.raises(ec.MismatchError) as caught:
        comm.all_reduce(ones(comm.rank + 1))
    return str(caught.value)


def test_a_rank_that_arrives_late_gets_the_mismatch_too(plain_job):
    *early, late = plain_job.start_all(3, arrive_late)
    messages = results(early)
    late.tell()
    for message in [*messages, late.result()]:
        assert "float32[1]" in message and "float32[2]" in message


def calls_on_after_it_was_told(comm):
    tell()
    hear()
    if comm.rank == 0:
        meet(2)
        with pytest.raises(ec.CommError):
            comm.barrier(timeout=1)  # Long enough for its heartbeats to say where it waits.
    else:
        comm._worker.agent.generation.revoke(FaultKind.TOLD)
        with pytest.raises(ec.Revoked):
            comm.all_reduce(ones())
        meet(2)
    meet(2)
    tell(comm._worker.agent.generation.fault().kind)
    hear()


def test_a_call_that_follows_the_controllers_word_of_a_fault_is_no_mismatch():
    """Rank 0 is cut from the controller, and so still waits in a call that rank 1 never made."""
    with ControllerProcess() as controller, Job(controller.address, connect_timeout=30) as job:
        workers = job.start_all(2, calls_on_after_it_was_told)
        for worker in workers:
            worker.hear()
        controller.freeze()
        for worker in workers:
            worker.tell()
        assert pb.Fault.MISMATCH not in [worker.hear() for worker in workers]
