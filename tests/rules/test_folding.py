import numpy as np
import pytest
from rule_checks import optimised, remaining
from support import normal

import fusewright as fw
from fusewright import ops
from fusewright.evaluate import interpret

X, LARGE = normal(2, 64), normal(64, 64)


def test_constants_are_folded_and_equal_nodes_merged():
    assert remaining(lambda x: ops.exp(x + ops.sqrt(ops.constant(4.0))) * ops.exp(x + 2), X) == "add exp multiply"


def test_nodes_that_differ_in_an_attribute_or_in_the_sign_of_zero_stay_apart():
    assert remaining(lambda x: [ops.softmax(x, axis=0), ops.softmax(x, axis=1)], X) == "softmax softmax"
    assert remaining(lambda x: [x / 0.0, x / -0.0], X) == "divide divide"


def test_a_transposed_weight_is_a_view_that_its_users_share():
    def twice(x):
        return ops.tanh(x @ ops.transpose(LARGE, permutation=(1, 0))) @ ops.transpose(LARGE, permutation=(1, 0))

    (weights,) = (node.output.constant for node in optimised(twice, X).nodes if node.op is ops.constant_op)
    assert np.shares_memory(weights, LARGE)


@pytest.mark.parametrize(
    ("constant", "left"),
    [
        (lambda: ops.full([64, 64], 1.0) * 3, "broadcast_to"),
        (lambda: ops.reshape(ops.full([16, 256], 2.0), shape=(64, 64)), "broadcast_to"),
        (lambda: ops.constant(LARGE[:1]) + LARGE[:, :1], "add"),
        (lambda: ops.dequantize(np.ones((64, 64), np.int8), ops.constant(0.5)), "dequantize"),
        (lambda: ops.cast(LARGE.astype(np.float16), dtype=np.float32), "cast"),
    ],
)
def test_folding_never_makes_a_model_larger(constant, left):
    assert remaining(lambda x: x @ constant(), X) == f"{left} matmul"


def test_shared_weights_are_not_stored_twice():
    assert remaining(lambda x: ops.tanh(x @ LARGE) @ ops.exp(LARGE), X) == "matmul tanh exp matmul"


def test_half_floats_are_not_rounded_early():
    big = ops.constant(np.float16(60000))
    assert remaining(lambda x: x * (big * big / big), np.float16([0.5])) == "multiply divide multiply"


def test_a_constant_that_fails_is_left_to_the_run():
    graph = fw.optimize(fw.Graph([], ops.gather(X, np.int64(7))))
    with pytest.raises(fw.Error, match="out of range"):
        interpret(graph, {})


def test_a_known_branch_is_taken():
    assert remaining(lambda x: ops.if_else(ops.constant(1) < 2, lambda: [ops.exp(x)], lambda: [-x]), X) == "exp"


def one_hot_product(indices, table, classes=None):
    classes = np.arange(len(table), dtype=indices.dtype) if classes is None else classes
    return ops.cast(ops.equal(ops.unsqueeze(indices, -1), classes), dtype=np.float32) @ table


@pytest.mark.parametrize("dtype", [np.int32, np.uint8, np.uint64])
def test_a_one_hot_product_is_a_lookup_in_which_unknown_classes_give_zeros(dtype):
    indices, table = np.array([[0, 4, 5, -1, -5, 99]]).astype(dtype), normal(5, 3)
    assert remaining(lambda x: ops.gelu(one_hot_product(x, table) + normal(1, 1, 3)), indices) == "cast clip gather"


def test_lookalikes_of_a_lookup():
    indices, table = np.array([0, 1, 2]), normal(3, 3)
    assert "matmul" in remaining(lambda x: one_hot_product(x, table, np.array([0, 2, 1])), indices)
    assert "matmul" in remaining(lambda x: one_hot_product(x, np.where(np.eye(3), np.inf, table)), indices)
    assert remaining(lambda x: ops.gather(table, x) + normal(3, 1), indices) == "gather add"
