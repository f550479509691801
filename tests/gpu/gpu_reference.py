"""What the GPU's results are compared with. It uses NumPy alone."""

import functools

import numpy as np
from support.dtypes import NARROW_FLOATS

OPERATIONS = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}


def is_float(dtype):
    return "float" in np.dtype(dtype).name


def contribution(dtype, elements, rank, seed=0):
    """Any bits at all, so NaNs, infinities and subnormals too, among ordinary numbers."""
    dtype, random = np.dtype(dtype), np.random.default_rng([rank, seed])
    if dtype == np.bool_:
        return random.random(elements) < 0.5
    values = np.frombuffer(bytearray(random.bytes(elements * dtype.itemsize)), dtype)
    if is_float(dtype):
        values[::2] = random.standard_normal(len(values[::2]), np.float32).astype(dtype)
        lowest_subnormals = values.view(f"u{dtype.itemsize}")[1::16]
        lowest_subnormals %= 5
    return values


def reduced(parts, op="sum"):
    """In rank order, and for narrow floats in fp32."""
    dtype = parts[0].dtype
    wide = np.dtype(np.float32) if dtype in NARROW_FLOATS else dtype
    with np.errstate(all="ignore"):
        total = functools.reduce(OPERATIONS[op], [part.astype(wide) for part in parts])
        if op == "avg":
            total = (np.divide if is_float(dtype) else np.floor_divide)(
                total, wide.type(len(parts))
            )
        return total.astype(dtype)


def assert_equal(found, expected, what=""):
    """Exactly, though one NaN is as good as another."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), what
    with np.errstate(all="ignore"):
        wrong = (found != expected) & ((found == found) | (expected == expected))
    assert not wrong.any(), (
        f"{what}: {wrong.sum()} of {wrong.size} differ, from {np.argwhere(wrong)[0]} on: "
        f"{found[wrong][:4]} instead of {expected[wrong][:4]}"
    )


def total_of(comm, x):
    import cupy

    return comm.all_reduce(x, out=cupy.empty_like(x), blocking=False).wait().get()


def ones(comm, elements=1000):
    """Also sets the generation up, after which a call no longer waits for peers on the host."""
    import cupy

    x = cupy.asarray(np.ones(elements, np.float32))
    assert_equal(total_of(comm, x), np.full(elements, comm.size, np.float32))
    return x
