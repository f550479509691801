"""What the tests do to the rails, and what their workers have in common."""

import contextlib
import ctypes
import logging
import resource
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
from support.workers import hear, heard, tell, until

import elastic_comm as ec
from elastic_comm.host.rdma import ports

MIB = 1 << 20
AREA_BYTES = MIB
INTEGERS = 128 << 10
# The emulator is slow. A rail counts as lost after half a second.
SETTINGS = {"heartbeat_timeout": 20, "connect_timeout": 60, "ib_timeout": 14, "metrics_port": "off"}


def start(job, sides, function, *arguments, **settings):
    settings.setdefault("size", len(sides))
    return [
        job.start(function, *arguments, ib_hca=f"rxe_{side}", host=side or None, **settings)
        for side in sides
    ]


def thaw_after_recovery(frozen, survivors):
    """The survivors hear once that worker has frozen, and tell once they have recovered."""
    until(lambda: Path(f"/proc/{frozen.pid}/stat").read_text().rpartition(") ")[2][0] == "T")
    for worker in survivors:
        worker.tell()
    for worker in survivors:
        worker.hear(120)
    frozen.thaw()
    frozen.result()


def totals(comm):
    return comm._worker.agent.links.rdma.totals()


def sent(interface):
    return int(Path(f"/sys/class/net/{interface}/statistics/tx_bytes").read_text())


def run(line):
    subprocess.run(line.split(), check=True, timeout=60)


@contextlib.contextmanager
def cut(rail, how="loss 100%"):
    """Packets vanish, as at a broken switch port."""
    for side in "ab":
        run(f"tc qdisc add dev {side}{rail} root netem {how}")
    try:
        yield
    finally:
        for side in "ab":
            run(f"tc qdisc del dev {side}{rail} root")


@contextlib.contextmanager
def down(rail):
    run(f"ip link set a{rail} down")
    try:
        yield
    finally:
        run(f"ip link set a{rail} up")


def limit_locked_memory(nbytes):
    """Call it before `init`: an open device refuses a thread whose capabilities have changed."""
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (nbytes, nbytes))
    header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    libc = ctypes.CDLL(None)
    assert libc.capget(header, sets) == 0
    sets[0] &= ~(1 << 14)  # Root's CAP_IPC_LOCK lifts the limit.
    assert libc.capset(header, sets) == 0


def summed(comm, x, turn):
    """An all-reduce of data that differs by rank, position and turn."""
    pattern = np.arange(x.size, dtype=x.dtype)
    x[:] = pattern * (comm.rank + 1) + turn
    comm.all_reduce(x)
    expected = pattern * sum(range(1, comm.size + 1)) + turn * comm.size
    np.testing.assert_array_equal(x, expected)


def sums_until_told(comm):
    """Outside `steps`, so that any failed call would raise."""
    arrays = np.empty(150_000, np.int32), comm.empty(150_000, np.int32)
    for turn in range(10**6):
        summed(comm, arrays[turn % 2], turn)
        order = hear() if heard() else None
        if order == "totals":
            tell(totals(comm))
        if comm.all_reduce(np.array([order == "stop"]), op="max")[0]:
            return comm.generation


def carriers(worker):
    """What carries bytes during the next few sums."""
    samples = []
    for _ in range(3):
        worker.tell("totals")
        samples.append(worker.hear().sent_bytes)
    return set(samples[-1] - samples[0])


def with_warnings():
    warnings = []
    logging.getLogger("elastic_comm").addFilter(lambda entry: warnings.append(entry.getMessage()))
    with ec.init() as comm:
        summed(comm, np.empty(1000, np.int32), 0)
        registry, labels = comm._worker.agent.metrics.registry, {"member": comm.member_id}
        labels["training_job"] = comm._worker.agent.config.job
        tell((registry.get_sample_value("elastic_comm_rdma_fallbacks_total", labels), warnings))
        return sums_until_told(comm)


def metric(comm, name, **labels):
    agent = comm._worker.agent
    labels |= {"member": comm.member_id, "training_job": agent.config.job}
    return agent.metrics.registry.get_sample_value(f"elastic_comm_{name}_total", labels)


def received_directly(comm):
    return [metric(comm, "inbox_received_bytes", memory=memory) for memory in ("pinned", "gpu")]


@contextlib.contextmanager
def first_card_and_core_are_nearest():
    """Soft-RoCE devices have no place in the PCI tree."""
    choice = "elastic_comm.hardware.rdma_choice"
    with (
        mock.patch(f"{choice}.nearest_rdma_devices", lambda names, *_: names[:1]),
        mock.patch.object(ports, "cores_near", lambda *_: frozenset({0})),
        mock.patch(f"{choice}.bus_id_of_gpu", lambda *_: "0000:01:00.0"),
    ):
        yield
