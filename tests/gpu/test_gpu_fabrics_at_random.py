"""Random steps on one host with a GPU for each rank, while ranks die, freeze and join.

Where the host has too few GPUs, ranks that share one pose as different GPUs.
"""

import contextlib
import functools
import random
import time
from unittest import mock

import numpy as np
import pytest
from gpu_workers import intranode_of, keep_stream_busy
from random_calls import Calls, lose_and_regain_a_rank
from test_gpu_graphs import captured

import elastic_comm as ec

pytestmark = [pytest.mark.gpu, pytest.mark.soak]

SYMMETRIC_BYTES = 16 << 20
# Whether two of so many GPUs have peer access. The ring is not in the order of the ranks.
LINKS = {
    "all": lambda one, other, size: True,
    "none": lambda one, other, size: False,
    "pairs": lambda one, other, size: one // 2 == other // 2,
    "ring": lambda one, other, size: (one - other) % size in (2, size - 2),
}


class MixedCalls(Calls):
    """Of any length, on symmetric and ordinary arrays. They can be held for a batch or a graph."""

    def __init__(self, comm, chance, symmetric):
        super().__init__(comm, chance)
        self._symmetric, self.held = symmetric, None

    def draw(self):
        super().draw()
        # Whole words and whole packs have kernels of their own.
        unit = self.chance.choice([1, 16])
        self.longest = int(2 ** self.chance.uniform(-1, 15.5)) // unit * unit
        self._symmetric_share = self.chance.choice([0, 0.5, 1, 1])

    def place(self, array, may_be_strided=True):
        if self.own.random() < self._symmetric_share:
            placed = self._symmetric.take(array)
            if placed is not None:
                return placed
        return super().place(array, may_be_strided)

    def call(self, name, x, how, is_in_place):
        make = functools.partial(getattr(self.comm, name), x, **how)
        # On a ring such a call goes through the host, which no graph can capture.
        if self.held is not None and "send_counts" not in how:
            return self.held.append(make)
        make()
        if not is_in_place and x.size and x.flags.c_contiguous:
            x.set(np.full(x.shape, 99, x.dtype))  # No peer may still be reading it.
        return None


class Symmetric:
    """Hands out the parts of one allocation."""

    def __init__(self, comm):
        self._all, self.used = comm.empty(SYMMETRIC_BYTES, np.uint8), 0

    def take(self, array):
        start, end = self.used, self.used + array.nbytes
        if not array.size or end > SYMMETRIC_BYTES:
            return None
        self.used = end + -end % 16
        placed = self._all[start:end].view(array.dtype)
        placed.set(array)
        return placed


def prepare(comm, seed):
    import cupy

    colors = comm.rank // 2, comm.rank % 2, 0
    groups = [comm, *(comm.split(color, -comm.rank, ordered=True) for color in colors)]
    streams, own = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)], random.Random()
    symmetric, graphs = Symmetric(comm), []

    def in_a_row(calls):
        for _ in range(3):
            calls.collective()

    def hold(calls):
        calls.held = []
        in_a_row(calls)
        held, calls.held = calls.held, None
        return lambda: [make() for make in held]

    def in_a_batch(calls):
        make = hold(calls)
        with calls.comm.batch() if own.random() < 0.7 else contextlib.nullcontext():
            make()

    def in_a_graph(calls):
        make = hold(calls)
        cupy.cuda.Device().synchronize()  # The host does not order a replay with other streams.
        graphs.append(captured(make))
        graphs[-1].launch()
        cupy.cuda.get_current_stream().synchronize()

    def make_calls(chance):
        cupy.cuda.Device().synchronize()
        symmetric.used = 0
        graphs.clear()
        each = [MixedCalls(group, random.Random(chance.random()), symmetric) for group in groups]
        ways = [MixedCalls.collective, in_a_row, in_a_batch] * 2 + [in_a_graph] * (seed % 3 == 0)
        for way in chance.choices(ways, k=6):
            with own.choice(streams):
                own.choice([time.sleep, keep_stream_busy])(own.choice([0, 0, 0, 0.02]))
                way(chance.choice([each[0], each[0], *each]))
        return [check for calls in each for check in calls.checks]

    return make_calls


def any_protocol(_, signature):
    """As a table from `tune` may choose, so that consecutive calls differ."""
    return random.Random(repr(tuple(signature))).choice([None, "packets", "one_shot", "two_shot"])


def on_own_gpu(settings, links, function, *arguments):
    """Short rounds let a small call use many channels and phases."""
    import cupy

    from elastic_comm.cuda.device import driver
    from elastic_comm.cuda.intranode import device_group, launches, plans

    place, size = settings["local_rank"], settings["size"]
    ordinal = place % cupy.cuda.runtime.getDeviceCount()
    device, gpus = driver.device_at(ordinal), list(driver.visible_devices())
    if len(gpus) < size:
        gpus = [bytes([each]) * 16 for each in range(size)]

    def may_access(_, gpu):
        return LINKS[links](place, gpus.index(gpu), size) and driver.may_access(device, gpu)

    short = {"slot_packs": 1024, "direct_round_packs": 2048, "bulk_bytes_min": 32 << 10}
    limits = {fabric: each._replace(**short) for fabric, each in plans.LIMITS.items()}
    with contextlib.ExitStack() as stack:
        stack.callback(plans.plan_for.cache_clear)
        stack.enter_context(mock.patch.dict(plans.LIMITS, limits))
        stack.enter_context(mock.patch.object(device, "uuid", gpus[place]))
        stack.enter_context(mock.patch.object(device_group, "may_access", may_access))
        stack.enter_context(mock.patch.object(launches, "choice_for", any_protocol))
        stack.enter_context(cupy.cuda.Device(ordinal))
        comm = stack.enter_context(ec.init(device=ordinal, config=settings))
        outcome = function(comm, *arguments)
        whole = intranode_of(comm)._device_groups.find(comm._worker.group)
        assert whole.geometry.fabric is not plans.Fabric.ONE_GPU
        assert links == "all" or whole.geometry.is_ring == (links == "ring") != bool(
            whole.why_pinned
        )
        return outcome


@pytest.mark.timeout(300)
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("links", LINKS)
def test_every_step_that_commits_has_the_right_results(pool, links, seed, tmp_path):
    chance = random.Random(f"{links} {seed}")
    size = 5 if links == "ring" else chance.choice([3, 4, 4, 5, 8])
    job = pool.job(size, cuda_blocks=chance.choice([1, 2, 3, 5]))
    if links == "all" and seed == 5:
        job["cuda_protocol"] = "copy_engine"

    def start(rank, *work):
        return pool.idle().start(on_own_gpu, {**job, "local_rank": rank}, links, *work)

    lose_and_regain_a_rank(size, start, start, prepare, seed, tmp_path)
