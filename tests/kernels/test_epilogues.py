"""Rescaling in float32 gives exactly the integers of the interpreter, which does it in 64 bits."""

import itertools

import numpy as np
import pytest
from machines import MACHINES, check, integers
from support import normal, run, saturated

import fusewright as fw
from fusewright import ops
from fusewright.kernels.scalar.rounding import fused, fuses, limited
from fusewright.lower import lower
from fusewright.lower.qdq.conversion import integer_arithmetic
from fusewright.machine import host
from fusewright.ops.fixed_point import every_byte, look_up, rescale
from fusewright.ops.quantisation import Quantisation
from fusewright.targets.cpu import compile_for

needs_fusing = pytest.mark.skipif(not fuses(host()), reason="the machine has no fused multiply-add")


def lowered_ops(function, array):
    x = ops.input("x", array.shape, array.dtype)
    return {node.op.name for step in lower(fw.Graph([x], function(x)), MACHINES["avx2"]).steps for node in step.nodes}


@needs_fusing
@pytest.mark.parametrize("widened", [None, "i2", "f4"])
@pytest.mark.parametrize(("dtype", "zero", "low"), [("i1", -128, None), ("i1", 5, None), ("u1", 255, 3), ("u1", 9, 9)])
def test_around_every_threshold(dtype, zero, low, widened):
    factors = np.float32([*0.5 ** np.random.default_rng(0).uniform(4, 15, 61), 2**-4, 2**-10, 3 * 2**-12])
    thresholds = np.rint((np.arange(-260, 260) + 0.5)[:, None] / factors)
    sums = np.concatenate([*(thresholds + step for step in range(-2, 3)), [[-(2**24) - 1] * 64, [2**24 + 1] * 64]])
    halves = np.stack(np.divmod(sums, 1024)).astype(np.int16)

    def requantized(halves):
        high, rest = (ops.cast(ops.slice_axis(halves, 0, part, part + 1), dtype=np.int32) for part in (0, 1))
        steps = saturated(rescale(high * 1024 + rest, factors, "exact"), dtype, zero, low)
        return ops.cast(ops.cast(steps, dtype=np.int32) - 7, dtype=widened) if widened else steps

    assert "fused" in lowered_ops(requantized, halves)
    check(requantized, halves, tolerance=0)


def test_sums_that_float32_cannot_hold_are_rescaled_in_integers():
    x = ((np.arange(100, 127) * 2 + 1) * 2**21 + np.array([[-1], [0], [1]])).astype(np.int32)
    (got,) = check(lambda x: saturated(rescale(x, 2.0**-22, "exact"), np.int8), x, tolerance=0)
    np.testing.assert_array_equal(got, np.rint(x / 2**22))


@pytest.mark.parametrize(("source", "result"), [(1, 6), (0.1, 0.6), (0.5, 7)])
def test_true_halves_go_to_the_even_neighbour(source, result):
    x, steps = ops.input("x", [80], np.int8), np.arange(-40, 40, dtype=np.int8)
    doubled = ops.dequantize(x, np.float32(source)) + ops.dequantize(np.zeros(80, np.int8), np.float32(source))
    graph = fw.Graph([x], ops.quantize(doubled, np.float32(result), np.int8(0)))
    np.testing.assert_array_equal(run(graph, {"x": steps}, "cpu")[0], np.rint(steps / round(result / source)))


