"""Branches, loops and sizes that depend on data."""

import numpy as np
import pytest
from gradient_checks import evaluate

import fusewright as fw
from fusewright import ops
from fusewright.ir import symbol

X = np.float32([1, -2, 3])


@pytest.mark.parametrize(("flag", "want"), [(True, [1, 3]), (False, [1, -2, 3, 1, -2, 3])])
def test_branches_may_differ_in_shape(flag, want, target):
    def function(x, flag):
        (y,) = ops.if_else(
            flag, lambda: ops.gather(x, ops.true_positions(x > 0)), lambda: ops.concatenate(x, x, axis=0)
        )
        return y, ops.as_value(y.shape[0])

    got, length = evaluate(function, X, flag, target=target)
    assert (got.tolist(), length) == (want, len(want))


@pytest.mark.parametrize("count", [-1, 0, 1, 4])
def test_a_loop_carries_and_collects(count, target):
    def function(x, limit):
        return ops.while_loop(lambda turn, total: (True, total + x, total * ops.cast(turn, dtype=x.dtype)), [x], limit)

    total, collected = evaluate(function, X, count, target=target)
    turns = np.arange(count).reshape(-1, 1)
    np.testing.assert_array_equal(total, X * (len(turns) + 1))
    np.testing.assert_array_equal(collected, X * (turns + 1) * turns)


def test_a_counted_loop_has_a_known_length():
    assert ops.while_loop(lambda turn: (True, turn), [], symbol("T"))[0].shape == (symbol("T"),)
    assert ops.while_loop(lambda turn: (True, turn), [], -2)[0].shape == (0,)


def test_a_loop_stops_on_its_condition(target):
    def collatz(start):
        def step(_, number):
            following = ops.where(ops.equal(number & 1, 0), number / 2, number * 3 + 1)
            return following > 1, following, following

        return ops.while_loop(step, [start], 1000, start > 1)[1]

    assert evaluate(collatz, 6, target=target).tolist() == [3, 10, 5, 16, 8, 4, 2, 1]
    assert evaluate(collatz, 1, target=target).tolist() == []


def test_states_may_grow(target):
    def function(x):
        return ops.while_loop(lambda _, a, b: (True, ops.concatenate(a, x, axis=0), a), [x, x], 3)

    longer, shorter = evaluate(function, X, target=target)
    assert (longer.tolist(), shorter.tolist()) == (X.tolist() * 4, X.tolist() * 3)


def test_nested_bodies_see_outer_values_and_sizes(target):
    def function(x, count):
        size = ops.as_size(count)

        def step(turn, total):
            return True, *ops.if_else(turn < 1, lambda: total + ops.reduce_sum(ops.iota(size=size)), lambda: total * x)

        return ops.while_loop(step, [0], size)

    assert evaluate(function, 10, 3, target=target) == 300


def test_a_size_from_data_must_be_valid(target):
    with pytest.raises(fw.Error, match="-1|size"):
        evaluate(lambda count: ops.iota(size=ops.as_size(count)), -1, target=target)


def test_collected_values_must_keep_their_shape():
    with pytest.raises(fw.Error, match="changes its shape"):
        evaluate(lambda limit: ops.while_loop(lambda turn: (True, ops.iota(size=ops.as_size(turn))), [], limit), 2)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x, flag: ops.if_else(x, lambda: x, lambda: x), "condition must be a scalar of bool"),
        (lambda x, flag: ops.if_else(flag, lambda: [x, x], lambda: x), "number of results"),
        (lambda x, flag: ops.if_else(flag, lambda: x, lambda: x > 0), "cannot be both"),
        (lambda x, flag: ops.while_loop(lambda _, y: (True, y > 0), [x], 2), "cannot be both"),
        (lambda x, flag: ops.while_loop(lambda _, y: y, [x], 2), "a condition and 1 states"),
        (lambda x, flag: ops.while_loop(lambda _, y: (y, y), [x], 2), "body's condition"),
    ],
)
def test_ill_formed_control_flow(build, message):
    with pytest.raises(fw.Error, match=message):
        build(ops.input("x", [3]), ops.input("flag", [], bool))
