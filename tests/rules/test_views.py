"""Rules that merge, sink and cancel the ops that move elements."""

import math
import os

import numpy as np
import pytest
from rule_checks import optimised, remaining
from support import normal

from fusewright import ops

X = normal(2, 3, 4, 5)


def first(x):
    return ops.transpose(x, permutation=(0, 3, 1, 2))


def last(x):
    return ops.transpose(x, permutation=(0, 2, 3, 1))


def test_a_channels_last_network_is_transposed_only_at_its_ends():
    def conv(x, seed):
        padded = ops.pad(x, low=(0, 1, 1, 0), high=(0, 1, 1, 0))
        return last(ops.conv(first(padded), normal(5, 5, 3, 3, seed=seed))) + normal(5, seed=seed)

    def network(x):
        skipped = ops.relu(conv(x, 0))
        joined = ops.concatenate(ops.relu(conv(skipped, 1) + skipped), skipped, axis=3)
        return ops.reduce_mean(joined, axes=(1, 2))

    left = remaining(network, X).split()
    assert left.count("transpose") == 1 and left.count("add") == 1 and "pad" not in left


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x: last(ops.softmax(first(x), axis=1)), "softmax"),
        (lambda x: ops.reshape(ops.tanh(ops.reshape(x, shape=(6, 20)) * 2), shape=X.shape), "multiply tanh"),
        (lambda x: ops.flip(ops.flip(x, [1]), [1]), ""),
        (lambda x: ops.flip(x, [1]), "slice"),
        (lambda x: ops.slice_axis(ops.slice_axis(x, 3, 1, 5, 2), 3, 1, 2), "slice"),
        (lambda x: ops.concatenate(x, axis=0), ""),
        (lambda x: ops.concatenate(x, x, axis=0), "concatenate"),
        (lambda x: ops.concatenate(x, ops.concatenate(-x, X[:0], x, axis=0), axis=0), "negative concatenate"),
        (lambda x: ops.slice_axis(ops.concatenate(-x, x, axis=1), 1, 3, 6), ""),
        (
            lambda x: ops.reshape(ops.move_axis(ops.reshape(first(x), shape=(10, 3, 4)), 1, 2), shape=(2, 5, 4, 3)),
            "transpose",
        ),
    ],
)
def test_simplifications(function, left):
    assert remaining(function, X, tolerance=1e-6) == left


def test_one_repeated_value_is_a_broadcast():
    assert remaining(lambda x: ops.concatenate(x, x, x, axis=1), np.float32([[7]])) == "broadcast_to"


def test_a_reshape_that_swaps_symbolic_sizes_stays():
    assert remaining(lambda x: ops.reshape(x, shape=("b", "a")), normal(2, 3), shapes=[("a", "b")]) == "reshape"


def random_step(random, values):
    """One more op on the newest value, mostly of the kinds that rules move past each other."""
    x = values[-1] if random.random() < 0.85 else values[random.integers(len(values))]
    shape, axis = list(x.shape), int(random.integers(x.rank)) if x.rank else None
    kind = random.choice(["transpose", "reshape"] * 3 + ["operand", "constant", "slice", "join", "reduce", "stretch"])
    if axis is None or kind == "stretch":
        return ops.broadcast_to(x, shape=[1] * (x.rank < 4) + [2 if size == 1 else size for size in shape])
    if kind == "transpose":
        return ops.transpose(x, permutation=random.permutation(x.rank).tolist())
    if kind == "reshape":
        size = shape[axis]
        factor = next((n for n in (2, 3) if isinstance(size, int) and size % n == 0 and random.random() < 0.7), 1)
        merged = [math.prod(shape[axis : axis + 2]), *shape[axis + 2 :]]
        split = [size // factor, factor, *shape[axis + 1 :]]
        return ops.reshape(x, shape=shape[:axis] + (merged if x.rank > 4 or random.random() < 0.5 else split))
    if kind == "operand":
        alike = [value for value in values if value.shape == x.shape]
        return ops.tanh(x) - alike[random.integers(len(alike))] if random.random() < 0.5 else x * alike[0]
    if kind == "constant":
        return x + normal(*(size if isinstance(size, int) and random.random() < 0.5 else 1 for size in shape[axis:]))
    if kind == "slice":
        if isinstance(shape[axis], int) and random.random() < 0.7:
            return ops.slice_axis(x, axis, int(random.integers(shape[axis])), shape[axis], int(random.integers(1, 3)))
        return ops.flip(x, [axis])
    if kind == "join":
        return ops.concatenate(x, x if random.random() < 0.5 else x * 2, axis=axis)
    return ops.reduce_max(x, axes=axis, keepdims=bool(random.integers(2)))


@pytest.mark.parametrize("batch", range(int(os.environ.get("FUSEWRIGHT_VIEW_BATCHES", 4))))
def test_random_chains_keep_their_values(batch):
    for seed in range(50):
        random = np.random.default_rng([batch, seed])
        shape = random.choice([1, 2, 3, 4, 6], random.integers(1, 5)).tolist()
        declared = [f"size_{axis}" if random.random() < 0.25 else size for axis, size in enumerate(shape)]

        def chain(x, random=random):
            values = [x]
            for _ in range(10):
                values.append(random_step(random, values))
            return values[-1]

        optimised(chain, normal(*shape), shapes=[declared], tolerance=0)
