"""Real workers, one of which is slow or behind a slow link."""

import time

import numpy as np
import pytest
from support.commands import Command
from support.hosts import SWITCH_IPV4, Cluster, on
from support.services import ControllerProcess
from support.watched import scrape, seen, train, values
from support.workers import LONG_TIMEOUTS, Job, die, heard, meet, results, until

import elastic_comm as ec

STEP_SECONDS = 0.015  # Long beside a wait for a busy core.


def summary_once(controller, job, condition):
    def look():
        time.sleep(0.1)
        summary = seen(controller, job.name)
        return summary if summary and condition(summary) else None

    return until(look, "the job to be seen so")


def totals_of_one_step(address):
    """A scrape reads its series one by one, so steps may end in the middle of it."""

    def read():
        return {each.name: each.value for each in scrape(address)}

    def look():
        before, totals, after = read(), read(), read()
        count = "elastic_comm_step_seconds_count"
        return totals if before[count] == after[count] else None

    return until(look, "scrapes within one step")


def test_a_rank_that_is_200_ms_late_is_named_and_not_those_who_wait(controller, job, dials):
    dials["extra_seconds"][1] = 0.2
    job.start_all(3, train, dials.filename, 0.005)
    summary = summary_once(controller, job, lambda each: each["stragglers"])
    assert summary["stragglers"] == [1] and not summary["slow_links"]
    samples = scrape(controller.metrics_address)
    assert values(samples, "straggler", "rank", training_job=job.name) == {"0": 0, "1": 1, "2": 0}
    assert values(samples, "straggler_score", "rank", training_job=job.name)["1"] > 2
    for status in controller.status(job.name).members:
        own = totals_of_one_step(status.member.metrics_address)
        late, waiting, compute, transfer = (
            own[f"elastic_comm_{name}_seconds_total"] / own["elastic_comm_step_seconds_count"]
            for name in ("late", "waiting", "compute", "transfer")
        )
        most, *rest = (late, waiting, transfer) if status.rank == 1 else (waiting, late, transfer)
        assert most > max(0.1, 3 * max(rest))
        step = own["elastic_comm_step_seconds_sum"] / own["elastic_comm_step_seconds_count"]
        assert compute + waiting + transfer == pytest.approx(step, rel=0.05)
    dials["extra_seconds"] = 0
    summary_once(controller, job, lambda each: not each["stragglers"])


def test_a_larger_share_is_no_fault_but_no_excuse_either(controller, job, dials):
    job.start_all(2, train, dials.filename, STEP_SECONDS, 1024, time.sleep, [3, 1])
    until(lambda: dials["steps"][0] > 70)
    summary = seen(controller, job.name)
    assert summary["members"][0]["late_seconds"] > 0.01 and not summary["stragglers"]
    dials["factor"][0] = 2
    assert summary_once(controller, job, lambda each: each["stragglers"])["stragglers"] == [0]


def note_shares(comm):
    for step in comm.steps(1):
        with step:
            loads = [step.load, len(range(3)[step.share(3)]), step.load]
            for wrong in (-1, float("nan")):
                with pytest.raises(ValueError, match="0 or more"):
                    step.load = wrong
        assert step.committed
    return loads


def test_the_share_is_the_load(job):
    assert job.run(2, note_shares) == [[1, 1, 1], [1, 2, 2]]


def plain_collectives(comm):
    while not heard():
        time.sleep(STEP_SECONDS * (3 if comm.rank == 0 else 1))
        comm.barrier()


def test_a_straggler_is_named_outside_a_training_loop(controller, job):
    job.start_all(2, plain_collectives)
    assert summary_once(controller, job, lambda each: each["stragglers"])["stragglers"] == [0]


def test_a_straggler_is_swapped_only_for_a_spare_and_no_step_is_lost(controller, job, dials):
    settings = {"min_size": 2, "max_size": 2, "swap_stragglers_after": 0.1}
    dials["factor"][0] = 3
    slow, sound = job.start_all(2, train, dials.filename, STEP_SECONDS, **settings)
    summary_once(controller, job, lambda each: each["stragglers"])
    time.sleep(0.7)
    assert seen(controller, job.name)["generation"] == 1
    spare = job.start(train, dials.filename, STEP_SECONDS, **settings)
    with pytest.raises(ec.Released):
        slow.result()
    until(lambda: dials["steps"][2])
    summary = seen(controller, job.name)
    assert [each["kind"] for each in summary["events"]][1:5] == [
        "straggler",
        "swap",
        "left",
        "joined",
    ]
    assert "straggler" in summary["departures"][0]["detail"]
    dials["stop"] = True
    for sizes, _, discarded in results([sound, spare]):
        assert set(sizes) == {2} and discarded == 0


