"""The checker finds each kind of fault in plans that are otherwise right."""

import pytest
from plan_checker import PlanError, check, check_limits

from elastic_comm.algorithms.plan import Buffer, Chunk, Combine, Plan, Send, Stage
from elastic_comm.algorithms.selection import Topology, choose
from elastic_comm.core.calls import Collective

IN, OUT, SCRATCH = (Chunk(buffer, 0) for buffer in Buffer)
MIB = 1 << 20


def plans_for(collective, algorithm, size=4, root=0):
    topology = Topology((0,) * size)
    arguments = {"root": root, "nbytes": 64 * MIB, "narrow": False, "forced": algorithm}
    plans = [choose(collective, topology, rank, **arguments).plan for rank in range(size)]
    check(collective, plans, root)
    return plans


def pair(*stages):
    """An all_reduce of two ranks, of which rank 0 has these stages and rank 1 the right one."""
    right = Stage((Send(IN, (0,)),), (Combine(OUT, (0, IN), final=True),))
    return [Plan(1, (0,), (0,), stages), Plan(1, (0,), (0,), (right,))]


SEND = (Send(IN, (1,)),)
SUM = Combine(OUT, (IN, 1), final=True)
FAULTS = {
    "waits for ever for rank 0": [Stage((), (SUM,))],
    "sends what rank 1 does not receive": [Stage(SEND * 2, (SUM,))],
    "sends to itself": [Stage((Send(IN, (0, 1)),), (SUM,))],
    "pairs a transfer from rank 0 with another part": [Stage((Send(None, (1,)),), (SUM,))],
    "counts a contribution twice": [Stage(SEND, (Combine(OUT, (IN, 1, IN), True),))],
    "in another order": [Stage(SEND, (Combine(OUT, (1, IN), True),))],
    "has not divided": [Stage(SEND, (Combine(OUT, (IN, 1)),))],
    "divides twice": [Stage(SEND, (SUM, Combine(OUT, (OUT,), True)))],
    "before every rank has contributed": [Stage(SEND, (Combine(OUT, (IN,), True), SUM))],
    "divides a transfer that lands": [Stage(SEND, (Combine(SCRATCH, (1,), True),))],
    "writes INPUT": [Stage(SEND, (Combine(IN, (IN, 1), True),))],
    "reads OUTPUT 0, which holds nothing": [Stage(SEND, (Combine(OUT, (OUT, 1), True),))],
    "in place is overwritten": [Stage(SEND, (SUM,)), Stage((), (Combine(SCRATCH, (IN,)),))],
    "while a transfer may land": [Stage(SEND, (Combine(OUT, (1,)),))],
    "wrong contributions": [Stage(SEND, (Combine(SCRATCH, (IN, 1)), Combine(OUT, (IN,))))],
}


def test_right_plans_pass():
    assert check(Collective.ALL_REDUCE, pair(Stage(SEND, (SUM,)))) == [(1, 2)]
    late = Stage(SEND, (Combine(SCRATCH, (IN, 1)),)), Stage((), (Combine(OUT, (SCRATCH,), True),))
    check(Collective.ALL_REDUCE, pair(*late))


@pytest.mark.parametrize("complaint", FAULTS)
def test_each_fault_is_named(complaint):
    with pytest.raises(PlanError, match=complaint):
        check(Collective.ALL_REDUCE, pair(*FAULTS[complaint]))


def test_a_receive_in_another_stage_is_a_deadlock():
    with pytest.raises(PlanError, match="in stage 0, rank 1 waits for ever for rank 0"):
        check(Collective.ALL_REDUCE, pair(Stage(), Stage(SEND, (SUM,))))


def test_a_broadcast_without_signals_lets_the_root_finish_alone():
    root = Stage(SEND, (Combine(OUT, (IN,)),))
    other = Stage((), (Combine(OUT, (0,)),))
    with pytest.raises(PlanError, match="rank 0 can finish before every rank has entered"):
        check(Collective.BROADCAST, [Plan(1, (0,), (0,), (root,)), Plan(1, (), (0,), (other,))])


def test_signals_of_one_stage_pass_nothing_on():
    def ring(rank, rounds):
        stage = Stage((Send(None, ((rank + 1) % 3,)),), (Combine(None, ((rank - 1) % 3,)),))
        return Plan(1, (), (), (stage,) * rounds)

    check(Collective.BARRIER, [ring(rank, 2) for rank in range(3)])
    with pytest.raises(PlanError, match="can finish before"):
        check(Collective.BARRIER, [ring(rank, 1) for rank in range(3)])


def test_plans_for_another_root_or_collective_are_refused():
    with pytest.raises(PlanError, match="declares the wrong parts"):
        check(Collective.REDUCE, plans_for(Collective.REDUCE, "ring", root=1), root=2)
    with pytest.raises(PlanError, match="declares the wrong parts"):
        check(Collective.GATHER, plans_for(Collective.ALL_GATHER, "ring"))


def mutations(stage):
    """The stage less one step, and with one step on another part."""
    for field in Stage._fields:
        steps = getattr(stage, field)
        for index, step in enumerate(steps):
            before, after = steps[:index], steps[index + 1 :]
            yield stage._replace(**{field: before + after})
            if chunk := step[0]:
                moved = type(step)(chunk._replace(part=chunk.part ^ 1), *step[1:])
                yield stage._replace(**{field: (*before, moved, *after)})


@pytest.mark.parametrize("algorithm", ["one_shot", "two_shot", "ring", "tree", "halving_doubling"])
@pytest.mark.parametrize("collective", list(Collective)[: Collective.SEND], ids=lambda c: c.name)
def test_no_step_can_be_dropped_or_moved_unnoticed(collective, algorithm):
    plans = plans_for(collective, algorithm)
    for rank, plan in enumerate(plans):
        for index, stage in enumerate(plan.stages):
            for broken in mutations(stage):
                stages = (*plan.stages[:index], broken, *plan.stages[index + 1 :])
                with pytest.raises(PlanError):
                    check(
                        collective,
                        [*plans[:rank], plan._replace(stages=stages), *plans[rank + 1 :]],
                    )


def test_limits_count_all_the_stages_of_a_tick():
    plan = plans_for(Collective.ALL_GATHER, "ring", size=6)[0]
    check_limits(plan, MIB, slices=4)
    with pytest.raises(PlanError, match="tick 4 sends 5242880 bytes"):
        check_limits(plan, MIB)


def test_limits_count_a_transfer_in_pages_and_a_send_to_several_once():
    def plan(stage):
        return Plan(1, (0,), (0,), (stage,))

    peers = tuple(range(1, 1026))
    check_limits(plan(Stage((Send(IN, peers),))), MIB)
    check_limits(plan(Stage((), (Combine(OUT, peers[1:]),))), 64)
    with pytest.raises(PlanError, match="receives"):
        check_limits(plan(Stage((), (Combine(OUT, peers),))), 64)


def test_limits_on_scratch_and_slices():
    first, last = Stage((), (Combine(SCRATCH, (IN,)),)), Stage((), (Combine(OUT, (SCRATCH,)),))
    plan = Plan(1, (0,), (0,), (first, *[Stage()] * 14, last))
    check_limits(plan, MIB // 2)
    with pytest.raises(PlanError, match="scratch takes 16777216 bytes"):
        check_limits(plan, MIB)
    for slice_bytes in (0, 100, 2 * MIB):
        with pytest.raises(PlanError, match="takes no slices"):
            check_limits(plan, slice_bytes)
