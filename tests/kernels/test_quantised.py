"""The kernels of quantised models give the interpreter's integers exactly, at the extremes too."""

import re

import numpy as np
import pytest
from machines import MACHINES, check, integers, kinds, variants
from support import normal, saturated

import fusewright as fw
from fusewright import ops
from fusewright.codegen.llvm.objects import assembly
from fusewright.lower import lower
from fusewright.lower.generation import function_of
from fusewright.machine import Machine, host
from fusewright.machine.variants import overriding
from fusewright.ops.fixed_point import look_up, rescale

X86 = "x86_64-unknown-linux-gnu"
on_x86 = pytest.mark.skipif(not host().has("ssse3"), reason="only x86 sums bytes in 16 bits")


@pytest.fixture(params=["avoid", "force"], ids=["pairs", "quads"])
def quads(request):
    """Chooses as if the machine had VNNI, or had not. One that lacks it runs the portable spelling."""
    with overriding(**{request.param: ["int8_quads"]}):
        yield


@pytest.fixture
def winograd():
    """It is forced, since it pays only on x86."""
    with overriding(force=["integer_winograd"], avoid=["int8_quads"]):
        yield


@pytest.fixture
def no_quads():
    with overriding(avoid=["int8_quads"]):
        yield


def bell(spread, *shape, centre=0, dtype=np.int8, seed=0):
    limits = np.iinfo(dtype)
    return np.clip(normal(*shape, seed=seed) * spread + centre, limits.min, limits.max).astype(dtype)


def graph_of(function, array):
    x = ops.input("x", array.shape, array.dtype)
    return fw.Graph([x], function(x))


def exactly(function, *arrays, **settings):
    return check(function, *arrays, tolerance=0, **settings)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 128, 64), (53, 187, 77)])
def test_byte_products(machine, symbolic, quads, rows, depth, columns):
    a, weights = bell(6, rows, depth, centre=100, dtype=np.uint8), bell(20, depth, columns, seed=1)
    a[::5, 64:128] = integers(np.uint8, *a[::5, 64:128].shape)
    a[:, 8:10], weights[8:10, 3], weights[20:24, 40] = 255, 127, -128
    zero = np.array(101, np.uint8)
    exactly(lambda a, zero: ops.integer_matmul(a, weights, zero), a, zero, machine=machine, symbolic=[0] * symbolic)


@on_x86
@pytest.mark.parametrize("weight", [64, -64, 7])
def test_sixteen_bit_sums_at_the_edge_of_their_range(no_quads, weight):
    """Rows parallel to the weights meet the bound on a sum, and there is one of every size."""
    a, weights = np.arange(-128, 128, dtype=np.int8).repeat(8 * 64).reshape(-1, 64), np.full((64, 64), weight, np.int8)

    def multiply(a):
        return ops.integer_matmul(a, weights, np.array(-100, np.int8))

    assert "int16_sums" in variants(graph_of(multiply, a))
    exactly(multiply, a)


def test_products_with_any_weights(quads):
    a, weights = integers(np.int8, 9, 130), integers(np.uint8, 130, 70, seed=1)
    zeros = [np.array(128, np.uint8), integers(np.uint8, 70)]
    exactly(lambda a: [ops.integer_matmul(a, weights, None, zero) for zero in zeros], a)


