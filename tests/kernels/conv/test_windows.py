import numpy as np
import pytest
from machines import check, integers, kinds
from support import normal

import fusewright as fw
from fusewright import ops

SPACE = (0, 2, 3, 4)
CONVOLUTIONS = {
    "stem": ((2, 3, 29, 31), (20, 3, 7, 7), {"strides": 2, "low": 3, "high": 2}),
    "pointwise": ((2, 17, 9, 10), (45, 17, 1, 1), {}),
    "strided pointwise": ((1, 8, 9, 10), (8, 8, 1, 1), {"strides": 2}),
    "grouped and dilated": ((1, 12, 11, 13), (9, 4, 2, 3), {"groups": 3, "dilations": (2, 3), "low": (1, 4)}),
    "depthwise": ((2, 19, 7, 21), (19, 1, 5, 5), {"groups": 19, "low": 2, "high": 2}),
    "depthwise twice": (
        (1, 5, 12, 9),
        (10, 1, 3, 9),
        {"groups": 5, "strides": (2, 1), "dilations": (2, 1), "low": 4, "high": 5},
    ),
    "depthwise line": ((3, 9, 50), (9, 1, 4), {"groups": 9, "strides": 3, "low": 1}),
    "line": ((2, 5, 101), (7, 5, 9), {"strides": 2, "low": 4, "high": 4}),
    "volume": ((1, 4, 5, 6, 7), (6, 4, 3, 2, 3), {"low": 1, "high": (0, 1, 2)}),
    "winograd": ((2, 35, 22, 27), (37, 35, 3, 3), {"low": 1, "high": 1}),
    "winograd, few patches": ((1, 64, 9, 9), (64, 64, 3, 3), {"low": (0, 2), "high": 1}),
    "winograd stem": ((1, 3, 70, 77), (64, 3, 7, 7), {"strides": 2, "low": 3, "high": 3}),
    "winograd strided": ((3, 32, 60, 41), (96, 32, 5, 3), {"strides": (2, 1), "low": 1}),
    "winograd dilated": ((2, 40, 31, 35), (48, 40, 3, 3), {"dilations": (2, 3), "low": 2, "high": 3}),
    "winograd long line": ((2, 40, 333), (64, 40, 11), {"dilations": 5, "low": 25, "high": 20}),
    "winograd line": ((2, 40, 203), (48, 40, 5), {"low": 2}),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(name, machine, symbolic):
    shape, filters, attributes = CONVOLUTIONS[name]

    def layer(x):
        return ops.hard_swish(ops.conv(x, normal(*filters), normal(filters[0]), **attributes))

    check(layer, shape, machine=machine, symbolic=SPACE if symbolic else ())


@pytest.mark.parametrize("name", ["stem", "grouped and dilated", "depthwise", "pointwise"])
def test_integer_convolution(name):
    shape, filters, attributes = CONVOLUTIONS[name]
    operands = integers(np.int8, *filters), np.array(7, np.uint8), integers(np.int8, filters[0])
    check(lambda x: ops.integer_conv(x, *operands, **attributes), integers(np.uint8, *shape))


def test_weights_that_are_an_input(symbolic):
    check(
        lambda x, weights: ops.conv(x, weights, low=1),
        (2, 5, 9, 8),
        (6, 5, 3, 3),
        symbolic=range(4) if symbolic else (),
    )


@pytest.mark.parametrize(
    ("shape", "filters", "attributes"),
    [
        ((1, 6, 5, 7), (6, 4, 2, 2), {"strides": 2}),
        ((2, 6, 5, 7), (6, 2, 3, 5), {"strides": (2, 3), "low": 1, "high": (-1, 2), "groups": 2, "dilations": (2, 1)}),
        ((1, 3, 9), (3, 5, 1), {"strides": 3, "low": -2, "high": -2}),
        ((1, 2, 3, 4, 2), (2, 3, 3, 3, 3), {"strides": 2, "low": 1}),
    ],
)
def test_transposed_convolution(shape, filters, attributes, symbolic):
    bias = normal(filters[1] * attributes.get("groups", 1))
    check(
        lambda x: ops.conv_transpose(x, normal(*filters), bias, **attributes), shape, symbolic=SPACE if symbolic else ()
    )


@pytest.mark.parametrize("pool", [ops.max_pool, ops.average_pool])
@pytest.mark.parametrize(
    "attributes",
    [
        {"window": 3, "strides": 2, "low": 1, "high": 1},
        {"window": (2, 9), "dilations": (3, 1)},
        {"window": 3, "strides": 2, "ceil_mode": True},
    ],
)
def test_convolution_then_pool(pool, attributes, machine, symbolic):
    def layers(x):
        return pool(ops.relu(ops.conv(x, normal(11, 3, 3, 3), low=1, high=1)) - 1, **attributes)

    check(layers, (2, 3, 24, 15), machine=machine, symbolic=SPACE if symbolic else ())


def test_a_pooled_convolution_is_never_stored_whole():
    x = ops.input("x", (1, 3, 32, 32))
    pooled = ops.max_pool(ops.relu(ops.conv(x, normal(8, 3, 3, 3))), window=3, strides=2)
    assert kinds(fw.Graph([x], pooled)) == ["direct_conv+depthwise", "copy"]


def test_separable_convolution_with_a_shortcut(machine, symbolic):
    def block(x):
        x = ops.conv(x, normal(16, 16, 1, 1))
        spread = ops.relu(ops.conv(x, normal(16, 1, 3, 3), groups=16, low=1, high=1))
        return ops.conv(ops.conv(spread, normal(16, 16, 1, 1)) + x, normal(3, 16, 1, 1))

    check(block, (1, 16, 40, 33), machine=machine, symbolic=SPACE if symbolic else ())


@pytest.mark.parametrize("pool", [ops.max_pool, ops.average_pool])
def test_a_window_far_larger_than_the_image(pool):
    check(lambda x: pool(x, window=300, strides=300, low=(0, 1), ceil_mode=True), (2, 9, 7, 5))
