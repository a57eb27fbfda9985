"""Random networks of the layers that run by the row, against the interpreter."""

import numpy as np
import pytest
from c_support import on_board, on_host
from support import assert_close, run
from tflite_models import random_array

import fusewright as fw
from fusewright import ops
from fusewright.ops.fixed_point import scale_by, split_factor
from fusewright.ops.quantisation import Quantisation


def centred(x, zero_point):
    return ops.as_dtype(x, np.int32) - zero_point if zero_point else ops.as_dtype(x, np.int32)


def saturated(steps, dtype, zero_point, low=None):
    return Quantisation(np.array(1.0), np.array(zero_point, dtype)).saturate(steps, low)


class Network:
    """Adds random layers to images of [batch, channels, height, width]."""

    def __init__(self, seed, dtype):
        self.random, self.dtype = np.random.default_rng(seed), np.dtype(dtype)
        self.quantised = self.dtype.kind != "f"

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def zero(self):
        return 0 if self.dtype == np.int16 else int(random_array(self.random, (), self.dtype))

    def placement(self, x, window):
        dilations = [self.pick(1, 1, 1, 2) for _ in window]
        reaches = [(taps - 1) * gap + 1 for taps, gap in zip(window, dilations, strict=True)]
        low = [self.pick(0, reach // 2, reach // 2) for reach in reaches]
        spans = zip(reaches, low, x.shape[2:], strict=True)
        high = [max(self.pick(0, reach // 2), reach - before - size) for reach, before, size in spans]
        return {"strides": [self.pick(1, 1, 1, 2, 3) for _ in window], "dilations": dilations, "low": low, "high": high}

    def stored(self, total, factor):
        zero, rounding = self.zero(), self.pick("twice", "twice", "even")
        steps = scale_by(total, *split_factor(factor), rounding)
        return saturated(steps, self.dtype, zero, self.pick(None, zero))

    def conv(self, x, filters=None, window=None, groups=1, **placement):
        filters, window = (
            filters or self.pick(1, 3, 4, 8, 12, 70),
            window or [self.pick(1, 1, 2, 3, 3, 5) for _ in "hw"],
        )
        shape, column = (filters, x.shape[1] // groups, *window), (filters, 1, 1)
        placement, spread = placement or self.placement(x, window), np.prod(shape[1:]) ** 0.5
        if not self.quantised:
            weights, bias = ((self.random.standard_normal(size) / spread).astype("f") for size in (shape, filters))
            return ops.conv(x, weights, bias, groups=groups, **placement)
        weights = np.maximum(random_array(self.random, shape, np.int8), self.pick(-127, -127, -127, -128))
        zero = None if self.dtype == np.int16 else np.array(self.zero(), self.dtype)
        total = ops.integer_conv(x, weights, zero, groups=groups, **placement)
        bias = self.random.integers(-5000, 5000, column, np.int32)
        return self.stored(total + bias, self.random.uniform(0.3, 1, column) / (100 * spread))

    def depthwise(self, x):
        window = self.pick((3, 3), (3, 3), (3, 3), (5, 5), (1, 11), (2, 2))
        return self.conv(x, x.shape[1] * self.pick(1, 1, 1, 2), window, x.shape[1])

    def residual(self, x):
        y = self.conv(x, x.shape[1], (3, 3), low=1, high=1)
        return self.stored(centred(x, 3) * 900 + centred(y, -7) * 1100, 2**-11) if self.quantised else x + y

    def branches(self, x):
        return ops.concatenate(x, self.conv(x, 4, (1, 1), low=0), axis=1)

    def pool(self, x):
        window = self.pick((2, 2), (3, 3), (4, 3))
        placement = self.placement(x, window) | {"dilations": 1}
        if self.pick(True, False):
            return ops.max_pool(x, window=window, **placement)
        if not self.quantised:
            return ops.sum_pool(x, window=window, **placement) / 4
        return self.stored(ops.sum_pool(centred(x, self.zero()), window=window, **placement), 0.2)

    def head(self, x):
        if self.pick(True, False):
            x = ops.reduce_max(x, axes=(2, 3))
        x = ops.reshape(x, shape=(x.shape[0], -1))
        weights = np.maximum(random_array(self.random, (x.shape[1], 37), np.int8), -127)
        return ops.integer_matmul(x, weights) if self.quantised else x @ (weights / np.float32(1000))

    def graph(self, depth=4):
        shape = (self.pick(1, 1, 2), self.pick(1, 3, 4, 8), self.pick(1, 7, 16), self.pick(1, 5, 11, 12, 53))
        x = source = ops.input("x", shape, self.dtype)
        for _ in range(depth):
            x = self.pick(self.conv, self.conv, self.depthwise, self.residual, self.branches, self.pool)(x)
        return fw.Graph([source], [x, self.head(x)]), {"x": random_array(self.random, shape, self.dtype)}


def check(graph, feed, model):
    for got, want in zip(model.run(feed).values(), run(graph, feed, "interpreter", optimize=False), strict=True):
        assert_close(got, want, 1e-4)


@pytest.mark.parametrize(("seed", "dtype"), [*enumerate(["int8"] * 6 + ["uint8", "int16", "float32"])])
def test_networks_on_the_board(seed, dtype, tmp_path):
    graph, feed = Network(seed, dtype).graph()
    check(graph, feed, on_board(graph, tmp_path, ["-O1"]))


@pytest.mark.parametrize("cpu", ["generic", "cortex-m4"])
@pytest.mark.parametrize(("seed", "dtype"), [(0, "int8"), (1, "int8"), (2, "float32")])
def test_networks_under_the_sanitizers(seed, dtype, cpu, tmp_path):
    graph, feed = Network(seed, dtype).graph()
    check(graph, feed, on_host(graph, tmp_path, cpu=cpu))


def test_the_largest_sums_do_not_overflow(tmp_path):
    """Merged products have only 24 bits, so these depths lie on both sides of their limit."""
    x, outputs = ops.input("x", (3, 4, 1024), np.int8), []
    for depth in (256, 340, 348, 1024):
        weights = np.tile(np.array([[127, -127, 127], [127, -127, -127]], np.int8), (depth // 2, 1))
        rows = ops.slice_axis(x, 2, 0, depth)
        outputs += [
            ops.integer_matmul(part, weights) for part in (rows, ops.slice(rows, starts=(0, 0, 0), sizes=(1, 1, depth)))
        ]
    graph = fw.Graph([x], outputs)
    model = on_board(graph, tmp_path)
    for pair in ([-128, -128], [127, 127], [-128, 127]):
        check(graph, {"x": np.resize(np.int8(pair), x.shape)}, model)


@pytest.mark.parametrize("rounding", ["twice", "even", "exact"])
def test_rescaling_is_exact_at_ties_and_at_every_shift(rounding, tmp_path):
    x, words = ops.input("x", (2**13, 1), np.int16), ops.input("words", (2**13, 1), np.int32)
    factors = np.array([0.5, 0.25, 0.375, 1 / 3, 1.5, 2**-7, 0.0123, 2**-16, 1e-9, 0])
    outputs = [scale_by(words, *split_factor(factors[factors < 1]), rounding)]
    for chosen in (factors, factors[factors < 0.5]):
        steps = [scale_by(centred(x, shift), *split_factor(chosen), rounding) for shift in (0, 1, 2)]
        outputs += [steps[0], saturated(steps[1], np.int8, 5), saturated(steps[2], np.int8, -128)]
    graph = fw.Graph([x, words], outputs)
    feed = {
        "x": np.r_[-2048:2048, -(2**15) : 2**15 : 16].astype(np.int16)[:, None],
        "words": random_array(np.random.default_rng(0), words.shape, "i4"),
    }
    check(graph, feed, on_host(graph, tmp_path))


@pytest.mark.parametrize(("build", "options"), [(on_board, {}), (on_host, {"cpu": "cortex-m4"})])
def test_depthwise_windows_on_wide_rows(build, options, tmp_path):
    network, x = Network(0, "int8"), ops.input("x", (1, 8, 5, 101), np.int8)
    windows = [((3, 3), 1), ((3, 3), 2), ((5, 5), 1), ((1, 11), 2)]
    graph = fw.Graph([x], [network.conv(x, 8, window, 8, strides=stride, low=1, high=1) for window, stride in windows])
    check(graph, {"x": random_array(network.random, x.shape, np.int8)}, build(graph, tmp_path, **options))


def test_a_layer_whose_result_only_padding_hides_is_never_run(tmp_path):
    x = ops.input("x", (2, 1, 1, 4))
    y = ops.conv(ops.tanh(x), np.ones((1, 1, 1, 1), "f4"), np.ones(1, "f4"), strides=(3, 1), low=(1, 0), high=(1, 0))
    assert_close(
        on_host(fw.Graph([x], y), tmp_path).run({"x": np.ones(x.shape, "f4")})["output"], np.ones(y.shape, "f4")
    )


def test_long_float_sums_do_not_drift(tmp_path):
    """One running total of so many equal terms would be off by about 1e-3."""
    count = 70_001
    x = ops.input("x", (1, count))
    row, column = ops.reshape(x, shape=(1, 1, 1, count)), ops.reshape(x, shape=(1, count, 1, 1))
    sums = [x @ np.ones((count, 2), np.float32), ops.sum_pool(row, window=(1, count))]
    sums += [ops.reduce_sum(column, axes=(1, 2))]
    for got in on_host(fw.Graph([x], sums), tmp_path).run({"x": np.full((1, count), 0.1, np.float32)}).values():
        np.testing.assert_allclose(got, count * 0.1, rtol=1e-5)
