"""Finding the library, refusing what cannot work, and choosing how to set a communicator up."""

import subprocess
import sys

import numpy as np
import pytest
from support.services import ControllerProcess
from support.workers import LONG_TIMEOUTS, WAIT_SECONDS, Job, hear, meet, tell

import elastic_comm as ec
from elastic_comm.backend import generation
from elastic_comm.core import validate
from elastic_comm.core.calls import Collective
from elastic_comm.cuda.nccl import library
from elastic_comm.cuda.nccl.checks import Checks
from elastic_comm.cuda.nccl.reuse import PeerInfo, SetUpMethod, choose_method, own_peer_info
from elastic_comm.tools.doctor.nccl import check_nccl, loaded_version

STUB = """
int ncclGetVersion(int* code) { *code = VERSION; return 0; }
const char* ncclGetErrorString(int result) { return "invalid usage (run again for details)"; }
const char* ncclGetLastError(void* comm) { return "no such plug-in"; }
int ncclCommShrink() { return 5; }
"""


@pytest.fixture(scope="module")
def stubs(tmp_path_factory):
    """Libraries that know their version and no more, laid out as pip's package is."""
    paths = {}
    for version in (21205, 22703):
        paths[version] = path = tmp_path_factory.mktemp("site") / "nvidia/nccl/lib" / library.SONAME
        path.parent.mkdir(parents=True)
        command = ["cc", "-shared", "-fPIC", f"-DVERSION={version}", "-x", "c", "-", "-o", path]
        subprocess.run(command, input=STUB.encode(), check=True)
    return paths


@pytest.fixture(scope="module")
def controller():
    with ControllerProcess("--heartbeat-timeout", 20) as process:
        yield process


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("nccl", "shm,rdma,tcp,nccl"),
        ("nccl,cuda", "cuda,shm,rdma,tcp,nccl"),
        ("nccl,tcp", "tcp,nccl"),
    ],
)
def test_nccl_without_a_host_transport_takes_them_all(given, meant):
    assert ",".join(ec.Config(transports=given).transports) == meant
    assert "nccl" not in ec.Config().transports


def test_a_library_that_cannot_serve_is_refused_at_init(stubs, tmp_path, monkeypatch):
    def refusal(path):
        with pytest.raises(ec.ConfigError, match="nccl is among the transports, but ") as caught:
            ec.init(config={"transports": "nccl", "nccl_library": str(path)})
        return str(caught.value)

    assert f"cannot be loaded: {tmp_path}/absent.so" in refusal(tmp_path / "absent.so")
    assert "is not NCCL" in refusal(np._core._multiarray_umath.__file__)
    assert "NCCL 2.12.5" in refusal(stubs[21205]) and "from 2.14.0 on" in refusal(stubs[21205])
    monkeypatch.setenv("NCCL_COMM_BLOCKING", "1")
    assert "NCCL_COMM_BLOCKING" in refusal(stubs[22703])


def test_the_pip_packages_library_is_found_and_its_errors_are_worded(stubs, monkeypatch):
    monkeypatch.setattr(library, "_open_if_loaded", lambda: None)
    monkeypatch.delitem(sys.modules, "nvidia", raising=False)
    monkeypatch.setattr(sys, "path", [str(stubs[22703].parents[3])])
    nccl = library.load.__wrapped__()
    assert str(nccl) == f"NCCL 2.27.3 ({stubs[22703]})"
    with pytest.raises(library.NcclError, match=r"Shrink: invalid usage \(.*no such plug-in\)"):
        nccl.call("CommShrink", None, None, 0, None, None, 0)


def test_the_doctor_says_what_is_wrong_with_nccl(stubs, monkeypatch):
    monkeypatch.delenv("NCCL_SOCKET_IFNAME", raising=False)
    old, new = (ec.Config(transports="nccl", nccl_library=str(path)) for path in stubs.values())
    [finding] = check_nccl(old)
    assert finding.level == "problem" and "too old" in finding.text and "Install" in finding.fix
    monkeypatch.setattr("elastic_comm.tools.doctor.nccl.require_gpu", lambda: 1)
    [finding] = check_nccl(new)
    assert finding.level == "ok" and "2.27.3" in finding.text and "cannot grow" in finding.text
    [finding] = check_nccl(ec.Config.load(new, interface="lo"))
    assert finding.level == "warning" and "NCCL_SOCKET_IFNAME" in finding.fix
    assert loaded_version(new) == {"libnccl": "2.27.3"}
    assert check_nccl(ec.Config()) == [] and loaded_version(ec.Config()) == {}


def group_of(*parents, can=True):
    """For each rank, nothing or its last communicator's generation, rank and size."""
    return [
        PeerInfo(bytes([rank]), bytes([rank]), 23007, False, can, can, *parent)
        for rank, parent in enumerate(parents)
    ]


