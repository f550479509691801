"""Random calls on random hosts, with buffers so small that each takes many rounds."""

import random
from unittest import mock

import numpy as np
import pytest
from schedule_runner import Rank, run

from elastic_comm.core import validate
from elastic_comm.core.calls import Collective
from elastic_comm.cuda.internode import collectives, sizes
from elastic_comm.cuda.internode.builder import Mode
from elastic_comm.cuda.internode.call_writer import Layout
from elastic_comm.cuda.internode.domains import P2PDomains
from elastic_comm.cuda.internode.schedule import STEPS_MAX

COLLECTIVES = [each for each in Collective if each.name not in ("BARRIER", "SEND", "RECV")]


def calls_and_results(chance, collective, size):
    """Each rank's call, with what its output must then hold."""
    root, longest = chance.randrange(size), chance.choice([1, 64, 700, 20_000 // size])
    is_uneven, in_place = chance.random() < 0.5, chance.random() < 0.5
    values = np.random.default_rng(chance.getrandbits(32))

    def lengths():
        choices = (0, longest, longest, chance.randint(0, longest), max(longest - 64, 0))
        return [chance.choice(choices) if is_uneven else longest for _ in range(size)]

    def data(length):
        return values.integers(0, 1000, length, np.int32)

    rows, places = lengths(), [validate.Place(rank, size) for rank in range(size)]
    own = [slice(sum(rows[:rank]), sum(rows[: rank + 1])) for rank in range(size)]
    if collective is Collective.ALL_TO_ALL:
        table = [lengths() for _ in places]
        blocks = [list(map(data, row)) for row in table]
        for place, sent, column in zip(places, table, zip(*blocks, strict=True), strict=True):
            counts = (sent, list(map(len, column))) if is_uneven else (None, None)
            x = np.concatenate(blocks[place.rank])
            yield validate.all_to_all(place, x, None, *counts), np.concatenate(column)
        return
    xs = [data(sum(rows)) for _ in places]
    result = xs[root].copy() if collective.name in ("BROADCAST", "SCATTER") else sum(xs)
    joined = np.concatenate([x[part] for x, part in zip(xs, own, strict=True)])
    for place, x, part in zip(places, xs, own, strict=True):
        if collective in (Collective.ALL_GATHER, Collective.GATHER):
            out = x if in_place else None
            yield validate.join(collective, place, x[part], out, root, rows), joined
        elif collective in (Collective.REDUCE_SCATTER, Collective.SCATTER):
            out = x[part] if in_place else None
            yield validate.cut(collective, place, x, out, "sum", root, rows), result[part]
        else:
            out = None if in_place else np.empty_like(x)
            yield validate.whole(collective, place, x, out, "sum", root), result


def check(seed):
    chance = random.Random(seed)
    widest, count = chance.choice([(1, 20), (2, 9), (3, 5), (5, 3)])
    hosts = [h for h in range(chance.randint(2, count)) for _ in range(chance.randint(1, widest))]
    chance.shuffle(hosts)
    domains, collective = P2PDomains.of(hosts), chance.choice(COLLECTIVES)
    capacity = sizes.Capacity(*[len(hosts) * chance.choice([8, 24]) << 10] * 2)
    work = [np.full(capacity.work, 0x55, np.uint8) for _ in hosts]
    cases, ranks = list(calls_and_results(chance, collective, len(hosts))), []
    with mock.patch.multiple(
        sizes,
        TEAM_MAX=chance.choice([3, 4, 8]),
        PIECE_BYTES_MIN=256,
        ONE_SHOT_BYTES_MAX=chance.choice([0, 1 << 30]),
    ):
        for rank, (call, _) in enumerate(cases):
            is_staged, is_resident = chance.choice([(True, False), (False, True), (False, False)])
            mode = Mode(is_staged, is_resident, chance.random() < 0.3, 32, chance.random() < 0.3)
            layout = Layout(rank, domains, capacity)
            schedule = collectives.schedule(layout, call.signature, call.lengths, mode)
            assert len(schedule.steps) <= STEPS_MAX
            areas = [view and view.source.view(np.uint8) for view in (call.input, call.output)]
            areas += [np.full(capacity.network, 0x55, np.uint8), work[rank]]
            areas += [work[each] for each in domains.around(rank)]
            ranks.append(Rank(schedule, areas, has_one_queue=chance.random() < 0.5))
    run(ranks, chance)
    for call, expected in cases:
        if call.output:
            assert np.array_equal(call.result, expected)


@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 4000), marks=pytest.mark.soak)], ids=["few", "many"]
)
def test_any_order_that_a_schedule_allows_ends_with_the_right_result(seeds):
    for seed in seeds:
        try:
            check(seed)
        except Exception as problem:
            problem.add_note(f"with seed {seed}")
            raise
