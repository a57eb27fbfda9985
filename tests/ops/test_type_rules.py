"""Symbolic result types, and the errors for operands that do not suit an op."""

import numpy as np
import pytest
from gradient_checks import evaluate
from support import normal

import fusewright as fw
from fusewright import ops
from fusewright.ir import STRING, symbol

B, S, P = map(symbol, "BSP")


def tensor(*shape, dtype=np.float32):
    return ops.input("x", shape, dtype)


def indices(*shape):
    return tensor(*shape, dtype=np.int64)


@pytest.mark.parametrize(
    ("value", "want"),
    [
        (ops.reshape(tensor(B, S, 12), shape=(-1, 3)), (B * S * 4, 3)),
        (ops.reshape(tensor(B, S + P, 12), shape=(B, S + P, -1, 4)), (B, S + P, 3, 4)),
        (ops.concatenate(tensor(B, S), tensor(2, P), axis=1), (2, S + P)),
        (ops.pad(tensor(S), low=[1], high=[P]), (S + P + 1,)),
        (ops.slice_axis(tensor(S), 0, 0, S, 2), ((S + 1) // 2,)),
        (tensor(B, 1, S, 4) @ tensor(3, 4, P), (B, 3, S, P)),
        (tensor(4) @ tensor(B, 4, P), (B, P)),
        (ops.gather(tensor(2, 9, 3), indices(B, S), axis=1), (2, B, S, 3)),
        (ops.conv(tensor(B, 3, S), tensor(8, 3, 3), strides=2, low=1, high=1), (B, 8, (S + 1) // 2)),
        (ops.conv_transpose(tensor(B, 3, S), tensor(3, 8, 2), strides=2), (B, 8, S * 2)),
        (ops.max_pool(tensor(B, 3, S), window=2, strides=2), (B, 3, S // 2)),
    ],
)
def test_symbolic_shapes(value, want):
    assert value.shape == want


def test_numbers_take_the_dtype_of_their_neighbour():
    assert (tensor(2, dtype=np.float16) * 0.5).dtype == np.float16
    assert (1 - tensor(2, dtype=np.uint8)).dtype == np.uint8
    assert (tensor(2) / S).dtype == np.float32
    assert [ops.constant(data).dtype for data in (1.5, np.float64(1.5), 1, "a")] == [
        "float32",
        "float64",
        "int64",
        STRING,
    ]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tensor(2) + indices(2), "add: the operands differ in dtype"),
        (lambda: indices(2) * 0.5, "cast first"),
        (lambda: tensor(2, dtype=np.int8) + 300, "300"),
        (lambda: ops.constant([[1], [2, 3]]), "a constant cannot be made"),
        (lambda: ops.exp(indices(2)), "works on floats"),
        (lambda: ops.exp(tensor(2), tensor(2)), "its inputs are x"),
        (lambda: ops.exp(tensor(2), base=2), "no attribute 'base'"),
        (lambda: ops.reshape(tensor(2)), "'shape' is missing"),
        (lambda: ops.where(tensor(2), 1, 2), "must be boolean"),
        (lambda: ops.cast(tensor(2), dtype="real"), "no dtype"),
        (lambda: ops.bitcast(tensor(2), dtype=np.int8), "differ in width"),
        (lambda: ops.reshape(tensor(2, 3), shape=(4, -1)), "number of elements"),
        (lambda: ops.reshape(tensor(2, 3), shape=(-1, -1)), "a size"),
        (lambda: ops.reshape(tensor(0, 3), shape=(0, -1)), "could be any size"),
        (lambda: ops.transpose(tensor(2, 3), permutation=(0, 0)), "no permutation"),
        (lambda: ops.broadcast_to(tensor(2, 3), shape=(3,)), "more axes"),
        (lambda: ops.broadcast_to(tensor(1), shape=(2**40,)), "past the limit"),
        (lambda: ops.slice(tensor(4), starts=[2], sizes=[3]), "end of the slice"),
        (lambda: ops.slice(tensor(4), starts=[1], sizes=[3], steps=[-1]), "index of the slice"),
        (lambda: ops.slice(tensor(4), starts=[1], sizes=[3], steps=[0]), "cannot be zero"),
        (lambda: ops.concatenate(axis=0), "at least one part"),
        (lambda: ops.concatenate(tensor(2, 3), tensor(2, 4), axis=0), "axis 1 of the parts"),
        (lambda: ops.pad(tensor(2), low=[-1], high=[0]), "the padding"),
        (lambda: ops.pad(tensor(0), low=[1], high=[0], mode="edge"), "padded by edge"),
        (lambda: ops.reduce_sum(tensor(2), axes=1), "no axis 1"),
        (lambda: ops.argmax(tensor(0), axis=0), "length of the axis"),
        (lambda: ops.gather(tensor(2), tensor(2)), "works on integers"),
        (lambda: ops.gather_elements(tensor(2, 2), indices(1, 3)), "a size of the indices"),
        (lambda: ops.scatter(tensor(4, 2), indices(3), tensor(2, 2)), "a size of the updates"),
        (lambda: tensor(2, 3) @ tensor(2, 3), "inner sizes"),
        (lambda: tensor() @ tensor(2), "a scalar is no matrix"),
        (lambda: ops.conv(tensor(1, 3, 5), tensor(4, 2, 3)), "input's channels"),
        (lambda: ops.conv(tensor(1, 3, 2), tensor(4, 3, 3)), "window must fit"),
        (lambda: ops.conv(tensor(1, 3, 5), tensor(4, 3, 3), tensor(3)), "length of the bias"),
        (lambda: ops.conv(tensor(1, 4, 5), tensor(3, 2, 3), groups=2), "groups"),
        (lambda: ops.max_pool(tensor(1, 3, 5), window=2, strides=0), "strides"),
        (lambda: ops.attention(*[tensor(2, 3, 4)] * 3, scale=1.0), "four axes"),
        (lambda: ops.attention(tensor(1, 3, 2, 4), *[tensor(1, 2, 2, 4)] * 2, scale=1.0), "attention"),
        (lambda: ops.as_size(indices(1)), "int64 scalar"),
    ],
)
def test_errors_when_building(build, message):
    with pytest.raises(fw.Error, match=message):
        build()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.gather(x, [3]), "gather.*out of range"),
        (lambda x: ops.gather_elements(x, [-4]), "gather_elements.*out of range"),
        (lambda x: ops.scatter(x, [3], normal(1)), "scatter.*out of range"),
        (lambda x: ops.reshape(x, shape=(-1, 2)), r"reshape.*'a' of shape \[3\]"),
        (lambda x: ops.slice_axis(x, 0, 0, 4), r"slice.*'a' of shape \[3\]"),
        (lambda x: x @ normal(4), r"matmul.*'a' of shape \[3\]"),
    ],
)
def test_errors_when_running(function, message):
    with pytest.raises(fw.Error, match=message):
        evaluate(function, normal(3), shapes=[("N",)])
