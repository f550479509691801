"""Ports and memory that fail their proofs."""

import errno
import logging
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from host_stream import HostStream, PretendedGpuMemory
from rails import (
    AREA_BYTES,
    MIB,
    cut,
    first_card_and_core_are_nearest,
    limit_locked_memory,
    metric,
    start,
    summed,
    with_warnings,
)
from support.workers import results, until

import elastic_comm as ec
from elastic_comm.core import _engine
from elastic_comm.hardware.rdma_ports import list_ports
from elastic_comm.host.rdma import loopback, ports
from elastic_comm.tools.doctor.rdma import check_devices


def sums_in_stripes():
    warnings = []
    logging.getLogger("elastic_comm").addFilter(lambda entry: warnings.append(entry.getMessage()))
    with ec.init() as comm:
        agent, stream = comm._worker.agent, HostStream(comm, 4 * MIB)
        comm.barrier()
        summed(stream.comm, np.empty(MIB // 8, np.int32), 0)
        until(
            lambda: all(
                _engine.has_stripe(agent.generation.native, 1 - comm.rank, n) for n in (0, 1)
            )
        )
        summed(stream.comm, np.empty(MIB // 8, np.int32), 1)
        assert "ec-stripe\n" in [
            each.read_text() for each in Path("/proc/self/task").glob("*/comm")
        ]
        comm.barrier()
    own = [port for port in list_ports() if port.device.startswith(agent.config.ib_hca)]
    return warnings, [f"{each.level} {each.text}" for each in check_devices(agent.config, own)]


def test_ports_that_fail_their_proof_leave_tcp_its_stripes_and_the_doctor_says_so(job):
    settings = {"init": False, "size": 2, "tcp_streams": 2}
    workers = start(job, "a", sums_in_stripes, **settings)
    workers += start(job, "b", sums_in_stripes, ib_pkey_index=999, **settings)
    (_, sound), ([warning], [finding]) = results(workers)
    assert sound == ["ok rxe_a0, rxe_a1 carried a trial write"]
    assert "not RDMA: rxe_b0:1 cannot be used: it has no partition key at index 999" in warning
    assert finding.startswith("problem rxe_b0:1, rxe_b1:1 cannot carry a write")


def test_ends_that_cannot_reach_each_other_get_stripes_too(job):
    with cut(0), cut(1):
        workers = start(job, "ab", sums_in_stripes, init=False, tcp_streams=2)
        for [warning], _ in results(workers):
            assert "not RDMA" in warning


def opens_without_the_first_card():
    def create_rail(link_state, device, endpoint, *rest):
        if endpoint.port.device == "rxe_a0":
            raise OSError(errno.EOPNOTSUPP, "cannot make a queue pair")  # As EFA does.
        return real(link_state, device, endpoint, *rest)

    real, opened = loopback.create_rail, ports.Ports(ec.Config(ib_hca="rxe"))
    with first_card_and_core_are_nearest(), mock.patch.object(loopback, "create_rail", create_rail):
        opened.open(None)
    return [(each.port.device, each.is_standby) for each in opened.endpoints], list(opened.devices)


def test_a_card_that_fails_its_proof_is_passed_over(job):
    endpoints, devices = job.start(opens_without_the_first_card, init=False).result()
    assert endpoints == [("rxe_a1", False), ("rxe_b0", True)] and devices == ["rxe_a1", "rxe_b0"]


class DeafMemory(PretendedGpuMemory):
    """As where writes across PCIe go to another place than the GPU."""

    def read(self, offset, nbytes):
        return bytes(nbytes)


def probes_in_vain(comm, deaf):
    warnings = []
    logging.getLogger("elastic_comm").addFilter(lambda entry: warnings.append(entry.getMessage()))
    stream = HostStream(comm, AREA_BYTES)
    memory = (DeafMemory if deaf else PretendedGpuMemory)(AREA_BYTES)
    if not deaf:
        memory.hide()  # As a GPU's memory is to a kernel without the peer memory module.
    with mock.patch("elastic_comm.host.rdma.loopback.TRIAL_SECONDS", 1):
        assert not stream.use_gpudirect(memory)
    assert metric(comm, "gpudirect_fallbacks") == 1
    return warnings


def test_memory_that_the_devices_cannot_read_is_refused_with_the_reason(job):
    refused, garbled, required = (
        job.start(
            probes_in_vain, deaf, size=1, job=f"probe-{index}", ib_hca="rxe_a", gpudirect=wish
        )
        for index, (deaf, wish) in enumerate([(False, "auto"), (True, "auto"), (False, "require")])
    )
    [warning] = refused.result()
    assert re.search("dma-buf, rxe_a0 refuses it .*peer memory, rxe_a0 refuses it", warning)
    [warning] = garbled.result()
    assert "as peer memory, a trial write on rxe_a0:1 did not reach the GPU" in warning
    with pytest.raises(ec.ConfigError, match=r"GPUDirect is required, but .* refuses it"):
        required.result()


def without_locked_memory():
    limit_locked_memory(64 << 10)
    return with_warnings()


def test_a_low_limit_on_locked_memory_is_named(job):
    for worker in start(job, "ab", without_locked_memory, init=False):
        _, [warning] = worker.hear()
        assert "ulimit -l" in warning
