"""What the GPU's results are compared with. It computes with NumPy alone."""

import functools

import ml_dtypes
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
        if op == "avg" and dtype in NARROW_FLOATS:
            return averaged(parts, [1] * len(parts), len(parts))
        total = functools.reduce(OPERATIONS[op], [part.astype(wide) for part in parts])
        if op == "avg":
            total = (np.divide if is_float(dtype) else np.floor_divide)(
                total, wide.type(len(parts))
            )
        return total.astype(dtype)


def averaged(parts, factors, divisor):
    """Of narrow floats. They are scaled down first, or a sum of bf16 could overflow fp32."""
    scale, largest = np.float32(2**-8), np.float32(ml_dtypes.finfo(parts[0].dtype).max)
    with np.errstate(all="ignore"):
        terms = [p.astype(np.float32) * (f * scale) for p, f in zip(parts, factors, strict=True)]
        total = functools.reduce(np.add, terms)
        mean = total / (divisor * scale)
        return np.where(np.isinf(total), mean, mean.clip(-largest, largest)).astype(parts[0].dtype)


def to_gpu(array):
    """CuPy has no fp8, so the bytes travel under the type's name."""
    import cupy

    raw = cupy.asarray(array.reshape(-1).view(np.uint8))
    return cupy.ndarray(array.shape, array.dtype, raw.data)


def to_host(array):
    import cupy

    raw = cupy.ndarray((array.nbytes,), np.uint8, array.data)
    return raw.get().view(array.dtype).reshape(array.shape)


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
