"""The setting `tuning`: its form, and what follows it. None of this needs a GPU."""

import tomllib
from types import SimpleNamespace

import numpy as np
import pytest
from support.averages import check_averages
from support.job_fixtures import plain_controller, plain_job
from support.workers import hear, results, tell

import elastic_comm as ec
from elastic_comm.algorithms.catalogue import ALGORITHMS
from elastic_comm.algorithms.selection import best_offer
from elastic_comm.algorithms.topology import Network, Topology
from elastic_comm.backend.tuned import choice_for, shape_of
from elastic_comm.config import Config, tuning
from elastic_comm.controller.machine.checks import ADDRESS_LENGTH_MAX
from elastic_comm.core.calls import TYPE_NAMES, Collective, Reduction, Signature
from elastic_comm.core.validate import Call
from elastic_comm.cuda.intranode import plans
from elastic_comm.dispatch.routing import Router

__all__ = ["plain_controller", "plain_job"]

HEAD = '[[tuning]]\ndevice = "cpu"\nranks = 4\nhosts = 1\ntransports = "shm"\n'
RING = HEAD + '[tuning.all_reduce]\n4K-16K = "ring"\n'
USUAL = ("cuda", "shm", "rdma", "tcp")
ALL_REDUCE = Collective.ALL_REDUCE


def tables(text):
    return tuning.parse(tomllib.loads(text)["tuning"])


def saved(folder, text, name="site.toml"):
    (path := folder / name).write_text(text)
    return path


def signature(elements, dtype="float32", collective=ALL_REDUCE, **more):
    return Signature(collective, TYPE_NAMES.index(dtype), elements=elements, **more)


def test_a_range_holds_its_start_and_not_its_end():
    (table,) = tables(RING)
    found = [choice_for(table, signature(n, "uint8")) for n in (0, 4095, 4096, 16383, 16384)]
    assert found == [None, None, "ring", "ring", None]
    assert choice_for(table, signature(1024)) == "ring"
    assert choice_for(table, signature(1024, counts_digest=1)) is None
    assert choice_for(table, signature(1024, collective=Collective.REDUCE)) is None


@pytest.mark.parametrize(
    "text",
    [
        HEAD + 'all-reduce = { "4 KiB - 16 KiB" = "Ring" }',
        HEAD + 'ALL_REDUCE.8k-16k = "ring"\nALL_REDUCE.4096-8192 = "ring"',
        RING.replace('"shm"', '["SHM"]').replace("4\n", '"4"\n').replace("\n", "\r\n"),
    ],
)
def test_other_spellings_are_the_same_table(text, tmp_path):
    found = Config.load(saved(tmp_path, text)).tuning
    assert found == tables(RING) == Config.load(Config(tuning=found)).tuning


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (RING.replace("[[tuning]]", "[tuning]"), r"expected tables under \[\[tuning\]\]"),
        ('tuning = "fast"', "expected tables"),
        (RING.replace("ranks = 4\n", ""), "table 1, ranks is missing"),
        (RING.replace("ranks = 4", "ranks = 4.5"), "ranks=4.5: expected a whole number"),
        (RING.replace("hosts = 1", "hosts = 5"), r"hosts \(5\) is above ranks"),
        (RING.replace('"shm"', '"nvlink"'), "transports='nvlink': expected one of 'shm'"),
        (RING.replace('"shm"', "1"), "transports=1"),
        (RING.replace("all_reduce", "allreduce"), "'allreduce' is not one of device"),
        (RING.replace('"ring"', '"nccl"'), "under all_reduce, 'nccl' is not one of one_shot"),
        (RING.replace("cpu", "cuda"), "'ring' is not one of cuda, packets"),
        (HEAD + 'all_to_all.4-8 = "tree"', "'tree' is not one of one_shot, ring$"),
        (HEAD + 'all_reduce = "ring"', "expected ranges of sizes"),
        (HEAD.replace("cpu", "cuda") + 'barrier = "nccl"', "under barrier, there is nothing"),
        (RING.replace("4K", "5K"), "5K-16K does not go from a power of two"),
        (RING.replace("4K", "64K"), "to a larger one"),
        (RING.replace("4K-16K", "4K"), "'4K' is not a range"),
        (RING.replace("16K", "16X"), "'16X' is not a size"),
        (RING + '8K-1M = "tree"', "4K-16K and 8K-1M overlap"),
        (RING + '[tuning.all-reduce]\n4-8 = "ring"', "all_reduce is set twice"),
        (RING + RING, "table 2, an earlier one is for cpu arrays of 4 ranks on 1 host over shm"),
        (RING + 'token = "a-secret-of-the-site"', "'token' .* go above the first"),
        (HEAD + 'token = "a-secret-of-the-site"', "'token' .* go above the first"),
    ],
)
def test_a_malformed_table_is_named_with_its_fault(text, words, tmp_path):
    with pytest.raises(ec.ConfigError, match=f"site.toml: tuning is not valid: .*{words}") as error:
        Config.load(saved(tmp_path, text))
    assert "secret" not in str(error.value)