@needs_fusing
@pytest.mark.parametrize("dtype", ["i1", "u1"])
def test_hard_swish_tables_become_arithmetic(dtype):
    random, limits, x = np.random.default_rng(0), np.iinfo(dtype), np.arange(-1200, 1200, dtype=np.int16)
    layers = []
    for scale, narrower in zip(np.geomspace(0.01, 0.7, 12), [1, 0.8, 1.3] * 4, strict=True):
        zero = int(random.integers(60, 200)) + limits.min
        reals = (every_byte(dtype).astype(int) - zero) * scale
        reals *= np.clip(reals / 6 + 0.5, 0, 1)
        step = np.ptp(reals) / 255 * narrower
        table = np.clip(np.rint(reals / step) - np.rint(reals.min() / step) + limits.min, limits.min, limits.max)
        layers.append((zero, table.astype(dtype)))

    def swish(x):
        sums = ops.cast(x, dtype=np.int32)
        steps = (saturated(rescale(sums, 0.25, "exact"), dtype, zero) for zero, _ in layers * 2)
        results = [look_up(table, item) for item, (_, table) in zip(steps, layers * 2, strict=True)]
        return [*results[::2], *(ops.cast(item, dtype=np.int32) for item in results[1::2])]

    assert "tabulated" not in lowered_ops(swish, x)
    check(swish, x, tolerance=0)


def test_other_tables_stay_tables():
    table, x = np.sort(integers(np.int8, 256)), np.arange(-600, 600, dtype=np.int16)

    def layer(x):
        return look_up(table, saturated(rescale(ops.cast(x, dtype=np.int32), 0.25, "exact"), np.int8))

    assert "tabulated" in lowered_ops(layer, x)
    check(layer, x, tolerance=0)


