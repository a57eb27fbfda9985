import math

import numpy as np
import pytest
from rule_checks import remaining, wild
from support import normal

from fusewright import ops

SLOPE = math.sqrt(2 / math.pi)
SCALE, BIAS = normal(4), normal(4, seed=1)


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x: ops.maximum(0, x), "relu"),
        (lambda x: ops.relu(ops.clip(x, 0, np.inf)), "relu"),
        (lambda x: ops.where(x > 0, x, 0), "less where"),
        (lambda x: ops.minimum(ops.relu(x), 6), "clip"),
        (lambda x: ops.maximum(ops.minimum(x, 2), -1), "clip"),
        (lambda x: ops.maximum(ops.minimum(x, -1), 2), "minimum maximum"),
        (lambda x: ops.relu(ops.clip(x, -1, 2)), "clip"),
        (lambda x: ops.relu(ops.clip(x, -2, -1)), "clip relu"),
        (lambda x: ops.maximum(x * 0.1, x), "leaky_relu"),
        (lambda x: ops.maximum(x * 2, x), "multiply maximum"),
        (lambda x: ops.clip(x + 3, 0, 6) / 6, "hard_sigmoid"),
        (lambda x: ops.clip(x * 0.2 + 0.5, 0, 1), "hard_sigmoid"),
        (lambda x: x * ops.clip(x + np.float32([3]), 0, 6) / np.float32([6]), "hard_swish"),
        (lambda x: x * (ops.minimum(ops.relu(x + 3), 6) * (1 / 6)), "hard_swish"),
        (lambda x: x * ops.hard_sigmoid(x), "hard_sigmoid multiply"),
        (lambda x: ops.sigmoid(x) * x, "silu"),
        (lambda x: x * (1 / (1 + ops.exp(-x))), "silu"),
        (lambda x: x * (ops.erf(x / math.sqrt(2)) + 1) * 0.5, "gelu"),
        (lambda x: (0.5 * x) * (1 + ops.erf(x * math.sqrt(0.5))), "gelu"),
        (lambda x: x * (0.5 + 0.5 * ops.erf(x / math.sqrt(2))), "gelu"),
        (lambda x: x * (ops.erf(x / 1.41) + 1) * 0.5, "divide erf add multiply multiply"),
        (lambda x: 0.5 * x * (1 + ops.tanh(SLOPE * (x + 0.044715 * x**3))), "gelu"),
        (lambda x: x * (0.5 * (1 + ops.tanh(SLOPE * (x + x * (x * (0.044715 * x)))))), "gelu"),
        (lambda x: 0.5 * x * (1 + ops.tanh(x * SLOPE * (1 + 0.044715 * x * x))), "gelu"),
    ],
)
def test_activations(function, left):
    assert remaining(function, wild(4, 8)) == left


@pytest.mark.parametrize(
    "placement",
    [{"window": 2}, {"window": 3, "strides": 2, "low": 1, "ceil_mode": True}, {"window": 2, "dilations": 2}],
)
def test_relu_moves_behind_a_max_pool(placement):
    assert remaining(lambda x: ops.max_pool(ops.relu(x), **placement), wild(1, 2, 5, 7)) == "max_pool relu"


def test_relu_stays_before_other_pools():
    x = np.float32([[[-2, 2]]])
    assert remaining(lambda x: ops.average_pool(ops.relu(x), window=2), x) == "relu average_pool"
    assert remaining(lambda x: ops.max_pool(ops.relu(x), window=2, low=2), x) == "relu max_pool"


def mean(x, axes=-1, keepdims=True):
    return ops.reduce_mean(x, axes=axes, keepdims=keepdims)


def textbook_layer_norm(x, axes=-1, keepdims=True):
    centred = x - mean(x, axes, keepdims)
    return centred / ops.sqrt(mean(centred**2, axes, keepdims) + 1e-3) * SCALE + BIAS


def flax_layer_norm(x, restore=lambda statistic: ops.unsqueeze(statistic, -1)):
    average, squares = (ops.reduce_sum(value, axes=-1) * 0.25 for value in (x, x * x))
    variance = restore(ops.maximum(0, squares - average * average))
    return (x - restore(average)) * (1 / ops.sqrt(variance + 1e-3) * SCALE) + BIAS


def keras_layer_norm(x):
    factor = 1 / ops.sqrt(mean((x - mean(x)) ** 2) + 1e-3) * SCALE
    return x * factor + (BIAS - mean(x) * factor)


def softmax(x, keepdims=True):
    weights = ops.exp(x - ops.reduce_max(x, axes=1, keepdims=keepdims))
    return weights / ops.reduce_sum(weights, axes=1, keepdims=keepdims)


def log_softmax(x):
    shifted = x - ops.reduce_max(x, axes=0, keepdims=True)
    return shifted - ops.log(ops.reduce_sum(ops.exp(shifted), axes=0, keepdims=True))


@pytest.mark.parametrize("shape", [(4, 4), ("rows", 4)])
@pytest.mark.parametrize(
    ("function", "left"),
    [
        (textbook_layer_norm, "layer_norm"),
        (lambda x: textbook_layer_norm(x, axes=0, keepdims=False), "layer_norm"),
        (flax_layer_norm, "layer_norm"),
        (keras_layer_norm, "layer_norm"),
        (lambda x: SCALE * (x * (1 / ops.sqrt(mean(x**2) + 1e-3))), "rms_norm"),
        (lambda x: x * (mean(x * x) + 1e-3) ** -0.5, "rms_norm"),
        (lambda x: x / ops.sqrt(ops.reduce_sum(x * x, axes=1, keepdims=True) / 4 + 1e-3), "rms_norm"),
        (softmax, "softmax"),
        (log_softmax, "log_softmax"),
    ],
)
def test_norms(function, left, shape):
    assert remaining(function, normal(4, 4), shapes=[shape]) == left


@pytest.mark.parametrize(
    "function",
    [
        lambda x: textbook_layer_norm(x, keepdims=False),
        lambda x: flax_layer_norm(x, restore=lambda statistic: statistic),
        lambda x: flax_layer_norm(x, restore=lambda statistic: ops.unsqueeze(statistic, 0)),
        lambda x: softmax(x, keepdims=False),
        lambda x: ops.exp(x) / ops.reduce_sum(ops.exp(x), axes=1, keepdims=True),
        lambda x: x / ops.sqrt(ops.reduce_sum(x * x, axes=1, keepdims=True) / 3 + 1e-3),
    ],
)
def test_lookalikes_of_norms(function):
    left = remaining(function, normal(4, 4))
    assert "norm" not in left and "softmax" not in left
