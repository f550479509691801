"""The engine's part in queueing GPU calls, with a stand-in for the driver that notes its calls."""

import ctypes
import functools
import mmap
import os
import types
import weakref
from ctypes import c_int, c_uint32, c_uint64

import numpy as np
import pytest

from elastic_comm.core import _engine
from elastic_comm.core.calls import Collective, Purpose, Reduction, Signature
from elastic_comm.cuda.device import abi

CONTEXT, FINISHED_ADDRESS, FUNCTION = 7, 0x1000, 0x2000
STREAM, OTHER_STREAM = 100, 200
SIGNATURE = Signature(Collective.ALL_REDUCE, 11, 0, Purpose.CUDA, 0, 256)


class Driver:
    def __init__(self):
        self.context, self.capturing, self.launch_status = CONTEXT, False, 0
        self.queued, self._functions = [], []
        _engine.use_cuda_driver(self._find, self._fail)

    def _find(self, name):
        method = getattr(self, name, self._unused)
        kind = ctypes.CFUNCTYPE(c_int, *[c_uint64] * (method.__code__.co_argcount - 1))
        self._functions.append(kind(lambda *arguments: method(*arguments) or 0))
        return ctypes.cast(self._functions[-1], ctypes.c_void_p).value

    def _unused(self):
        return -1

    def _fail(self, status):
        raise OSError(status, "the driver refused")

    def cuCtxGetCurrent(self, answer):
        c_uint64.from_address(answer).value = self.context

    def cuStreamIsCapturing(self, stream, answer):
        c_int.from_address(answer).value = self.capturing

    def cuStreamGetId(self, stream, answer):
        c_uint64.from_address(answer).value = stream

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        assert (c_uint32 * 7).from_address(config)[:] == [2, 1, 1, 64, 1, 1, 0]
        terms = abi.Launch.from_address(c_uint64.from_address(parameters).value)
        stream = c_uint64.from_address(config + 32).value
        self.queued.append(("launch", stream, terms.call_number, terms.serial, terms.ticket))
        return self.launch_status

    def cuStreamWaitValue64(self, stream, address, value, flags):
        self.queued.append(("wait", stream, address, value))

    def cuLaunchHostFunc(self, stream, function, argument):
        self.queued.append(functools.partial(ctypes.CFUNCTYPE(None, c_uint64)(function), argument))


class Arrays:
    pass


class Rank:
    def __init__(self, rank=0, members=(1, 2)):
        self.engine = _engine.Engine()
        self.generation = self.engine.begin(1, rank, members, False, 60)
        self.status, self.launch = abi.Status(), abi.Launch()
        self.calls = _engine.DeviceQueue(
            self.status, abi.Status.durations.offset, abi.DURATIONS_KEPT
        )
        self.calls.open(self.launch, CONTEXT, FINISHED_ADDRESS, False)
        self._parameters = c_uint64(ctypes.addressof(self.launch))
        self.kernel = _engine.Kernel(FUNCTION, 2, 64, 0, ctypes.addressof(self._parameters))
        self.tracker = types.SimpleNamespace(poll=self.calls.retire_successes)

    def job(self, lane=0):
        return _engine.DeviceJob(SIGNATURE, self.kernel, self.generation, lane, -1, 2)

    def repeat(self, stream=STREAM, arrays=(), lane=0):
        return self.calls.repeat(self.job(lane), self.tracker, arrays, stream, 1.5, False)


@pytest.fixture
def driver():
    return Driver()


@pytest.fixture
def ranks(driver):
    made = []
    yield lambda *arguments: made.append(Rank(*arguments)) or made[-1]
    for rank in made:
        rank.calls.close()
        rank.engine.close()


def test_calls_are_numbered_in_one_sequence_with_those_on_the_host(driver, ranks):
    rank = ranks()
    rank.repeat()
    rank.generation.enter(SIGNATURE)
    rank.repeat()
    rank.repeat(lane=3)
    numbers = [1, 3, 3 << 32 | 1]
    assert driver.queued == [("launch", STREAM, n, k + 1, k + 1) for k, n in enumerate(numbers)]
    assert rank.launch.timeout_nanoseconds == 1_500_000_000


def test_a_call_holds_its_arrays_until_it_has_ended_and_is_then_counted(ranks):
    rank, arrays = ranks(), Arrays()
    call, watch = rank.repeat(arrays=arrays), weakref.ref(arrays)
    del arrays
    assert not call.done() and watch() is not None
    rank.status.durations[1], rank.status.finished = 4000, 1
    rank.repeat()
    assert watch() is None
    assert call.done() and not call.failed
    totals = rank.engine.recorder.collectives()
    assert totals == {("all_reduce", "cuda"): (1, pytest.approx(4e-6), 1024, 1024)}


