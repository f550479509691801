"""Steps of random calls, while ranks die, freeze and join. NumPy gives each result."""

import os
import random
import signal
import threading
import time

import numpy as np
from gpu_reference import assert_equal
from gpu_workers import CALL_SECONDS, results
from support.workers import until

STEPS_AFTER_EACH_CHANGE = 5
WHOLE = ("all_reduce", "reduce", "broadcast")
IN_BLOCKS = ("all_gather", "gather", "reduce_scatter", "scatter", "all_to_all")


class Calls:
    """All ranks of a group draw the same numbers from `chance`."""

    def __init__(self, comm, chance):
        self.comm, self.chance, self.own = comm, chance, random.Random()
        self.checks = []  # Each has a name, an output and what that must hold.

    def draw(self):
        self.dtype = np.dtype(self.chance.choice(["u1", "i2", "f2", "i4", "f4", "f8"]))
        self.longest = self.chance.choice([1, 7, 1000, 8191, 40_000, 150_000])
        self.salt = self.chance.randrange(1000)

    def data(self, length, *keys):
        start = self.salt + 31 * sum(keys) + 7 * keys[0]
        return (np.arange(start, start + length) % 251 % 41).astype(self.dtype)

    def place(self, array, may_be_strided=True):
        """Contiguous, unaligned or strided, as each rank likes."""
        import cupy

        start, stride = self.own.choice([(0, 1), (0, 1), (1, 1), (0, 1 + may_be_strided)])
        wide = np.zeros(start + stride * array.size + 1, array.dtype)
        wide[start:-1:stride] = array
        return cupy.asarray(wide)[start:-1:stride]

    def expect(self, name, expected, out=None):
        out = self.place(np.zeros_like(expected)) if out is None else out
        self.checks.append((name, out, expected))
        return out

    def lengths(self):
        choices = 0, self.longest, self.chance.randint(0, self.longest)
        return [self.chance.choice(choices) for _ in range(self.comm.size)]

    def collective(self):
        self.draw()
        comm, chance, ranks = self.comm, self.chance, range(self.comm.size)
        name, root, rank = chance.choice(WHOLE + IN_BLOCKS), chance.choice(ranks), comm.rank
        op, combine = chance.choice([("sum", np.add)] * 3 + [("max", np.maximum)])
        counts = self.lengths() if name in IN_BLOCKS and chance.random() < 0.5 else None
        how = {"root": root} if name in ("reduce", "broadcast", "gather", "scatter") else {}
        how |= {"op": op} if "reduce" in name else {}
        rows = counts or [self.longest] * (comm.size if name in IN_BLOCKS else 1)
        xs = [self.data(sum(rows), each) for each in ranks]
        result = combine.reduce(xs, dtype=self.dtype) if "reduce" in name else xs[root]
        blocks, x = [np.split(each, np.cumsum(rows)[:-1]) for each in xs], xs[rank]
        if name == "all_to_all":
            table = [self.lengths() if counts else rows for _ in ranks]
            x = np.concatenate([self.data(table[rank][to], rank, to) for to in ranks])
            result = np.concatenate([self.data(table[by][rank], by, rank) for by in ranks])
            if counts:
                how = {"send_counts": table[rank], "recv_counts": [row[rank] for row in table]}
        elif "gather" in name:
            x, result = blocks[rank][rank], np.concatenate([blocks[by][by] for by in ranks])
        elif "scatter" in name:
            result = np.split(result, np.cumsum(rows)[:-1])[rank]
        if name in IN_BLOCKS and name != "all_to_all":
            how["counts"] = counts
        first = sum(rows[:rank]) if name in IN_BLOCKS else 0
        own_block, out = slice(first, first + min(x.size, result.size)), None
        has_output = rank == root or name not in ("reduce", "gather")
        if not has_output or name == "all_to_all" or self.own.random() < 0.5:
            x = self.place(x)
        elif name in WHOLE:
            x = out = self.place(x)
        elif "scatter" in name:
            x = self.place(x, may_be_strided=False)
            out = x[own_block]
        else:
            out = np.zeros_like(result)
            out[own_block] = x
            out = self.place(out, may_be_strided=False)
            x = out[own_block]
        if has_output:
            how["out"] = self.expect(name, result, out)
        self.call(name, x, how, is_in_place=out is not None)

    def call(self, name, x, how, is_in_place):
        getattr(self.comm, name)(x, **how)

    def messages(self):
        self.draw()
        comm, shift = self.comm, self.chance.randrange(1, self.comm.size)
        source, length = (comm.rank - shift) % comm.size, self.longest * self.chance.choice([1, 9])
        with comm.batch():
            comm.send(self.place(self.data(length, comm.rank)), (comm.rank + shift) % comm.size)
            comm.recv(self.expect("recv", self.data(length, source)), source)


def train(comm, prepare, seed, folder, fault, sizes):
    """It ends once the group has had those sizes. Returns the state, and the steps' count.

    In each generation, `prepare(comm, seed)` gives a function that makes a step's calls by
    `chance`, and returns their checks.
    """
    import cupy

    weights, seen, made = cupy.zeros(3, np.int64), np.zeros(8, np.int64), {}
    for step in comm.steps(1_000_000, state={"weights": weights, "seen": seen}):
        with step:
            if comm.generation not in made:
                made = {comm.generation: prepare(comm, seed)}
            if fault and step.index == STEPS_AFTER_EACH_CHANGE:
                threading.Timer(random.random() / 4, os.kill, (os.getpid(), fault)).start()
                fault = None
            checks = made[comm.generation](random.Random(f"{seed} {step.index}"))
            total = comm.all_reduce(cupy.asarray(np.full(3, len(range(11)[step.share(11)]))))
            if seen[0] == len(sizes) - 1 and seen[1] >= STEPS_AFTER_EACH_CHANGE:
                step.stop()
        if step.committed:
            for name, out, expected in checks:
                assert_equal(out.get(), expected, f"{name} in step {step.index}")
            weights += total
            seen[1] += 1
            if comm.size != sizes[seen[0]]:
                seen[:2] = seen[0] + 1, 0
                (folder / f"size-{comm.size}").touch()
    return weights.get().tolist(), step.index + 1


def lose_and_regain_a_rank(size, start, replace, prepare, seed, folder):
    """`start(rank, *work)` starts a first member, and `replace(rank, *work)` its replacement."""
    chance, fault = random.Random(f"{seed} fault"), (signal.SIGKILL, signal.SIGSTOP)[seed % 2]
    lost, sizes, work = chance.randrange(size), [size, size - 1, size], (train, prepare, seed)
    workers = [start(rank, *work, folder, fault * (rank == lost), sizes) for rank in range(size)]

    def have_gone_on():
        survivors = workers[:lost] + workers[lost + 1 :]
        assert not results([each for each in survivors if each.has_ended()])
        return (folder / f"size-{size - 1}").exists()

    until(have_gone_on, "the survivors' next step", 4 * CALL_SECONDS)
    if fault == signal.SIGSTOP:
        time.sleep(chance.random() / 4)
        workers[lost].resume()
    else:
        workers[lost] = replace(lost, *work, folder, None, sizes)
    outcomes = results(workers)
    steps = outcomes[0][1]
    assert outcomes == [([11 * steps] * 3, steps)] * size
