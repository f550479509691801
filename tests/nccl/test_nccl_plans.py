"""Each call's plan, carried out with NumPy by the rules of NCCL's operations."""

import ctypes
import functools
import itertools

import ml_dtypes
import numpy as np
import pytest
from support.averages import assert_near, contributions

from elastic_comm.core import validate
from elastic_comm.core.calls import TYPE_NAMES, Collective, Reduction, Signature, dtype_of
from elastic_comm.cuda.nccl.plans import (
    REDUCTIONS,
    TYPES,
    Conversion,
    Decode,
    Divide,
    Encode,
    Halves,
    NcclPlan,
)

DTYPES = {code: np.dtype(name) for name, code in TYPES.items() if name != "bfloat16"}
NCCLS = {REDUCTIONS[Reduction.SUM]: np.add, REDUCTIONS[Reduction.MAX]: np.fmax}


def at(address, elements, dtype):
    memory = (ctypes.c_char * (elements * dtype.itemsize)).from_address(address)
    return np.frombuffer(memory, dtype)


def run_collective(name, by_rank):
    [(count, code, *rest)] = {arguments[2:] for arguments in by_rank}
    dtype, size = DTYPES[code], len(by_rank)
    readers = [rest[0]] if name == "Broadcast" else range(size)
    length = count * size if name == "ReduceScatter" else count
    inputs = [at(by_rank[rank][0], length, dtype).copy() for rank in readers]
    result = functools.reduce(NCCLS[rest[0]], inputs) if "Reduce" in name else np.hstack(inputs)
    for rank in [rest[1]] if name == "Reduce" else range(size):
        own = np.split(result, size)[rank] if name == "ReduceScatter" else result
        at(by_rank[rank][1], len(own), dtype)[:] = own


def convert(action):
    """As kernels/convert.cu does, for the types of these tests."""
    narrow = dtype_of(action.dtype)
    wire = np.dtype("i4" if narrow.kind == "i" or action.reduction == Reduction.MAX else "f4")
    ends = {Encode: (narrow, wire), Decode: (wire, narrow), Divide: (narrow, narrow)}
    source, target = (
        at(address, action.elements, dtype)
        for address, dtype in zip(action[:2], ends[type(action)], strict=True)
    )
    scale = np.float32(2**-16 if narrow == ml_dtypes.bfloat16 and action.divisor > 1 else 1)
    if narrow == np.float32 and action.reduction == Reduction.MAX:
        bits = source.view(wire)
        target.view(wire)[:] = np.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
    elif isinstance(action, Encode):
        target[:] = source if narrow.kind == "i" else source.astype(wire) * scale
    elif narrow.kind in "iu":
        target[:] = source.astype(narrow) // action.divisor
    else:
        target[:] = source / (action.divisor * scale)


def run(actions_by_rank):
    """Fails where NCCL would hang: on a transfer without a partner, or on calls that differ."""
    queues, mail = [list(actions) for actions in actions_by_rank], {}
    for _ in range(4):
        for queue in queues:
            if queue and isinstance(queue[0], Conversion):
                convert(queue.pop(0))
        if all(queue and queue[0][0][0] not in ("Send", "Recv") for queue in queues):
            for operations in zip(*(queue.pop(0) for queue in queues), strict=True):
                [name] = {name for name, _ in operations}
                run_collective(name, [arguments for _, arguments in operations])
            continue
        for rank, queue in enumerate(queues):
            for name, (address, nbytes, _, peer) in swaps_of(queue):
                if name == "Send":
                    mail.setdefault((rank, peer), []).append(ctypes.string_at(address, nbytes))
            if swaps_of(queue):
                queue[0] = [each for each in queue[0] if each[0] == "Recv"]
                queue[:] = [action for action in queue if action]
        for rank, queue in enumerate(queues):
            awaited = [arguments for name, arguments in swaps_of(queue) if name == "Recv"]
            if (
                awaited
                and len(awaited) == len(queue[0])
                and all(mail.get((a[3], rank)) for a in awaited)
            ):
                for address, nbytes, _, peer in awaited:
                    data = mail[peer, rank].pop(0)
                    assert len(data) == nbytes
                    ctypes.memmove(address, data, nbytes)
                queue.pop(0)
    assert not any(queues) and not any(mail.values())


def swaps_of(queue):
    is_swap = queue and isinstance(queue[0], list) and queue[0][0][0] in ("Send", "Recv")
    return queue[0] if is_swap else []


def results_of(make_call, size):
    places = [validate.Place(rank, size) for rank in range(size)]
    calls, actions, spares = [make_call(place) for place in places], [], []
    for call, place in zip(calls, places, strict=True):
        plan = NcclPlan(call.signature, call.lengths, place)
        spares.append(np.zeros(plan.spare_bytes + 8, np.uint8))
        addresses = (view.address if view else 0 for view in (call.input, call.output))
        actions.append(plan.actions(*addresses, spares[-1].ctypes.data))
    run(actions)
    assert not any(spare[-8:].any() for spare in spares)
    return [call.result for call in calls]