CONVOLUTIONS = {
    "winograd": ((2, 34, 13, 18), (20, 34, 3, 3), {"low": (1, 1), "high": (1, 0)}),
    "winograd in a line": ((1, 32, 70), (40, 32, 3), {"low": (1,), "high": (1,)}),
    "stem": ((1, 3, 17, 15), (8, 3, 7, 7), {"low": (3, 3), "high": (3, 3), "strides": (2, 2)}),
    "crossed": ((1, 36, 14, 9), (37, 36, 3, 3), {"low": (1, 1), "high": (1, 1)}),
    "wide stem": ((1, 3, 61, 50), (64, 3, 7, 7), {"low": (3, 3), "high": (3, 3), "strides": (2, 2)}),
    "five taps": ((1, 64, 90, 1), (64, 64, 5, 1), {"low": (2, 0)}),
    "long filter": ((1, 48, 120), (48, 48, 11), {"low": (10,), "high": (10,), "dilations": (2,)}),
    "dilated winograd": ((1, 32, 17, 21), (32, 32, 3, 3), {"low": (2, 2), "high": (2, 2), "dilations": (2, 2)}),
    "strided pointwise": ((2, 10, 7, 8), (12, 10, 1, 1), {"strides": (2, 3)}),
    "one channel": ((2, 1, 9, 11), (6, 1, 5, 5), {}),
    "dilated": ((1, 5, 9, 11), (6, 5, 3, 3), {"dilations": (2, 2), "low": (2, 1), "high": (0, 2)}),
    "pointwise": ((1, 64, 5, 6), (64, 64, 1, 1), {}),
    "depthwise": ((1, 11, 8, 9), (11, 1, 3, 3), {"groups": 11, "low": (1, 1), "high": (1, 1)}),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.parametrize(
    ("machine", "dtype", "axes"), [("avx2", "i1", ()), ("avx512", "u1", (0,)), ("neon", "u1", (2, 3))]
)
def test_convolutions(name, machine, dtype, axes, quads):
    shape, filters, placement = CONVOLUTIONS[name]
    weights, zero = bell(15, *filters) if name == "pointwise" else integers(np.int8, *filters), np.array(77, dtype)
    exactly(
        lambda x: ops.integer_conv(x, weights, zero, **placement),
        integers(dtype, *shape, seed=1),
        machine=machine,
        symbolic=axes,
    )


@on_x86
@pytest.mark.parametrize("zero", [-128, 3], ids=["rectified", "centred"])
def test_strided_windows_of_bytes(machine, symbolic, no_quads, zero):
    x, weights = bell(25, 2, 28, 11, 9, centre=zero), bell(18, 43, 28, 3, 3, seed=1)
    x[1, :, 4:7], weights[5, 8:10], weights[40, 2:4, 1] = 127, 127, -128

    def convolve(x):
        return ops.integer_conv(x, weights, np.array(zero, np.int8), strides=2, low=1, high=(1, 0))

    assert "im2col" in variants(graph_of(convolve, x), machine)
    exactly(convolve, x, machine=machine, symbolic=(0, 2, 3) * symbolic)


@on_x86
@pytest.mark.parametrize("pattern", [[64], [-64], [100, -100], [127, 0, -5, -120]])
def test_short_sums_at_the_edge_of_their_range(no_quads, pattern):
    """Rows that are zero under the weights of one sign meet the bound, and there is one of every size."""
    weights = np.tile(np.resize(np.int8(pattern), (32, 1)), 32)
    sizes = np.arange(256, dtype=np.uint8).repeat(10)[:, None]
    a = np.concatenate([sizes * (weights[:, 0] > 0), sizes * (weights[:, 0] < 0)])
    assert "int16_sums" in variants(graph_of(lambda a: ops.integer_matmul(a, weights), a))
    exactly(lambda a: ops.integer_matmul(a, weights), a)


@pytest.mark.parametrize("window", [(3, 3), (4, 4), (4, 2), (3,), (5,), (9,)])
@pytest.mark.parametrize("dtype", ["i1", "u1"])
def test_winograd_on_extreme_bytes(winograd, window, dtype):
    """Every element and weight is at a limit, so transformed ones reach their bounds."""
    limits, space = np.iinfo(dtype), (22, 23) if len(window) > 1 else (400,)
    x = np.where(normal(1, 32, *space) > 0, limits.max, limits.min).astype(dtype)
    weights = np.where(normal(32, 32, *window, seed=1) > 1, 127, -128).astype(np.int8)
    assert "winograd_conv" in kinds(graph_of(lambda x: ops.integer_conv(x, weights), x))
    exactly(lambda x: ops.integer_conv(x, weights), x)


@pytest.mark.parametrize(("channels", "weights_zero"), [(114, 0), (116, 0), (32, 127)])
def test_winograd_at_the_limits_of_its_integers(winograd, channels, weights_zero):
    """114 channels are the most whose extreme sums fit the larger transform."""
    signs = np.array([1, 1, -1, -1, 1, 1] * 4)
    x = np.broadcast_to(np.stack([np.outer(signs, signs) > 0, np.ones((24, 24), bool)])[:, None], (2, channels, 24, 24))
    x, weights = (x * 255).astype(np.uint8), np.full((32, channels, 3, 3), -128, np.int8)

    def convolve(x):
        return ops.integer_conv(x, weights, None, np.array(weights_zero, np.int8))

    assert "winograd_conv" in kinds(graph_of(convolve, x))
    exactly(convolve, x)


@pytest.mark.parametrize("rounding", ["twice", "even", "exact"])
def test_requantize(machine, rounding):
    random, count = np.random.default_rng(0), 20_003
    x = integers(np.int32, count) >> random.integers(0, 32, count, np.int32)
    multiplier, shift = random.integers(0, 2**31, count, np.int32), random.integers(0, 32, count, np.int32)
    # Powers of two and their neighbours give ties and near ties.
    multiplier[::2], shift[::4] = 2**30 + random.integers(-600, 600, count // 2 + 1) // 100 * 64, shift[::4] % 4
    x[:4], multiplier[:4], shift[:4] = [-(2**31), 2**31 - 1] * 2, 2**31 - 1, [0, 0, 31, 31]
    exactly(lambda *values: ops.requantize(*values, rounding=rounding), x, multiplier, shift, machine=machine)


@pytest.mark.parametrize("rounding", ["twice", "even", "exact"])
@pytest.mark.parametrize(("dtype", "zero", "low"), [("i1", -128, None), ("i1", 5, None), ("u1", 255, 3), ("u1", 9, 9)])
def test_rescaling_around_every_threshold(rounding, dtype, zero, low):
    factors = np.concatenate([0.5 ** np.random.default_rng(0).uniform(0, 22, 200), [0.5, 0.25, 1 / 6, 0.999]])
    thresholds = np.rint((np.arange(-260, 260) + 0.5)[:, None] / factors)
    x = np.concatenate([*(thresholds + step for step in range(-2, 3)), [[-(2**31)] * 204, [2**31 - 1] * 204]])

    def requantized(x):
        return saturated(rescale(x, factors, rounding), dtype, zero, low)

    (step,) = lower(graph_of(requantized, x.astype(np.int32)), MACHINES["avx2"]).steps
    assert [node.op.name for node in step.nodes] == ["rescaled"]
    exactly(requantized, x.astype(np.int32))


@pytest.mark.parametrize("shape", [(5, 1, 1), (9, 1)], ids=["by channel", "by row"])
def test_pooling_rescaled_sums(shape):
    factors = np.random.default_rng(0).uniform(0.001, 0.01, shape)
    exactly(
        lambda x: ops.max_pool(saturated(rescale(x, factors), np.int8, 3, -20), window=3, strides=2, low=1, high=1),
        integers(np.int16, 2, 5, 9, 8).astype(np.int32),
    )


@pytest.mark.parametrize("columns", [3, 8, 48, 67])
def test_tables_join_the_epilogue(machine, columns):
    table, weights = integers(np.int8, 256), integers(np.int8, 10, columns, seed=1)

    def layer(x):
        return look_up(table, ops.integer_matmul(x, weights))

    x = integers(np.uint8, 200, 10)
    assert len(kinds(graph_of(layer, x), machine)) == 1
    exactly(layer, x, machine=machine)


@pytest.mark.parametrize("shape", [(1,), (3, 11), (70, 1001)])
def test_dynamic_quantize(machine, symbolic, shape):
    exactly(ops.dynamic_quantize, normal(*shape) + 1, machine=machine, symbolic=[0] * symbolic)


def test_dynamically_quantised_convolutions_stay_channels_last(machine):
    weights, placement = bell(20, 16, 16, 1, 1), {"strides": (1, 1), "dilations": (1, 1), "low": (0, 0), "high": (0, 0)}

    def layers(x):
        for _ in range(3):
            codes, scale, zero = ops.dynamic_quantize(x)
            x = ops.cast(ops.integer_conv(codes, weights, zero, groups=1, **placement), dtype=np.float32) * scale
        return x

    x = normal(1, 16, 9, 7)
    exactly(layers, x, machine=machine)
    assert kinds(graph_of(layers, x), machine).count("copy") <= 2  # One at each end.


@pytest.mark.parametrize("odd_one", [0, np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("place", [5, -1])
def test_dynamic_quantize_without_a_finite_range(odd_one, place):
    x = np.zeros(50_001, np.float32)
    x[place] = odd_one
    exactly(ops.dynamic_quantize, x)


@pytest.mark.parametrize(
    ("bits", "zeros", "rows"), [(4, False, 1), (4, True, 2), (4, False, 21), (2, True, 5), (8, False, 3)]
)
def test_packed_weights(machine, symbolic, bits, zeros, rows):
    weights, scales = integers(np.uint8, 45, 3, 4 * bits), normal(45, 3, seed=1)
    zero_points = (integers(np.uint8, 45, 3, seed=2) >> 8 - bits).astype(np.float32) if zeros else None

    def multiply(x):
        return ops.packed_matmul(x, weights, scales, zero_points, bits=bits)

    x = normal(rows, 90 if zeros else 96)
    check(multiply, x, machine=machine, symbolic=[0] * symbolic)


def test_packed_weights_stay_packed():
    weights, scales = integers(np.uint8, 96, 8, 16), normal(96, 8)
    graph = graph_of(lambda x: ops.packed_matmul(x, weights, scales), normal(40, 256))
    (step,) = lower(graph, MACHINES["avx2"]).steps
    assert (
        sum(value.tensor.bytes for value in step.inputs if value.constant is not None) == weights.nbytes + scales.nbytes
    )


PROCESSORS = {
    "avx2": (Machine(32, 16, triple=X86, processor="haswell", features="+avx2,+ssse3"), r"vpmaddubsw\s.*%ymm"),
    "avxvnni": (Machine(32, 16, triple=X86, processor="alderlake", features="+avx2,+avxvnni"), r"vpdpbusd\s.*%ymm"),
    "avx512vnni": (
        Machine(64, 32, triple=X86, processor="cascadelake", features="+avx512bw,+avx512vnni"),
        r"vpdpbusd\s.*%zmm",
    ),
    "sdot": (
        Machine(16, 32, triple="aarch64-unknown-linux-gnu", processor="neoverse-n1", features="+neon,+dotprod"),
        r"\bsdot\s",
    ),
    "i8mm": (
        Machine(16, 32, triple="aarch64-unknown-linux-gnu", processor="neoverse-v1", features="+i8mm"),
        r"usdot\s",
    ),
}


@pytest.mark.parametrize("name", PROCESSORS)
def test_bytes_are_multiplied_as_bytes(name):
    machine, instruction = PROCESSORS[name]
    layers = [
        graph_of(lambda x: ops.integer_matmul(x, bell(15, 256, 192)), integers(np.uint8, 48, 256)),
        graph_of(lambda x: ops.integer_conv(x, bell(15, 96, 64, 1, 1)), integers(np.int8, 1, 64, 8, 8)),
    ]
    for graph in layers:
        functions = [function_of(step, machine, f"step{n}") for n, step in enumerate(lower(graph, machine).steps)]
        assert len(re.findall(instruction, assembly(functions, machine))) >= machine.registers


@pytest.mark.parametrize(("name", "register"), [("avx2", "ymm"), ("avx512vnni", "zmm")])
def test_tables_are_read_by_shuffles(name, register):
    machine, table = PROCESSORS[name][0], integers(np.int8, 256)
    (step,) = lower(graph_of(lambda x: look_up(table, x), integers(np.int8, 1024)), machine).steps
    assert len(re.findall(rf"vpshufb\s.*%{register}", assembly([function_of(step, machine, "step")], machine))) >= 16


@pytest.mark.parametrize("columns", [5, 48])
@pytest.mark.parametrize("spread", [10, 90])
def test_a_dense_layer_takes_an_image_as_it_lies(symbolic, columns, spread):
    filters, weights = integers(np.int8, 8, 1, 3, 3), bell(spread, 8 * 4 * 6, columns)

    def layers(x):
        image = saturated(rescale(ops.integer_conv(x, filters, low=1), 0.002), np.int8)
        return ops.integer_matmul(ops.reshape(image, shape=(x.shape[0], -1)), weights, np.array(3, np.int8))

    x = integers(np.int8, 5, 1, 5, 7)
    *_, last = lower(graph_of(layers, x), MACHINES["avx2"]).steps
    assert ops.transpose not in {node.op for node in last.nodes}
    exactly(layers, x, symbolic=[0] * symbolic)


def test_a_table_of_one_element_by_shuffles():
    with overriding(force=["table_by_shuffles"]):
        exactly(lambda x: look_up(integers(np.int8, 256), x), integers(np.int8, 1))
