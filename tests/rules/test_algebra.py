import numpy as np
import pytest
from rule_checks import remaining, wild

from fusewright import ops

X = wild(3, 4)


def cast_through(*dtypes):
    def function(x):
        for dtype in dtypes:
            x = ops.cast(x, dtype=dtype)
        return x

    return function


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x: (1 * x / 1 - 0 + 0) ** 1, ""),
        (lambda x: ops.maximum(x * np.ones((1, 4), np.float32), -np.inf), ""),
        (lambda x: ops.negative(-x), ""),
        (lambda x: x**2, "multiply"),
        (lambda x: x**-1, "divide"),
        (lambda x: -ops.exp(x) + x, "exp subtract"),
        (lambda x: ops.where(~(x < 1), x, 2), "less where"),
        (lambda x: ops.where(np.ones(4, bool), x, ops.exp(x)), ""),
        (lambda x: x + ops.broadcast_to(np.float32([1, 2, 3, 4]), shape=(3, 4)), "add"),
        (lambda x: ops.exp(ops.broadcast_to(x, shape=(5, 3, 4))), "exp broadcast_to"),
        (lambda x: ops.reshape(ops.reduce_max(x, axes=1), shape=(3, 1)), "reduce_max"),
        (lambda x: ops.reduce_sum(ops.unsqueeze(x, 1), axes=1), ""),
        (cast_through(np.float64, np.float32), ""),
    ],
)
def test_exact_identities(function, left):
    assert remaining(function, X, tolerance=0) == left


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x: x * 0, "multiply"),
        (lambda x: x - x, "subtract"),
        (lambda x: x + 1e-9, "add"),
        (lambda x: x * (1 + 2**-18), "multiply"),
        (lambda x: 1 / -(x + 0), "add negative divide"),
        (lambda x: 0 - x, "subtract"),
        (lambda x: x + 2**23 - 2**23, "add subtract"),
        (lambda x: x * np.ones((1, 1, 1), np.float32), "multiply"),
        (lambda x: x + np.zeros((2, 1, 4), np.float32), "add"),
        (cast_through(np.float16, np.float32), "cast cast"),
        (cast_through(np.int32, np.float32), "cast cast"),
        (cast_through(np.int8, np.float32, np.uint8), "cast cast cast"),
    ],
)
def test_what_only_looks_like_an_identity(function, left):
    assert remaining(function, X, tolerance=0) == left


def test_int64_does_not_survive_float64():
    assert remaining(cast_through(np.float64, np.int64), np.array([2**53 + 1])) == "cast cast"
