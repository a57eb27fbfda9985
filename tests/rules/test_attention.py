import numpy as np
import pytest
from rule_checks import optimised, remaining
from support import normal

from fusewright import ops

Q, K, V = normal(2, 4, 3, 8), normal(2, 4, 5, 8), normal(2, 4, 5, 6)
SEEN = np.array([[True, True, True, False, False], [False] * 5]).reshape(2, 1, 1, 5)
BIAS = np.where(SEEN, 0, -np.inf).astype(np.float32)


def turned(x):
    return ops.move_axis(x, -1, -2)


def guarded(weights):
    return ops.where(ops.is_nan(weights), 0, weights)


@pytest.mark.parametrize(
    "scores",
    [
        lambda q, k: q @ turned(k),
        lambda q, k: q @ turned(k) / 3,
        lambda q, k: (q * 0.3) @ turned(k),
        lambda q, k: q @ turned(k * 0.3),
        lambda q, k: (q * 0.6) @ (turned(k) * 0.6),
        lambda q, k: BIAS + 0.3 * (q @ turned(k)),
        lambda q, k: ops.where(SEEN, q @ turned(k), -1e4),
        lambda q, k: ops.where(~SEEN, -np.inf, q @ turned(k) * 0.3),
    ],
)
def test_spellings_of_the_scale_and_mask(scores):
    assert remaining(lambda q, k, v: ops.softmax(scores(q, k)) @ v, Q, K, V) == "attention"


def test_symbolic_sizes():
    shapes = [("b", 4, "q", 8), ("b", 4, "k", 8), ("b", 4, "k", 6), ("b", 1, 1, "k")]
    assert remaining(lambda q, k, v, m: ops.softmax(q @ turned(k) + m) @ v, Q, K, V, BIAS, shapes=shapes) == "attention"


def test_a_triangle_is_causal():
    graph = optimised(
        lambda q, k, v: ops.softmax(ops.where(np.tri(3, 5, 2, bool), q @ turned(k), -np.inf)) @ v, Q, K, V
    )
    assert graph.nodes[-1].attributes["causal"] == 2


@pytest.mark.parametrize("spoiled", range(3))
def test_a_guard_keeps_its_meaning_for_masked_rows_and_nan(spoiled):
    operands = [array.copy() for array in (Q, K, V)]
    operands[spoiled][:, 0, 1, 2] = np.nan
    left = remaining(lambda q, k, v: guarded(ops.softmax(q @ turned(k) + BIAS)) @ v, *operands)
    assert "attention" in left and "softmax" not in left


@pytest.mark.parametrize("operands", [(Q[0], K[0], V[0]), (Q[0, 0], K[0, 0], V[0, 0]), (Q, K[:1, :1], V[0])])
def test_fewer_axes_and_broadcast_stacks(operands):
    assert "attention" in remaining(lambda q, k, v: ops.softmax(q @ turned(k)) @ v, *operands)


def test_heads_that_are_merged_with_the_batch():
    def function(*operands):
        q, k, v = (ops.reshape(x, shape=(8, *x.shape[2:])) for x in operands)
        scores = ops.reshape(ops.reshape(q @ turned(k), shape=(2, 4, 3, 5)) + BIAS, shape=(8, 3, 5))
        return ops.reshape(ops.softmax(scores) @ v, shape=(2, 4, 3, 6))

    assert remaining(function, Q, K, V) == "attention"


def test_repeated_key_heads_are_shared():
    def repeat(x):
        return ops.reshape(ops.broadcast_to(ops.unsqueeze(x, 2), shape=(2, 2, 2, 5, 8)), shape=(2, 4, 5, 8))

    assert (
        remaining(lambda q, k, v: ops.softmax(q @ turned(repeat(k))) @ repeat(v), Q, K[:, :2], K[:, 2:]) == "attention"
    )


def test_lookalikes():
    assert "attention" not in remaining(lambda q, k, v: ops.softmax(q @ turned(k), axis=2) @ v, Q, K, V)
    assert "attention" not in remaining(lambda q, k, v: [(w := ops.softmax(q @ turned(k))) @ v, w], Q, K, V)
    assert "attention" not in remaining(lambda q, k, v: ops.softmax(q @ turned(k) + K[0, 0].T) @ v, Q[:, :, :1], K, V)
