"""`elastic-comm doctor` as a job, with hosts as network namespaces."""

import contextlib
import io
import json
import math
import os
import sys

import pytest
from support.commands import Command
from support.hosts import SWITCH_IPV4, Cluster, enter
from support.services import ControllerProcess
from support.workers import LONG_TIMEOUTS, Job, hear, heard, results, tell

SHAPED_MBITS = 100
# For ranks whose link cannot come up, so that they give up on it soon.
HASTY = LONG_TIMEOUTS | {"heartbeat_timeout": 1}


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        for _ in range(3):
            cluster.add_host()
        controller = ControllerProcess(env={"ELASTIC_COMM_INSECURE": "1"})
        controller.address = f"{SWITCH_IPV4}:0"
        with contextlib.ExitStack() as stack:
            with cluster.switch.entered():
                cluster.controller = stack.enter_context(controller).address
            yield cluster


@pytest.fixture
def job(cluster):
    with Job(cluster.controller, **LONG_TIMEOUTS) as job:
        yield job


@contextlib.contextmanager
def changed(host, do, undo):
    host.run(do)
    try:
        yield
    finally:
        host.run(undo)


def doctor(path, words, prepare=None):
    from elastic_comm.cli import main

    enter(path)
    if prepare:
        prepare()
    with contextlib.redirect_stdout(io.StringIO()) as output, pytest.raises(SystemExit) as ended:
        main(["doctor", "--json", "--job", os.environ["ELASTIC_COMM_JOB"], *map(str, words)])
    return ended.value.code, json.loads(output.getvalue() or '{"findings": []}')["findings"]


def start(job, host, size, /, *words, prepare=None, **settings):
    words = ("--size", size, *words)
    return job.start(
        doctor, host.path, words, prepare, init=False, **{"host": host.name, **settings}
    )


def said(workers, level, check):
    """By whichever ranks printed. The machine's own devices may have troubles of their own."""
    return [
        finding
        for _, findings in workers
        for finding in findings
        if (finding["level"], finding["check"]) == (level, check)
    ]


def test_under_the_launcher_one_rank_reports_and_is_not_replaced_for_failing():
    words = ("run", "-n", 2, "-m", "elastic_comm", "doctor")
    settings = {"CUDA_LAUNCH_BLOCKING": "1", "NCCL_IB_HCA": "=none"}
    with Command(*words, env=settings) as command:
        assert command.wait() == 1
        assert len(command.find("WARNING +debugging +on .*: CUDA_LAUNCH_BLOCKING=1")) == 1
        assert len(command.find("problems: ")) == 1
        assert command.find("speed .* Gbit/s")


def with_steady_rates():
    """Load can lower any rate, so the verdict gets fixed ones, and the real ones only a ceiling."""
    from elastic_comm.tools.doctor import speed

    measure, timed = speed._take_part, set()

    def take_part(comm, buffer, pair):
        rate, members = measure(comm, buffer, pair), comm._usable_group().generation.members
        if comm.rank != pair[0]:
            return rate
        sender = members[comm.rank].host
        assert 0 < rate < (SHAPED_MBITS * 1.5e6 / 8 if sender == "host2" else math.inf)
        has_a_hiccup = sender == "host1" and not timed
        timed.add(pair)
        return 1e7 if sender == "host2" or has_a_hiccup else 1e9

    speed._take_part = take_part


def test_a_pair_that_is_far_slower_than_the_rest_is_named(cluster, job):
    slow = cluster.hosts[1]
    shape = f"tc qdisc add dev eth0 root tbf rate {SHAPED_MBITS}mbit burst 64kb latency 50ms"
    with changed(slow, shape, "tc qdisc del dev eth0 root"):
        ranks = results([start(job, host, 3, prepare=with_steady_rates) for host in cluster.hosts])
    assert sorted((status, bool(findings)) for status, findings in ranks) == [
        (0, 0),
        (0, 0),
        (1, 1),
    ]
    [finding] = said(ranks, "problem", "speed")
    assert finding["text"].count("on host2 to rank") == finding["text"].count(" to rank") == 2
    assert finding["fix"].startswith("Look at host2, which is in each of them")
    assert said(ranks, "ok", "reach") and said(ranks, "ok", "job")


def with_another_numpy():
    sys.path.insert(0, os.environ["OTHER_PACKAGES"])
    os.environ["NCCL_IB_DISABLE"] = "1"


