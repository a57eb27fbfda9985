"""Rules that change the weights of convolutions and dense layers."""

import numpy as np
import pytest
from rule_checks import remaining
from support import normal

import fusewright as fw
from fusewright import ops

IMAGE, ROWS = normal(2, 4, 4, 4), normal(4, 4)
PER_CHANNEL = normal(4, 1, 1)


def batch_norm(x):
    channels = x.shape[1]
    return ops.batch_norm(x, *(normal(channels, seed=seed) for seed in range(3)), normal(channels) ** 2 + 0.1)


STEPS = [
    batch_norm,
    lambda x: x * 1.5 + 0.5,
    lambda x: (2 - x) / 3,
    lambda x: (x - normal(4, *[1] * (x.rank - 2))) * normal(1, 4, *[1] * (x.rank - 2)),
]


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("op", [ops.conv, ops.conv_transpose])
def test_steps_fold_into_the_convolution_before(op, groups, step):
    weights, bias = normal(4, 4 // groups, 3, 2), normal(4) if groups == 2 else None
    assert remaining(lambda x: step(op(x, weights, bias, groups=groups, low=1)), IMAGE) == op.name


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("groups", [1, 2, 4])
def test_steps_fold_into_an_unpadded_convolution_after(groups, step):
    assert remaining(lambda x: ops.conv(step(x), normal(8, 4 // groups, 2, 2), groups=groups), IMAGE) == "conv"


@pytest.mark.parametrize("step", STEPS)
def test_steps_fold_into_a_dense_layer(step):
    assert remaining(lambda x: step(step(x) @ normal(4, 4, seed=1) + normal(1, 4)), ROWS) == "matmul add"


def conv(x, **placement):
    return ops.conv(x, normal(4, 4, 1, 1), **placement)


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x: conv(x * 2, low=1), "conv"),
        (lambda x: conv(x + 2, low=1), "add conv"),
        (lambda x: conv(x - 1e6), "subtract conv"),
        (lambda x: conv(x) * normal(4), "conv multiply"),
        (lambda x: conv(x) + normal(3, 1, 4, 1, 1), "conv add"),
        (lambda x: conv(x) / np.float32([0, 1, 2, 3]).reshape(4, 1, 1), "conv divide"),
        (lambda x: 2 / conv(x), "conv divide"),
        (lambda x: [conv(x), conv(x) * PER_CHANNEL], "conv multiply"),
        (lambda x: batch_norm(x @ ROWS), "matmul batch_norm"),
        (lambda x: (x @ ROWS + normal(4, 1)) * normal(4), "matmul add multiply"),
        (lambda x: conv(ops.pad(x, low=(0, 0, 1, 2), high=(0, 0, 3, 0)), high=1), "conv"),
        (lambda x: conv(ops.pad(x, 1.0, low=(0, 0, 1, 1), high=(0,) * 4)), "pad conv"),
        (lambda x: conv(ops.pad(x, low=(0, 0, 1, 1), high=(0,) * 4, mode="reflect")), "pad conv"),
        (lambda x: conv(ops.pad(x, low=(1, 0, 0, 0), high=(0,) * 4)), "pad conv"),
    ],
)
def test_limits(function, left):
    assert remaining(function, IMAGE) == left


def test_folding_one_user_of_shared_weights_leaves_the_other_right():
    assert remaining(lambda x: [x @ ROWS * 2, ops.tanh(x) @ ROWS * 3], ROWS) == "matmul tanh matmul"


def test_half_float_weights_are_not_rounded_again():
    half = ROWS.astype(np.float16)
    assert remaining(lambda x: x @ half * 0.3, half) == "matmul multiply"


def test_sibling_layers_become_one():
    def siblings(x):
        return [x @ normal(4, 3) + normal(3), ops.relu(x @ normal(4, 5)), x @ normal(4, 2) + normal(1, 2)]

    assert remaining(siblings, ROWS) == "matmul add slice slice relu slice"


@pytest.mark.parametrize("shape", [(2, 4, 4, 4), ("a", "b", 4, 4)])
def test_rows_are_not_flattened_for_a_dense_layer(shape):
    def flattened(x):
        return ops.reshape(ops.reshape(x, shape=(-1, 4)) @ normal(4, 3) + normal(1, 3), shape=(*x.shape[:-1], 3))

    assert remaining(flattened, IMAGE, shapes=[shape]) == "matmul add"


def test_a_scale_is_not_folded_into_weights_that_count():
    """An erosion: a window of 49 ones, over 49, must be exactly 1."""
    x, ones = ops.input("x", (1, 1, 9, 9)), np.ones((1, 1, 7, 7), np.float32)
    model = fw.compile(fw.Graph([x], ops.floor(ops.conv(x, ones) / 49)))
    assert (model(np.ones((1, 1, 9, 9), np.float32)) == 1).all()
