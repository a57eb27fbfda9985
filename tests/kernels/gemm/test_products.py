import numpy as np
import pytest
from machines import check, integers, kinds
from support import normal

import fusewright as fw
from fusewright import ops


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 70, 33), (7, 1, 1), (50, 129, 97), (13, 0, 5), (0, 3, 9), (200, 64, 48)]
)
def test_dense_layer(rows, depth, columns, machine, symbolic):
    weights, bias = normal(depth, columns), normal(columns)
    check(lambda x: ops.gelu(x @ weights + bias), (rows, depth), machine=machine, symbolic=[0] * symbolic)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((2, 3, 9, 20), (3, 20, 17)),
        ((9, 20), (4, 20, 17)),
        ((20,), (2, 20, 5)),
        ((2, 5, 20), (20,)),
        ((2, 20), (20, 31)),
    ],
)
def test_two_variable_operands(left, right, symbolic):
    check(ops.matmul, left, right, symbolic=range(4) if symbolic else ())


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.int32, np.int64, np.uint32])
def test_integer_products_wrap(dtype):
    check(ops.matmul, integers(dtype, 7, 9), integers(dtype, 9, 11, seed=1))


def test_float64_keeps_its_digits(machine):
    check(
        ops.matmul, normal(9, 30, dtype=np.float64), normal(30, 21, dtype=np.float64), machine=machine, tolerance=1e-13
    )


@pytest.mark.parametrize("depth", [64, 37])
def test_quantised_products_cannot_saturate(depth, machine):
    weights = np.where(integers(np.int8, depth, 19) < 0, np.int8(-128), np.int8(127))
    x = np.maximum(integers(np.uint8, 11, depth), 250)
    check(lambda x: ops.integer_matmul(x, weights, np.array(0, np.uint8), integers(np.int8, 19)), x, machine=machine)


@pytest.mark.parametrize(
    ("queries", "keys", "depth", "width"), [(1, 37, 16, 24), (33, 200, 12, 9), (48, 48, 32, 32), (9, 0, 4, 4)]
)
def test_attention(queries, keys, depth, width, machine, symbolic):
    shapes = (2, 4, queries, depth), (2, 2, keys, depth), (2, 2, keys, width), (2, 1, queries, keys)

    def attend(query, key, value, mask):
        mask = ops.assume_shape(mask, shape=(2, 1, query.shape[2], key.shape[2]))
        return ops.attention(query, key, value, mask, scale=0.3)

    check(attend, *shapes, machine=machine, symbolic=[2] * symbolic)


@pytest.mark.parametrize("queries", [2, 130])
@pytest.mark.parametrize("causal", [0, -3, 70])
@pytest.mark.parametrize("zero_masked_rows", [False, True])
def test_attention_with_rows_that_see_nothing(queries, causal, zero_masked_rows):
    mask = normal(queries, 200) > 0
    mask[1], mask[:, :100] = False, mask[:, :100] & (np.arange(queries)[:, None] % 2 == 1)
    options = {"scale": 0.5, "causal": causal, "zero_masked_rows": zero_masked_rows}
    check(
        lambda *operands: ops.attention(*operands, **options), (1, 2, queries, 8), (1, 2, 200, 8), (1, 2, 200, 8), mask
    )


@pytest.mark.parametrize(("cell", "gates"), [("lstm", 4), ("gru", 3), ("rnn", 1)])
@pytest.mark.parametrize(("direction", "width"), [("reverse", 21), ("bidirectional", 96)])
def test_recurrent_layer(cell, gates, direction, width, machine):
    count = 1 + (direction == "bidirectional")
    weights = (
        normal(count, gates * width, 10),
        normal(count, gates * width, width) / 8,
        normal(count, 2 * gates * width),
    )

    def layer(x):
        return ops.recurrent(x, *weights, cell=cell, direction=direction, reset_after=cell == "gru")

    check(layer, (5, 7, 10), machine=machine, symbolic=[0, 1] * (width == 21))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_weights_are_packed_at_compile_time_when_the_depth_is_open(dtype):
    x, weights = ops.input("x", ["rows", "depth"]), normal(384, 384).astype(dtype).astype(np.float32)
    assert kinds(fw.Graph([x], x @ weights)) == ["gemm"]
    check(lambda x: x @ weights, (5, 384), symbolic=[0, 1])


def test_attention_among_channels_is_plain_products(machine):
    def attend(*operands):
        return ops.attention(*operands, scale=0.03)

    shape = (1, 2, 12, 1100)
    check(attend, shape, shape, shape, machine=machine)
    x = ops.input("x", shape)
    assert "tiled_attention" not in kinds(fw.Graph([x], attend(x, x, x)), machine)