def test_hosts_that_differ_in_versions_and_settings(cluster, job, tmp_path, monkeypatch):
    (tmp_path / "numpy-2.0.99.dist-info").mkdir()
    (tmp_path / "numpy-2.0.99.dist-info/METADATA").write_text("Name: numpy\nVersion: 2.0.99\n")
    monkeypatch.setenv("OTHER_PACKAGES", str(tmp_path))
    one, other = cluster.hosts[:2]
    ranks = results([start(job, one, 2), start(job, other, 2, prepare=with_another_numpy)])
    [mixed] = said(ranks, "warning", "versions")
    assert "ranks differ in numpy" in mixed["text"] and "2.0.99 on host2" in mixed["text"]
    assert [finding["hosts"] for finding in said(ranks, "warning", "debugging")] == [["host2"]]
    assert not said(ranks, "ok", "versions")
    assert said(ranks, "ok", "speed") or said(ranks, "problem", "speed")  # Whatever the load.


def with_another_release():
    from elastic_comm.runtime import agent

    agent.__version__ = "99.0"


def timing_out_only_once_told():
    """Tells the test when the controller has counted this rank."""
    from elastic_comm.runtime.worker import Worker

    check, counted = Worker._check_init, []

    def check_init(worker):
        if worker.agent.lifecycle.view.record.spec.size and not counted:
            counted.append(True)
            tell()
        if heard():
            check(worker)

    Worker._check_init = check_init


def test_another_release_is_named_and_the_rest_say_who_came(cluster, job):
    one, other = cluster.hosts[:2]
    first = start(job, one, 2, "--timeout", 0.5, prepare=timing_out_only_once_told)
    first.hear()
    ranks = [start(job, other, 2, prepare=with_another_release).result()]
    first.tell()
    ranks.append(first.result())
    assert [status for status, _ in ranks] == [1, 1]
    [refused], [waited] = said(ranks, "problem", "versions"), said(ranks, "problem", "job")
    assert "version=99.0" in refused["text"] and "1 of 2 members have arrived" in waited["text"]


def test_a_firewall_is_found_from_both_sides_of_the_rank_order(cluster):
    """The rule drops the replies of host1's ports. Ranks go by host name, and the higher dials."""
    walled, other = cluster.hosts[:2]
    rule = "ipproto tcp sport 7500-7600 blackhole"
    with (
        changed(walled, f"ip rule add {rule}", f"ip rule del {rule}"),
        Job(cluster.controller, **LONG_TIMEOUTS) as first,
        Job(cluster.controller, **HASTY) as second,
    ):
        jobs = [
            [
                start(job, walled, 2, port_range="7500-7600"),
                start(job, other, 2, host=name),
            ]
            for job, name in ((first, "host0"), (second, "host2"))
        ]
        for ranks, can_link in zip(map(results, jobs), (True, False), strict=True):
            assert bool(said(ranks, "problem", "job")) != can_link
            [blocked] = said(ranks, "problem", "reach")
            assert blocked["text"].startswith(f"host1 at {walled.ipv4}:7")
            assert blocked["text"].endswith("does not answer")
            assert "ELASTIC_COMM_PORT_RANGE" in blocked["fix"]


def test_an_interface_that_other_hosts_cannot_reach(cluster, job):
    wrong, other = cluster.hosts[:2]
    with changed(wrong, "ip link add storage up type bridge", "ip link del storage"):
        wrong.run("ip address add 198.51.100.1/24 dev storage")
        workers = start(job, wrong, 2, interface="storage", **HASTY), start(job, other, 2, **HASTY)
        ranks = results(workers)
    [unreached] = said(ranks, "problem", "reach")
    assert unreached["text"].startswith("host1 at 198.51.100.1:")
    assert unreached["text"].endswith("has no route from here")
    assert "ELASTIC_COMM_INTERFACE" in unreached["fix"].split(". ")[0]


def train(path):
    import elastic_comm as ec

    enter(path)
    with ec.init(size=1) as comm:
        for step in comm.steps(2):
            with step:
                tell()
                hear()
            assert step.committed
        return comm.generation


def test_it_stays_out_of_a_running_job(cluster, job):
    trainer = job.start(train, cluster.hosts[0].path, init=False)
    trainer.hear()
    assert start(job, cluster.hosts[1], 1).result() == (2, [])
    trainer.tell()
    trainer.tell()
    assert trainer.result() == 1
