"""Random steps on random hosts, while ranks die, freeze and join. NumPy gives each result."""

import random

import numpy as np
import pytest
from random_calls import Calls, lose_and_regain_a_rank
from test_gpu_hosts import join

pytestmark = [pytest.mark.gpu, pytest.mark.soak]

WINDOW_ELEMENTS = 150_001


class CallsAndPuts(Calls):
    def puts(self, window):
        import cupy

        self.draw()
        comm, shift, self.dtype = self.comm, self.chance.randrange(1, self.comm.size), np.int32
        source, target = (comm.rank - shift) % comm.size, (comm.rank + shift) % comm.size
        offset = self.chance.randint(0, WINDOW_ELEMENTS - self.longest)
        window.signal(source, channel=1)
        window.wait_signal(target, channel=1)
        window.put(cupy.asarray(self.data(self.longest, comm.rank)), target, offset)
        window.signal(target)
        window.wait_signal(source)
        arrived = window.array[offset : offset + self.longest].copy()
        self.expect("put", self.data(self.longest, source), arrived)


def prepare(comm, seed):
    child = comm.split(comm.rank % 3 == seed % 3, ordered=True)
    window = comm.window(WINDOW_ELEMENTS, np.int32)

    def make_calls(chance):
        whole, part = CallsAndPuts(comm, chance), Calls(child, random.Random(chance.random()))
        ways = [whole.collective] * 4 + [part.collective] * 2 + [whole.messages]
        for way in chance.choices([*ways, lambda: whole.puts(window)], k=6):
            way()
        return whole.checks + part.checks

    return make_calls


@pytest.mark.timeout(300)
@pytest.mark.parametrize("seed", range(12))
def test_every_step_that_commits_has_the_right_results(pool, seed, tmp_path):
    chance = random.Random(seed)
    hosts = chance.choice(["aab", "aba", "abc", "aabb", "abab", "abbb", "aabc"])
    job = pool.job(len(hosts), cuda_wait=chance.choice(["stream", "kernel"]))
    job |= {"cuda_peer_access": chance.random() < 0.75}

    def start(rank, *work):
        return join(pool, job, rank, hosts[rank], *work)

    def replace(_, *work):
        return join(pool, job, len(hosts), chance.choice("abc"), *work)

    lose_and_regain_a_rank(len(hosts), start, replace, prepare, seed, tmp_path)