def random_network(seed):
    random = np.random.default_rng(seed)
    x = y = ops.input("x", ["batch" if seed % 2 else 1, 3, *random.integers(9, 24, 2).tolist()])

    def conv(x, count, taps, stride=1, groups=1):
        weights = normal(count, x.shape[1] // groups, taps, taps, seed=seed) / taps / (x.shape[1] / groups) ** 0.5
        return ops.conv(x, weights, normal(count), strides=stride, low=taps // 2, high=taps // 2, groups=groups)

    def activated(x):
        functions = [
            ops.relu,
            ops.hard_swish,
            ops.silu,
            lambda x: ops.clip(x, 0, 6),
            lambda x: ops.hard_swish(x) * -0.7 + 0.2,
            lambda x: ops.leaky_relu(x, normal(x.shape[1], 1, 1) / 3),
            lambda x: x,
        ]
        return functions[random.integers(len(functions))](x)

    for _ in range(3):
        y = activated(
            conv(y, int(random.choice([5, 24, 32, 44])), int(random.choice([1, 3])), int(random.integers(1, 3)))
        )
        channels = y.shape[1]
        match random.integers(5):
            case 0:
                y = activated(y + conv(activated(conv(y, channels, 3, groups=channels)), channels, 1))
            case 1:
                y = y * ops.hard_sigmoid(conv(ops.reduce_mean(y, axes=(2, 3), keepdims=True), channels, 1))
            case 2:
                y = ops.max_pool(y, window=3, low=1, high=1)
            case 3:
                taps = int(random.integers(2, 5))
                y = activated(ops.conv_transpose(y, normal(channels, 8, taps, taps) / 9, normal(8), strides=2))
            case _:
                y = activated(conv(y, channels, 3) + y)
    return fw.Graph([x], y)


@pytest.mark.parametrize("seed", range(6))
def test_random_quantised_networks(seed):
    graph = random_network(seed)
    x = normal(1 + seed % 2, *graph.inputs[0].shape[1:])
    graph = fw.optimize(fw.quantize(graph, [{"x": x}], max_error=None))
    (want,) = run(integer_arithmetic(graph), {"x": x * 1.2}, "interpreter", optimize=False)
    model = compile_for(MACHINES[("avx2", "avx512", "neon")[seed % 3]], graph, frozenset())
    np.testing.assert_array_equal(model(x * 1.2), want)


@pytest.mark.parametrize("rows", [1, 3, 7, 13])
def test_a_long_epilogue_may_overwrite_its_operand(machine, symbolic, rows):
    """Rows go through it in groups, and the last of them may come twice."""
    first, second = normal(9, 40), normal(9, 40, seed=1)

    def layers(x):
        y = ops.tanh(ops.relu(x @ second + 1) * 0.1 - ops.softmax(x @ first)) * 3 + 2
        return ops.reduce_sum(y, axes=1)

    check(layers, (rows, 9), machine=machine, symbolic=[0] * symbolic)


FUNCTIONS = {
    "hard swish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "rectifier": lambda x: np.maximum(x, 0),
    "identity": lambda x: x,
    "relu6": lambda x: np.clip(x, 0, 6),
    "silu": lambda x: x / (1 + np.exp(-x)),
}


@needs_fusing
@pytest.mark.parametrize("dtype", ["i1", "u1"])
def test_tables_are_right_for_every_zero_point_and_limit(dtype):
    """Whether or not it is fitted. A rectifier before the table makes the zero point the lower limit."""
    random, limits, sums = np.random.default_rng(1), np.iinfo(dtype), np.arange(-1100, 1100, dtype=np.int16)
    x, outputs, expected = ops.input("x", sums.shape, sums.dtype), [], []
    for number, zero in enumerate(range(limits.min, limits.max + 1)):
        ends = sorted(random.integers(limits.min, limits.max + 1, 2).tolist())
        low, high = [(limits.min, limits.max), (zero, limits.max), ends, (limits.min, ends[0])][number % 4]
        function = list(FUNCTIONS.values())[number // 4 % 8 % 5]
        scale, shift = 0.5 ** random.uniform(1, 7), random.choice([limits.min, *ends])
        reals = function((every_byte(dtype).astype(int) - zero) * scale)
        table = np.clip(np.rint(reals / scale * random.uniform(0.5, 2)) + shift, limits.min, limits.max).astype(dtype)
        codes = Quantisation(np.array(1.0), np.array(zero, dtype)).requantize(
            ops.cast(x, dtype="i4"), 0.25, "exact", low, high
        )
        outputs.append(ops.cast(look_up(table, codes), dtype=random.choice([dtype, "i4"])))
        expected.append(table[np.clip(np.rint(sums / 4).astype(int) + zero, low, high) % 256])
    graph = fw.Graph([x], outputs)
    assert 10 < sum(node.op.name == "tabulated" for node in lower(graph, host()).graph.nodes) < 128
    np.testing.assert_array_equal(compile_for(host(), graph)(sums), expected)


@needs_fusing
def test_a_hard_swish_after_a_rectifier():
    x, codes = ops.input("x", [256], np.uint8), np.arange(256, dtype=np.uint8)
    first, second, third = (
        Quantisation(np.array(scale, np.float32), np.array(zero, np.uint8))
        for scale, zero in ((0.0471, 128), (0.0285, 0), (0.0238, 100))
    )
    rectified = second.dequantize(second.quantize(ops.relu(first.dequantize(x))))
    graph = fw.Graph([x], third.quantize(ops.hard_swish(rectified)))
    expected = third.encode(FUNCTIONS["hard swish"](second.decode(second.encode(first.decode(codes)))))
    np.testing.assert_array_equal(run(graph, {"x": codes}, "cpu")[0], expected)


def test_limits_of_either_sign():
    x, ends = np.float32([-1e30, -7.5, -2, -1e-30, -0.0, 0, 1e-30, 2, 3.25, 1e30]), [-7, -2.0, -0.0, 0, 0.0, 3]
    pairs = list(itertools.combinations(ends, 2))
    results = check(lambda x: [limited(x, low=low, high=high) for low, high in pairs], x, tolerance=0)
    np.testing.assert_array_equal(results, [x.clip(low, high) for low, high in pairs])


@needs_fusing
def test_the_meaning_of_a_fused_multiply_add_rounds_once():
    """The first product is 2**-24 * (1 - 2**-46), so a sum in float64 would land on a tie."""
    first = np.float32([1 + 2.0**-23, 2.0**-24 - 2.0**-47, 1 + 2.0**-23])
    (got,) = check(fused, *np.column_stack([first, normal(3, 999)]), tolerance=0)
    assert got[0] == first[2]