def told_to_leave_as_its_peer_dies(comm, in_the_vote):
    for step in comm.steps(3):
        with step:
            if comm.generation == 1:
                meet(2)
            if comm.generation == 1 and comm.rank == 1:
                time.sleep(0.3)
                die()
            comm._worker.agent.order_to_leave(1)
            if not in_the_vote:
                comm.barrier()
        if step.committed:
            time.sleep(0.01)
    return comm.size


@pytest.mark.parametrize("in_the_vote", [False, True])
def test_a_fault_cancels_a_swap(job, in_the_vote):
    straggler, _ = job.start_all(2, told_to_leave_as_its_peer_dies, in_the_vote)
    assert straggler.result() == 1


def test_without_the_policy_a_straggler_stays_though_a_spare_waits(controller, job, dials):
    dials["factor"][0] = 3
    job.start_all(2, train, dials.filename, STEP_SECONDS, max_size=2)
    until(lambda: dials["steps"][0])
    job.start(train, dials.filename, STEP_SECONDS)
    summary_once(
        controller, job, lambda s: s["stragglers"] and s["members"][-1]["state"] == "waiting"
    )
    time.sleep(0.7)
    assert seen(controller, job.name)["generation"] == 1


def test_a_throttled_link_is_named_as_a_link(dials):
    controller = ControllerProcess("--insecure", "--heartbeat-timeout", 20, "--metrics-port", 0)
    controller.address, name = f"{SWITCH_IPV4}:0", "slow_link_bytes_per_second"

    def samples_with_a_slow_link():
        samples = scrape(controller.metrics_address)
        return samples if values(samples, name, "host") else None

    with (
        Cluster() as cluster,
        cluster.switch.entered(),
        controller,
        # The link takes a few times as long as the work, and a late wake-up a tenth of it.
        Job(controller.address, **LONG_TIMEOUTS, straggler_threshold=1.5) as job,
    ):
        for host in [cluster.add_host() for _ in range(3)]:
            work = train, dials.filename, 0.01, 256 << 10
            job.start(on, host.path, *work, init=False, size=3, transports="tcp", host=host.name)
        cluster.hosts[1].run("tc qdisc add dev eth0 root tbf rate 100mbit burst 16kb latency 1s")
        samples = until(samples_with_a_slow_link, "a slow link")
        # In a process of its own, since this one's gRPC threads are outside the namespace.
        with Command("status", "--controller", controller.address) as status:
            assert status.wait() == 0
    rates = values(samples, name, "source_host")
    assert set(rates) == {"host2"} and 3e6 < rates["host2"] < 50e6
    assert not any(values(samples, "straggler", "rank").values())
    assert status.find(r"slow link: rank \d on host2 to rank \d on host[13], [\d.]+ MB/s")


def overlap(comm):
    """Rank 1 enters each call late, so that rank 0's is in flight while it computes."""
    x, gathered = np.ones(1000, np.float32), np.empty(2000, np.float32)
    for step in comm.steps(10):
        with step:
            if comm.rank == 0:
                work = comm.all_reduce(x, blocking=False)
                time.sleep(0.03)
                meet(2)
                work.wait()
            else:
                meet(2)
                comm.all_reduce(x)  # A wait for a core before `wait` would count as hidden.
            comm.all_gather(x, gathered)
        assert step.committed
    samples = scrape(comm._worker.lifecycle.member.metrics_address)
    comm.barrier()
    return samples


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_worker_counts_calls_bytes_and_hidden_time(job, transport):
    first, second = job.run(2, overlap, transports=transport)
    for name, expected in (("calls", (10, 10)), ("bytes", (4e4, 8e4)), ("bus_bytes", (4e4, 4e4))):
        counts = values(first, f"collective_{name}_total", "collective", device="cpu")
        assert (counts["all_reduce"], counts["all_gather"]) == expected
    moved = values(first, "transport_bytes_total", "direction", transport=transport)
    assert 8e4 < moved["sent"] < 9e4 and 8e4 < moved["received"] < 9e4
    early, late = (
        sum(values(each, "hidden_seconds_total", "member").values()) for each in (first, second)
    )
    assert early > 0.2 and late == pytest.approx(0, abs=1e-3)
    assert list(values(first, "goodput_ratio", "member").values()) == [1]
    assert set(values(second, "member_info", "rank")) == {"1"}