@pytest.mark.parametrize(
    ("parents", "method"),
    [
        ([(), ()], SetUpMethod.INIT),
        ([(1, 0, 2), (1, 1, 2)], SetUpMethod.KEEP),
        ([(1, 1, 4), (1, 3, 4)], SetUpMethod.SHRINK),
        ([(1, 0, 2), (1, 1, 2), (), ()], SetUpMethod.GROW),
        (
            [(1, 0, 2), ()],
            SetUpMethod.INIT,
        ),  # A loss and a join at once, or one rank's was aborted.
        ([(1, 0, 3), (1, 2, 3), (), ()], SetUpMethod.INIT),
        ([(), (1, 1, 2)], SetUpMethod.INIT),
        ([(2, 0, 2), (1, 1, 2)], SetUpMethod.INIT),  # One rank never finished making the newer.
    ],
)
def test_a_communicator_comes_from_the_last_only_if_all_have_that(parents, method):
    assert choose_method(group_of(*parents), str) == method
    assert choose_method(group_of(*parents, can=False), str) == (
        method if method == "keep" else "init"
    )


def test_groups_that_nccl_cannot_serve_are_refused(monkeypatch):
    first, second = group_of((), ())
    for change, reason in (
        ({"version": 22809}, "0 has NCCL 2.30.7, but 1 has 2.28.9"),
        ({"gpu": first.gpu}, "0 and 1 share a GPU"),
        ({"process": first.process}, "0 and 1 are one process"),
    ):
        with pytest.raises(ec.ConfigError, match=reason):
            choose_method([first, second._replace(**change)], str)
    places = set()
    for host in "aab":
        monkeypatch.setenv("NCCL_HOSTID", host)
        places.add(own_peer_info(b"gpu", 22809, can_shrink=True, can_grow=False).gpu)
    assert len(places) == 2


def compare(comm):
    generation.MISMATCH_GATHER_SECONDS = WAIT_SECONDS  # It would not wait for a rank that is late.

    def outcome(call):
        meet(comm.size)
        group = comm._usable_group()
        try:
            if not Checks(group).compare(group, call, 10).succeeds():
                raise group.error()
            comm.barrier()
        except ec.MismatchError as error:
            comm.shrink()
            return str(error)

    place, is_odd = comm._usable_group().place, comm.rank == 2
    x = np.empty(3 << 20, np.float32)
    counts = [1 << 20] * 3
    return [
        outcome(validate.whole(Collective.ALL_REDUCE, place, x, None, "sum", 0)),
        outcome(validate.all_to_all(place, x, None, counts, counts)),
        outcome(validate.whole(Collective.BROADCAST, place, x, None, "sum", int(is_odd))),
        outcome(validate.all_to_all(place, x, None, counts, [counts[0] << is_odd, *counts[1:]])),
    ]


def test_the_hosts_find_calls_that_differ(controller):
    with Job(controller.address, **LONG_TIMEOUTS) as job:
        for *alike, roots, counts in job.run(3, compare):
            assert alike == [None, None]
            assert "root=0, on the GPU" in roots and "root=1, on the GPU" in roots
            assert "differ in the counts" in counts


def skips_a_childs_call(comm, both_discard):
    causes = []
    for step in comm.steps(1):
        with step:
            child = comm.split(0)._usable_group()
            if not causes and (both_discard or comm.rank == 0):
                step.discard()
            if causes or comm.rank == 1:
                Checks(child).compare(child, validate.barrier(), WAIT_SECONDS).succeeds()
        if not step.committed:
            causes.append(str(comm.async_error()))
    return causes


@pytest.mark.parametrize("both_discard", [False, True])
def test_the_comparison_shows_that_a_discard_has_skipped_a_childs_call(controller, both_discard):
    with Job(controller.address, **LONG_TIMEOUTS) as job:
        for [cause] in job.run(2, skips_a_childs_call, both_discard):
            assert "rank 0" in cause and "has discarded its step" in cause


def agree(comm):
    group, verdicts = comm._usable_group(), []
    for numbers in ([7, 7, 7], [7, 7, 9], [7, None, 7], [None] * 3, [2**64 - 1] * 3):
        comparison = (checks := Checks(group)).compare(group, validate.barrier(), 10)
        verdicts.append(comparison.agree_on(numbers[comm.rank]))
        assert comparison.succeeds() and checks.confirm(validate.barrier().signature, 10)
    return verdicts


def test_registered_buffers_are_used_by_all_ranks_or_by_none(controller):
    with Job(controller.address, **LONG_TIMEOUTS) as job:
        assert job.run(3, agree) == [[True, False, False, False, True]] * 3


def join_without_a_gpu():
    import elastic_comm.cuda.nccl

    elastic_comm.cuda.nccl.require_nccl = lambda config: None
    with ec.init():
        tell()
        hear()


def test_a_worker_that_differs_in_the_setting_is_refused(controller):
    with Job(controller.address, size=1, **LONG_TIMEOUTS) as job:
        job.start(join_without_a_gpu, init=False, transports="shm").hear()
        with pytest.raises(ec.ConfigError, match="nccl transport"):
            job.start(join_without_a_gpu, init=False, transports="shm,nccl").result()