def test_a_table_may_name_exactly_the_algorithms_that_exist():
    assert {name: set(names) for name, names in tuning.CHOICES["cpu"].items()} == {
        collective.name.lower(): {each.name for each in algorithms}
        for collective, algorithms in ALGORITHMS.items()
    }


def test_shapes():
    def shape(*where, **more):
        return shape_of(Topology(*where, **more), "cpu")[1:]

    assert shape((0, 0, 0)) == (3, 1, "shm")
    assert shape((0, 1), (0, 0)) == (2, 1, "tcp")
    assert shape((0, 0, 1, 1)) == (4, 2, "shm,tcp")
    assert shape((0, 1), network=Network(rdma=True)) == (2, 2, "rdma")


def test_long_tables_that_differ_at_their_end_are_told_apart():
    def shared(last):
        entries = [tuning.Entry("reduce", n, ("ring", "tree")[n % 2]) for n in range(1, 40)]
        shape = tuning.Shape("cpu", 4, 1, "shm")
        table = tuning.Table(shape, (*entries, tuning.Entry("reduce", 40, last)))
        return tuning.shared_settings([table])["tuning of reduce on cpu"]

    assert shared("ring") != shared("one_shot") and len(shared("ring")) <= ADDRESS_LENGTH_MAX
    assert tuning.shared_settings(tables(HEAD)) == {}


def test_what_a_tuned_algorithm_yields_to():
    def taken(topology, collective=ALL_REDUCE, **how):
        return best_offer(collective, topology, nbytes=64, tuned="ring", **how).algorithm.name

    one_host, apart = Topology((0,) * 4), Topology((0, 1, 2, 3))
    assert taken(one_host) == taken(apart, narrow=True) == "ring"
    assert taken(Topology((0,) * 4, oversubscribed=True), Collective.BROADCAST) == "ring"
    assert taken(one_host, forced="tree") == "tree"
    assert "ring" not in (taken(one_host, narrow=True), taken(apart, narrow=True, shallow=True))


def sums(comm):
    """The order of a float sum shows in its bits. A second call takes the fast path."""
    own = np.random.default_rng(comm.rank).standard_normal(4096, np.float32)
    found = [comm.all_reduce(own[:n].copy()).tobytes() for n in (1023, 1024, 4095, 4096) * 2]
    assert found[:4] == found[4:]
    return found[:4]


