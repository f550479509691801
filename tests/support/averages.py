"""Averages of narrow floats at both ends of their range, against float64."""

import ml_dtypes
import numpy as np

from support.dtypes import NARROW_FLOATS

NARROW = sorted(NARROW_FLOATS, key=str)
RANDOM_ROWS = 200


def contributions(dtype, size):
    """A column for each rank. The first rows are the same on all."""
    info, random = ml_dtypes.finfo(dtype), np.random.default_rng(size)
    largest, least, shape = float(info.max), float(info.smallest_subnormal), (RANDOM_ROWS, size)
    rows = [
        np.outer([largest, -largest, least, -least], np.ones(size)),
        [np.where(np.arange(size) < size // 2, largest, -largest)],
        [np.where(np.arange(size) < 2, 0, least)],
        random.uniform(0.5, 1, shape) * largest,
        random.uniform(-1, 1, shape) * largest,
        random.integers(-8, 9, shape) * least,
        random.integers(1, 4, shape) * least,
    ]
    return np.concatenate(rows).astype(dtype)


def assert_near(found, parts, ulps, what):
    """Within that many last places of the mean magnitude, and positive if all parts are."""
    info, wide, found = ml_dtypes.finfo(parts.dtype), parts.astype(float), found.astype(float)
    magnitude = np.maximum(abs(wide).mean(1), float(info.smallest_normal))
    errors = abs(found - wide.mean(1)) / (2 ** np.floor(np.log2(magnitude)) * float(info.eps))
    worst = np.argmax(errors)
    assert errors[worst] <= ulps, f"{what}: {found[worst]} from {wide[worst]}"
    assert found[(wide > 0).all(1)].all(), f"{what}: a small value was lost"


def check_averages(comm, ulps, repeats=(1,), place=np.array, fetch=np.asarray, dtypes=NARROW):
    """Every reducing collective. `place` and `fetch` move arrays to their device and back."""
    rank, size = comm.rank, comm.size
    for dtype in dtypes:
        for count in repeats:
            parts = np.tile(contributions(dtype, size), (count * size, 1))
            own, what = np.ascontiguousarray(parts[:, rank]), f"{len(parts)} of {dtype}"
            comm.all_reduce(place(own))  # Its plan must not serve the average.
            found = fetch(comm.all_reduce(place(own), op="avg"))
            assert_near(found, parts, ulps, f"all_reduce, {what}")
            first = fetch(comm.broadcast(place(found)))
            assert first.tobytes() == found.tobytes(), f"ranks differ, {what}"
            comm.reduce(x := place(own), op="avg", root=size - 1)
            if rank == size - 1:
                assert_near(fetch(x), parts, ulps, f"reduce, {what}")
            else:
                assert fetch(x).tobytes() == own.tobytes()
            uneven = np.diff(len(parts) * np.arange(size + 1) ** 2 // size**2)
            for counts in (np.full(size, len(parts) // size), uneven):
                block = np.split(parts, np.cumsum(counts)[:-1])[rank]
                out = place(np.zeros(len(block), dtype))
                comm.reduce_scatter(place(own), out, "avg", counts.tolist())
                assert_near(fetch(out), block, ulps, f"reduce_scatter, {what}")