def test_a_call_waits_for_the_last_only_if_that_runs_on_another_stream(driver, ranks):
    rank = ranks()
    for stream in (STREAM, STREAM, OTHER_STREAM):
        rank.repeat(stream)
    rank.status.finished = 3
    rank.repeat(STREAM)
    assert [what[0] for what in driver.queued] == ["launch", "launch", "wait", "launch", "launch"]
    assert driver.queued[2] == ("wait", OTHER_STREAM, FINISHED_ADDRESS, 2)


@pytest.mark.parametrize(
    "hinder",
    [
        lambda driver, rank: setattr(driver, "capturing", True),
        lambda driver, rank: setattr(driver, "context", CONTEXT + 1),
        lambda driver, rank: setattr(rank.status, "fault", abi.Fault.TIMEOUT),
        lambda driver, rank: rank.generation.revoke(_engine.FaultKind.REVOKED, 0),
        lambda driver, rank: [rank.repeat() for _ in range(rank.calls.PENDING_MAX)],
    ],
    ids=["capture", "context", "fault", "revoked", "full"],
)
def test_a_repetition_that_needs_more_is_declined_untouched(driver, ranks, hinder):
    rank = ranks()
    hinder(driver, rank)
    before = len(driver.queued), len(rank.calls), rank.generation.entered_by_lane()
    assert rank.repeat() is None
    assert (len(driver.queued), len(rank.calls), rank.generation.entered_by_lane()) == before


def test_only_a_busy_rank_of_the_same_group_keeps_another_off_its_stream(ranks):
    first, second, stranger = ranks(0), ranks(1), ranks(1, (3, 4))
    first.repeat()
    assert second.repeat() is None
    assert second.calls.is_taken(second.job(), STREAM)
    assert not second.calls.is_taken(second.job(), OTHER_STREAM)
    assert stranger.repeat() is not None
    first.status.finished = 1
    assert second.repeat() is not None


def test_calls_fail_from_the_first_failed_launch_on(ranks):
    rank = ranks()
    calls = [rank.repeat() for _ in range(4)]
    rank.calls.retire(3, 2, 0, False)
    assert [call.failed for call in calls] == [False, True, True, False]
    assert rank.calls.pending() == [calls[3]]


def test_a_call_without_a_kernel_ends_only_when_the_tracker_says_so(ranks):
    rank = ranks()
    job = _engine.DeviceJob(SIGNATURE, None, rank.generation, 0, -1, 2)
    calls = [_engine.DeviceCall(rank.tracker, ()) for _ in range(2)]
    for call in calls:
        rank.calls.enter(call, job, 1)
    rank.calls.seal()
    assert rank.calls.retire_successes()
    assert rank.calls.pending() == calls
    rank.calls.retire(0, 0, 2, False)
    assert rank.calls.pending() == calls[1:]
    rank.calls.retire(0, 0, 2, True)
    assert [call.done() and call.failed for call in calls] == [False, True]


def test_a_call_whose_launch_is_refused_does_not_stay_pending(driver, ranks):
    rank = ranks()
    driver.launch_status = 719
    with pytest.raises(OSError, match="719"):
        rank.repeat()
    assert rank.calls.retire_successes()
    assert not rank.calls


def test_a_reduction_runs_when_its_stream_comes_to_it_and_keeps_its_memory(driver):
    descriptor = os.memfd_create("cells")
    os.ftruncate(descriptor, 48)
    rows = np.frombuffer(mmap.mmap(descriptor, 48), np.float32).reshape(3, 4)
    memory = _engine.HostMemory(descriptor)
    os.close(descriptor)
    terms = 4, SIGNATURE.dtype, Reduction.AVG, 2
    with pytest.raises(ValueError, match="does not fit"):
        _engine.HostReduction(memory, 36, [0, 16], *terms)
    _engine.HostReduction(memory, 32, [0, 16], *terms).queue(STREAM)
    del memory
    rows[:2] = [[1, 2, 3, 4], [3, 6, 9, 12]]
    driver.queued.pop()()
    assert rows[2].tolist() == [2, 4, 6, 8]


def test_the_engine_finds_its_fields_where_the_kernels_have_them():
    def leading(structure, count):
        return [(name, getattr(structure, name).offset) for name, _ in structure._fields_[:count]]

    assert leading(abi.Status, 3) == [("finished", 0), ("first_failed", 8), ("fault", 16)]
    assert leading(abi.Launch, 4) == [
        *(("call_number", 0), ("serial", 8), ("ticket", 16), ("timeout_nanoseconds", 24))
    ]