@pytest.mark.parametrize("rows", [(4,), (2, 2, 2), (0, 0), (5, 0, 1), (0, 1, 0, 0)], ids=str)
@pytest.mark.parametrize("dtype", ["f4", "i2", "i8"])
def test_every_call_gives_what_numpy_does(dtype, rows):
    size, root, cuts = len(rows), len(rows) - 1, np.cumsum(rows)[:-1]
    parts = np.random.default_rng(0).integers(-99, 99, (size, sum(rows), 3)).astype(dtype)
    blocks = [np.split(part, cuts) for part in parts]
    joined = np.concatenate([blocks[rank][rank] for rank in range(size)])

    def check(make_call, expected):
        for found, wanted in zip(results_of(make_call, size), expected, strict=True):
            np.testing.assert_array_equal(found, wanted, strict=True)

    def whole(collective, op="sum"):
        return lambda p: validate.whole(collective, p, parts[p.rank].copy(), None, op, root)

    def join(collective, in_place):
        def make_call(place):
            out = parts[place.rank].copy()
            own = np.split(out if in_place else parts[place.rank], cuts)[place.rank]
            return validate.join(collective, place, own, out, root, rows)

        return make_call

    def cut(collective, op="sum"):
        return lambda p: validate.cut(collective, p, parts[p.rank], None, op, root, rows)

    check(whole(Collective.BROADCAST), [parts[root]] * size)
    for in_place in (False, True):
        check(join(Collective.ALL_GATHER, in_place), [joined] * size)
        check(join(Collective.GATHER, in_place), [None] * root + [joined])
    check(cut(Collective.SCATTER), blocks[root])
    for counts in [rows, None][: 1 + (len(set(rows)) == 1)]:
        check(
            lambda p, c=counts: validate.all_to_all(
                p, parts[p.rank], None, c, c and [c[p.rank]] * size
            ),
            [np.concatenate(column) for column in zip(*blocks, strict=True)],
        )
    if dtype == "f4":
        parts[0, :1] = np.nan
    total = parts.sum(0, dtype=dtype)
    average = total / size if dtype == "f4" else total // size
    for op, result in (("sum", total), ("avg", average), ("max", parts.max(0))):
        check(whole(Collective.ALL_REDUCE, op), itertools.repeat(result, size))
        check(whole(Collective.REDUCE, op), [None] * root + [result])
        check(cut(Collective.REDUCE_SCATTER, op), np.split(result, cuts))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_an_average_of_narrow_floats_neither_overflows_nor_vanishes(dtype):
    parts = contributions(np.dtype(dtype), 3)[:600]

    def whole(collective):
        return lambda p: validate.whole(collective, p, parts[:, p.rank].copy(), None, "avg", 1)

    def cut(counts):
        scatter = Collective.REDUCE_SCATTER
        return lambda p: validate.cut(scatter, p, parts[:, p.rank].copy(), None, "avg", 0, counts)

    for found in [
        *results_of(whole(Collective.ALL_REDUCE), 3),
        results_of(whole(Collective.REDUCE), 3)[1],
        *(np.concatenate(results_of(cut(counts), 3)) for counts in (None, (7, 0, 593))),
    ]:
        assert_near(found, parts, 0.5, "through NCCL")


def operations_of(name, op, halves=Halves.AVERAGES_IN_FP32):
    signature = Signature(Collective.ALL_REDUCE, TYPE_NAMES.index(name), op, elements=2000)
    actions = NcclPlan(signature, (), validate.Place(5, 1024), halves).actions(1, 2, 3)
    return [each for action in actions if isinstance(action, list) for each in action]


def test_every_reduction_is_one_call_however_many_ranks_there_are():
    for name, op in itertools.product(TYPE_NAMES, Reduction):
        [(function, (_, _, elements, code, _))] = operations_of(name, op)
        assert (function, elements) == ("AllReduce", 2000)
        if "float" in name and op in (Reduction.MIN, Reduction.MAX):
            assert DTYPES[code].kind == "i"


@pytest.mark.parametrize(
    ("halves", "summed_in", "averaged"),
    [
        (Halves.ALL_IN_FP32, "float32", ("float32", Reduction.SUM)),
        (Halves.AVERAGES_IN_FP32, "bfloat16", ("float32", Reduction.SUM)),
        (Halves.NONE_IN_FP32, "bfloat16", ("bfloat16", Reduction.AVG)),
    ],
)
def test_the_type_in_which_halves_are_summed(halves, summed_in, averaged):
    [(_, total)], [(_, mean)], [(_, of_fp32)] = (
        operations_of(name, op, halves)
        for name, op in (
            ("bfloat16", Reduction.SUM),
            ("bfloat16", Reduction.AVG),
            ("float32", Reduction.AVG),
        )
    )
    assert total[3] == TYPES[summed_in]
    assert mean[3:] == (TYPES[averaged[0]], REDUCTIONS[averaged[1]])
    assert of_fp32[4] == REDUCTIONS[Reduction.SUM]
