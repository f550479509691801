"""The engine's reductions against NumPy, bit for bit, on each instruction set of this CPU."""

import ctypes
import ctypes.util
import functools
import platform

import ml_dtypes
import numpy as np
import pytest
from support.dtypes import DTYPE_CODES, DTYPES, NARROW_FLOATS

from elastic_comm.core import _engine
from elastic_comm.core.calls import Reduction

UFUNCS = {
    Reduction.SUM: np.add,
    Reduction.PROD: np.multiply,
    Reduction.MIN: np.minimum,
    Reduction.MAX: np.maximum,
    Reduction.AVG: np.add,
}
FLOATS = [dtype for dtype in DTYPES if "float" in dtype.name]
BELOW_ANY_VECTOR = 15  # Bytes. So short a call runs element by element.


def available_instruction_sets():
    best = _engine.instruction_set()
    names = [name for name in ("avx512", "avx2", "baseline") if _engine.use_instruction_set(name)]
    _engine.use_instruction_set(best)
    return names


@pytest.fixture(autouse=True)
def _quiet_numpy():
    with np.errstate(all="ignore"):
        yield


@pytest.fixture(params=available_instruction_sets())
def instruction_set(request):
    best = _engine.instruction_set()
    _engine.use_instruction_set(request.param)
    assert _engine.instruction_set() == request.param
    yield
    _engine.use_instruction_set(best)


def bits(array):
    return array.view(f"u{array.itemsize}")


def reduce(sources, reduction, divisor=1, target=None):
    target = np.empty_like(sources[0]) if target is None else target
    addresses = [source.ctypes.data for source in sources]
    code = DTYPE_CODES[target.dtype]
    _engine.reduce(target.ctypes.data, addresses, target.size, code, int(reduction), divisor)
    return target


def expected(sources, reduction, divisor=1):
    dtype = sources[0].dtype
    if dtype not in FLOATS:
        result = functools.reduce(UFUNCS[reduction], sources)
        return result if divisor == 1 else (result.astype(object) // divisor).astype(dtype)
    wide = [source.astype(np.float32 if dtype in NARROW_FLOATS else dtype) for source in sources]
    result = functools.reduce(UFUNCS[reduction], wide) / wide[0].dtype.type(divisor)
    if reduction in (Reduction.MIN, Reduction.MAX):  # NumPy leaves the sign of a zero open.
        signs = np.signbit(wide)
        negative = signs.any(axis=0) if reduction is Reduction.MIN else signs.all(axis=0)
        result = np.copysign(result, np.where(negative, -1, 1).astype(result.dtype))
    result = result.astype(dtype)
    result[np.isnan(result)] = np.nan
    return result


def assert_right(sources, reduction, divisor=1, target=None):
    wanted = expected(sources, reduction, divisor)
    got = reduce(sources, reduction, divisor, target)
    np.testing.assert_array_equal(bits(got), bits(wanted), err_msg=reduction.name)


def corners(dtype):
    if dtype in FLOATS:
        info = ml_dtypes.finfo(dtype)
        sizes = [0, 1, 3, info.eps, info.max, info.tiny, info.smallest_subnormal, np.inf, np.nan]
        return np.array([sign * float(size) for size in sizes for sign in (1, -1)]).astype(dtype)
    info = np.iinfo(dtype)
    return np.array([0, 1, 2, info.min, info.min + 1, info.max - 1, info.max], dtype)


def samples(dtype, count, seed):
    """Any bits, corner cases, and numbers near enough to each other for their sums to round."""
    rng = np.random.default_rng(seed)
    if dtype == np.bool_:
        return rng.random(count) < 0.5
    values = (rng.random(count) * 9).astype(dtype)
    kind = rng.integers(8, size=count)
    values[kind == 0] = rng.choice(corners(dtype), count)[kind == 0]
    values[kind == 1] = np.frombuffer(rng.bytes(values.nbytes), dtype)[kind == 1]
    return values


def every_value(dtype):
    return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)


def reductions(dtype, sources):
    for reduction in Reduction:
        if reduction is not Reduction.AVG:
            yield reduction, 1
        elif dtype != np.bool_:
            yield reduction, sources


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_type_and_reduction_matches_numpy(instruction_set, dtype):
    for count in (2, 3, 4, 9, 33):
        sources = [samples(dtype, 1021, seed) for seed in range(count)]
        for reduction, divisor in reductions(dtype, count):
            assert_right(sources, reduction, divisor)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_every_pair_of_corner_cases(instruction_set, dtype):
    left, right = (grid.ravel() for grid in np.meshgrid(corners(dtype), corners(dtype)))
    for reduction, divisor in reductions(dtype, 2):
        assert_right([left, right], reduction, divisor)


@pytest.mark.parametrize("dtype", [d for d in DTYPES[1:] if d.itemsize == 1], ids=str)
def test_every_pair_of_8_bit_values(instruction_set, dtype):
    left, right = (grid.ravel() for grid in np.meshgrid(every_value(dtype), every_value(dtype)))
    for reduction, divisor in reductions(dtype, 3):
        assert_right([left, right], reduction, divisor)


@pytest.mark.parametrize("dtype", [d for d in FLOATS if d.itemsize == 2], ids=str)
def test_every_16_bit_float(instruction_set, dtype):
    values = every_value(dtype)
    # Neighbours add up to exact ties, and other distances leave other bits to round away.
    partners = [np.roll(values, distance) for distance in (0, 1, 1025, 5000, 32769)]
    partners += [np.full_like(values, constant) for constant in (0, 0.5, 1)]
    for partner in partners:
        for reduction, divisor in reductions(dtype, 2):
            assert_right([values, partner], reduction, divisor)


