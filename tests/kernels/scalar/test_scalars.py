import itertools

import ml_dtypes
import numpy as np
import pytest
import scipy.special
from machines import check, integers

import fusewright as fw
from fusewright import ops

EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -3.5, 1e-42, 1e-30, 88.5, -100.0, 1e9, 3e38, -3e38, np.inf, -np.inf, np.nan]
FUNCTIONS = {
    "exp": np.exp, "expm1": np.expm1, "log": np.log, "log1p": np.log1p, "tanh": np.tanh, "erf": scipy.special.erf,
    "sigmoid": scipy.special.expit, "sin": np.sin, "cos": np.cos, "atan": np.arctan, "tan": np.tan, "asin": np.arcsin,
    "acos": np.arccos, "sinh": np.sinh, "cosh": np.cosh, "asinh": np.arcsinh, "acosh": np.arccosh, "atanh": np.arctanh,
}  # fmt: skip
NARROW = [
    np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2,
    ml_dtypes.float8_e5m2fnuz, ml_dtypes.float4_e2m1fn,
]  # fmt: skip


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_accurate_everywhere(name):
    magnitudes = np.concatenate([np.geomspace(1e-40, 1e38, 4000), np.linspace(0, 110, 40000), np.linspace(0, 2, 9000)])
    x = np.concatenate([magnitudes, -magnitudes, EDGES]).astype(np.float32)
    value = ops.input("x", x.shape)
    with np.errstate(all="ignore"):
        exact = FUNCTIONS[name](x.astype(np.float64)).astype(np.float32)
    result = fw.compile(fw.Graph([value], getattr(ops, name)(value)))(x)
    np.testing.assert_allclose(result, exact, rtol=6e-7, atol=1e-10 if name in ("sin", "cos", "tan") else 2e-38)


def _all_pairs(values, dtype):
    return [np.array(column, dtype) for column in zip(*itertools.product(values, repeat=2), strict=True)]


def test_powers_and_remainders_are_those_of_c():
    random = np.random.default_rng(0)
    x, y = _all_pairs([*EDGES, 2.0, -3.0, 16777217.0], np.float32)
    sizes = np.exp(random.uniform(-1, 1, 40_000) * random.choice([1e-3, 1, 80], 40_000))
    exponents = random.uniform(-100, 90, len(sizes)) / np.log(sizes)
    x = np.concatenate([x, sizes, -sizes, sizes]).astype(np.float32)
    y = np.concatenate([y, exponents, np.rint(exponents), sizes / random.uniform(1, 1e6, len(sizes))]).astype(
        np.float32
    )
    inputs = [ops.input(name, x.shape) for name in "xy"]
    power, remainder = fw.compile(fw.Graph(inputs, [ops.power(*inputs), ops.remainder(*inputs)]))(x, y)
    with np.errstate(all="ignore"):
        exact = np.power(x, y, dtype=np.float64).astype(np.float32)
        np.testing.assert_array_equal(remainder, np.fmod(x, y))
    np.testing.assert_allclose(power, exact, rtol=6e-7, atol=2e-38)
    np.testing.assert_array_equal(np.signbit(power)[exact == 0], np.signbit(exact)[exact == 0])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float_edges(dtype):
    operations = [
        ops.maximum,
        ops.minimum,
        ops.remainder,
        ops.modulo,
        ops.less,
        ops.equal,
        lambda x, y: ops.sign(x),
        lambda x, y: ops.round(x),
    ]
    check(lambda x, y: [operation(x, y) for operation in operations], *_all_pairs(EDGES, dtype), tolerance=0)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64, np.uint64])
def test_integer_edges_neither_trap_nor_differ(dtype):
    limits = np.iinfo(dtype)
    values = [value for value in (limits.min, -7, -1, 0, 1, 2, 7, 64, limits.max) if value >= limits.min]
    operations = [
        ops.divide,
        ops.remainder,
        ops.modulo,
        ops.power,
        ops.shift_left,
        ops.shift_right,
        ops.maximum,
        ops.less,
    ]
    check(
        lambda x, y: [operation(x, y) for operation in operations] + [ops.absolute(x), ops.sign(x)],
        *_all_pairs(values, dtype),
    )


def test_casts_to_integers_saturate():
    x = np.array([*EDGES, 127.9, -128.9, 2**31, -(2**31), 2**63, 2**32 - 256, 7.9], np.float32)
    targets = [
        np.int8,
        np.uint8,
        np.int16,
        np.int32,
        np.uint32,
        np.int64,
        np.uint64,
        np.bool_,
        ml_dtypes.int4,
        ml_dtypes.uint2,
    ]
    check(lambda x: [ops.cast(x, dtype=dtype) for dtype in targets], x)


@pytest.mark.parametrize("dtype", NARROW)
def test_narrow_floats_round_as_their_definition_says(dtype):
    codes = np.arange(2 ** ml_dtypes.finfo(dtype).bits).astype(f"u{np.dtype(dtype).itemsize}").view(dtype)
    (numbers,) = check(lambda x: ops.cast(x, dtype=np.float32), codes, tolerance=0)
    finite = np.sort(numbers[np.isfinite(numbers)]).astype(np.float64)
    ties = ((finite[1:] + finite[:-1]) / 2).astype(np.float32)
    x = np.concatenate([numbers, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), np.array(EDGES, np.float32)])
    check(lambda x: ops.cast(x, dtype=dtype), x, tolerance=0)


def test_int64_keeps_all_bits():
    check(
        lambda x, y: [x + y, x * y, ops.cast(x, dtype=np.int32)], integers(np.int64, 19), integers(np.int64, 19, seed=1)
    )