def sums_of_each_group(comm):
    whole, child = sums(comm), comm.split(comm.rank // 3)
    check_averages(comm, 0.5, dtypes=[np.dtype(np.float16)])
    if comm.rank == 3:
        return None
    in_child = sums(child)
    hear()
    comm.shrink()
    return whole, in_child, sums(comm)


def test_workers_follow_a_table_in_its_range_and_shape_alone(plain_job, tmp_path):
    def run(name, **settings):
        *staying, leaving = plain_job.start_all(4, sums_of_each_group, job=name, **settings)
        leaving.result(), leaving.exit_code()
        for worker in staying:
            worker.tell()
        first, *others = results(staying)
        assert others == [first, first]
        return first

    tuned, usual = run("tuned", config=saved(tmp_path, RING)), run("usual")
    ring = plain_job.run(4, sums, job="ring", algo="ring")[0]
    assert all(ours != theirs for ours, theirs in zip(ring, usual[0], strict=True))
    assert tuned[0] == [usual[0][0], ring[1], ring[2], usual[0][3]]
    assert tuned[1:] == usual[1:]


def idle(comm):
    tell()
    hear()


def test_a_worker_with_another_table_is_refused_with_the_difference(plain_job, tmp_path):
    member = plain_job.start(idle, size=1, config=saved(tmp_path, RING))
    member.hear()
    other = saved(tmp_path, RING.replace("16K", "8K"), "other.toml")
    for config, words in ((other, r"\[cpu arrays of 4 .*: 4K-8K ring\]"), (None, "unset")):
        difference = f"tuning of all_reduce on cpu={words}, but job .*: 4K-16K ring"
        with pytest.raises(ec.ConfigError, match=difference):
            plain_job.start(idle, config=config).result()
    member.tell()
    member.result()


class GpuGroup:
    """What routing reads of a group on GPUs."""

    size = 4

    def __init__(self, shares_memory=True, has_own_processes=True):
        self.shares_memory, self.has_own_processes = shares_memory, has_own_processes
        ranges = '{ 4-1K = "cuda", 1K-4K = "one_shot", 4K-1M = "nccl" }'
        text = f"{HEAD.replace('cpu', 'cuda')}all_reduce = {ranges}\nall_gather = {ranges}"
        text += '\nall_reduce_half = { 16K-32K = "nccl", 32K-64K = "nccl_half" }'
        (self.gpu_table,) = tables(text)


def backends_of(*calls, transports=USUAL, captured=False, device=0, **traits):
    router, group = Router(transports, lambda call: not captured), GpuGroup(**traits)
    view = SimpleNamespace(device=device)
    rules = [router.rule_for(group, Call(each, view, view)) for each in calls]
    if device is not None and not captured:  # The fast path must agree.
        assert rules == [router.gpu_rule_for(group, each) for each in calls]
    return [rule.backend.__name__ for rule in rules]


def test_gpu_calls_go_where_the_table_says():
    calls = [signature(n) for n in (1, 256, 1024, 1 << 18, 1024)]
    assert backends_of(*calls) == ["intranode", "intranode", "nccl", "intranode", "nccl"]
    far = backends_of(*calls, shares_memory=False)
    assert far == ["internode", "internode", "nccl", "internode", "nccl"]
    far = backends_of(*calls, shares_memory=False, transports=(*USUAL, "nccl"))
    assert far == ["internode", "internode", "nccl", "nccl", "nccl"]
    assert backends_of(*calls, transports=("shm", "nccl")) == ["nccl"] * 5
    assert backends_of(*calls, transports=("shm",)) == backends_of(*calls, device=None)
    assert backends_of(*calls, device=None) == ["host"] * 5


def test_a_table_gives_nccl_no_call_that_it_would_refuse_or_that_was_not_timed():
    call = signature(4096)
    assert backends_of(call, captured=True) == ["intranode"]
    assert backends_of(call, has_own_processes=False) == ["intranode"]
    kept = [
        signature(4096, "bfloat16"),
        signature(4096, "float16", reduction=Reduction.AVG),
        signature(4096, "int16"),
        signature(4096, "float8_e4m3fn"),
        signature(4096, collective=Collective.ALL_GATHER, counts_digest=7),
    ]
    assert backends_of(*kept) == ["intranode"] * 5
    moved = signature(4096, "bfloat16", Collective.ALL_GATHER)
    others = [signature(4096, reduction=op) for op in (Reduction.AVG, Reduction.MAX)]
    assert backends_of(moved, *others) == ["nccl"] * 3


def test_reductions_of_halves_follow_their_own_section():
    calls = [signature(n, name) for name in ("float16", "bfloat16") for n in (4096, 8192, 16384)]
    assert backends_of(*calls) == ["intranode", "nccl", "nccl"] * 2
    table = GpuGroup().gpu_table
    assert [choice_for(table, call) for call in calls[:3]] == [None, "nccl", "nccl_half"]
    with pytest.raises(ValueError, match="under all_reduce, 'nccl_half' is not one of"):
        tables(HEAD.replace("cpu", "cuda") + 'all_reduce = { 4-8 = "nccl_half" }')


@pytest.mark.parametrize("choice", tuning.PROTOCOLS)
@pytest.mark.parametrize("collective", [*ALGORITHMS][1:], ids=lambda c: c.name.lower())
def test_a_tuned_protocol_has_the_plan_of_a_forced_one(collective, choice):
    def planned(geometry, elements):
        call = signature(elements, collective=collective)
        plan, *rest = plans.plan_for(geometry, call, (), False)
        return bytes(plan), *rest

    usual, forced = (plans.geometry_for(1, 4, 32, False, name) for name in ("auto", choice))
    for elements in (1, 5000, 1 << 22):
        assert planned(plans.tuned(usual, choice), elements) == planned(forced, elements)


@pytest.mark.parametrize("choice", [*tuning.PROTOCOLS, "cuda", "nccl", None])
def test_a_tuned_protocol_yields_to_what_the_group_needs(choice):
    usual = plans.geometry_for(0, 4, 32, False, "auto")
    fixed = [plans.geometry_for(0, 4, 32, False, name) for name in ("two_shot", "copy_engine")]
    fixed += [plans.geometry_for(0, 4, 32, True, "auto"), usual._replace(is_ring=True)]
    assert [plans.tuned(geometry, choice) for geometry in fixed] == fixed
    assert (plans.tuned(usual, choice) == usual) == (choice not in tuning.PROTOCOLS)