@pytest.mark.parametrize("dtype", [d for d in FLOATS if d in NARROW_FLOATS], ids=str)
def test_every_narrow_float_in_calls_shorter_than_a_vector(dtype):
    left = every_value(dtype)
    right, got = np.roll(left, 1), np.empty_like(left)
    step = BELOW_ANY_VECTOR // dtype.itemsize
    for start in range(0, left.size, step):
        piece = slice(start, start + step)
        reduce([left[piece], right[piece]], Reduction.AVG, 2, got[piece])
    np.testing.assert_array_equal(bits(got), bits(expected([left, right], Reduction.AVG, 2)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_length_and_alignment_touches_only_the_target(instruction_set, dtype):
    sources = [samples(dtype, 400, seed) for seed in range(3)]
    wanted = expected(sources, Reduction.SUM).tobytes()
    odd = [np.frombuffer(b"x" + source.tobytes(), dtype, offset=1) for source in sources]
    for length in (*range(70), 127, 128, 129, 255, 256, 257, 321, 400):
        nbytes = length * dtype.itemsize
        memory = np.full(3 + nbytes + 64, 0xA5, np.uint8)
        reduce(odd, Reduction.SUM, target=memory[3 : 3 + nbytes].view(dtype))
        assert memory.tobytes() == b"\xa5" * 3 + wanted[:nbytes] + b"\xa5" * 64


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_target_may_be_any_source(instruction_set, dtype):
    for index in range(3):
        sources = [samples(dtype, 333, seed) for seed in range(3)]
        assert_right(sources, Reduction.SUM, target=sources[index])


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_a_single_source_is_copied_or_divided(instruction_set, dtype):
    source = samples(dtype, 333, seed=0)
    assert reduce([source], Reduction.SUM).tobytes() == source.tobytes()
    for divisor in (2, 3, 7, 300, 70_000, 2**32 - 1):
        assert_right([source], Reduction.AVG, divisor)


def test_any_byte_but_zero_is_true(instruction_set):
    left, right = (np.tile(np.uint8(row), 50).view(bool) for row in ([0, 2, 16, 0], [0, 1, 16, 4]))
    assert bits(reduce([left, right], Reduction.SUM)).tolist() == [0, 1, 1, 1] * 50
    assert bits(reduce([left, right], Reduction.PROD)).tolist() == [0, 1, 1, 0] * 50


def test_narrow_floats_round_once(instruction_set):
    sources = [np.full(99, value, ml_dtypes.bfloat16) for value in (256, 1, 1, 1, 1, 1, 1, 1)]
    assert set(reduce(sources, Reduction.SUM).tolist()) == {264}  # The nearest to 263.


def average(sources, weights, *, is_final):
    target, addresses = np.empty_like(sources[0]), [source.ctypes.data for source in sources]
    code = DTYPE_CODES[target.dtype]
    _engine.average(target.ctypes.data, addresses, weights, target.size, code, is_final)
    return target


@pytest.mark.parametrize("dtype", [d for d in FLOATS if d in NARROW_FLOATS], ids=str)
@pytest.mark.parametrize(
    ("weights", "scales", "final_divisor", "partial_divisor"),
    [((1, 1), (1, 1), 2, 2), ((3, 2), (4, 2), 5, 8), ((1, 1025), (1, 2048), 1026, 2048)],
)
def test_partial_averages_add_up_by_their_weights_and_stay_finite(
    instruction_set, dtype, weights, scales, final_divisor, partial_divisor
):
    values, largest = every_value(dtype), float(ml_dtypes.finfo(dtype).max)
    values = np.append(values, corners(dtype)[8:11])  # For the end of a vector.
    for partner in (values, np.roll(values, 1), np.roll(values, len(values) // 2 + 3)):
        total = values.astype(float) * scales[0] + partner.astype(float) * scales[1]
        # As fp32 rounds it, if that had no largest number.
        fraction, exponent = np.frexp(total)
        total = np.ldexp(fraction.astype(np.float32).astype(float), exponent)
        for is_final, divisor in ((True, final_divisor), (False, partial_divisor)):
            exact = np.where(np.isinf(total), total, np.clip(total / divisor, -largest, largest))
            found = average([values, partner], weights, is_final=is_final)
            wanted = exact.astype(np.float32).astype(dtype)
            np.testing.assert_array_equal(found.astype(float), wanted.astype(float))


def test_the_threads_rounding_mode_is_ignored_and_kept():
    libm = ctypes.CDLL(ctypes.util.find_library("m"))
    towards_zero = {"x86_64": 0xC00, "aarch64": 0xC00000}[platform.machine()]
    sources = [samples(np.dtype(np.float32), 333, seed) for seed in range(3)]
    wanted = expected(sources, Reduction.SUM)
    libm.fesetround(towards_zero)
    try:
        got = reduce(sources, Reduction.SUM)
        numpy_afterwards = expected(sources, Reduction.SUM)
    finally:
        libm.fesetround(0)
    assert got.tobytes() == wanted.tobytes() != numpy_afterwards.tobytes()


def test_an_unknown_instruction_set_is_refused():
    before = _engine.instruction_set()
    assert not _engine.use_instruction_set("mmx")
    assert _engine.instruction_set() == before
