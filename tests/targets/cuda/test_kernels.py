"""Each loop nest against the NumPy interpreter, at sizes that leave partial tiles and need several."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from cuda_checks import check
from support import normal

from fusewright import ops
from fusewright.targets.cuda.kernels import recurrent

EDGES = np.array([0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -3.5, 1e-42, 88.5, -100.0, 1e9, -3e38, np.inf, -np.inf, np.nan])


def integers(dtype, *shape, low=-9, high=9):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def all_pairs(values, dtype):
    return [np.array(column, dtype) for column in zip(*itertools.product(values, repeat=2), strict=True)]


def stacked(*parts):
    """One result, and so one kernel to compile."""
    return ops.concatenate(*(ops.unsqueeze(part, 0) for part in parts), axis=0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float_edges(dtype):
    exact = [ops.maximum, ops.minimum, ops.remainder, ops.modulo, ops.divide]
    x, y = all_pairs(EDGES, dtype)
    check(
        lambda x, y: stacked(*(op(x, y) for op in exact), ops.round(x), ops.sqrt(x), ops.ceil(x), 1 / -x),
        x,
        y,
        tolerance=0,
    )
    functions = [ops.tanh, ops.erf, ops.sigmoid, ops.sin, ops.atan, ops.log, ops.log1p, lambda x: ops.atan(ops.exp(x))]
    check(lambda x: stacked(*(op(x) for op in functions)), EDGES.astype(dtype), tolerance=1e-6)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int64, np.uint64])
def test_integer_edges(dtype):
    limits = np.iinfo(dtype)
    values = [value for value in (limits.min, -7, -1, 0, 1, 2, 64, limits.max) if value >= limits.min]
    operations = [ops.divide, ops.modulo, ops.power, ops.shift_left, ops.shift_right, ops.maximum, ops.multiply]
    check(lambda x, y: stacked(*(op(x, y) for op in operations), ~x), *all_pairs(values, dtype))


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.int64, np.float16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4])
def test_casts_there_and_back(dtype):
    model = check(lambda x: ops.cast(x, dtype=dtype), EDGES.astype(np.float32), tolerance=0)
    check(lambda x: ops.cast(x, dtype=np.float32), model(EDGES.astype(np.float32)), tolerance=0)


def test_movement(symbolic):
    def moved(x, y, indices):
        joined = ops.concatenate(x, ops.transpose(y, permutation=(1, 0)), axis=1)
        padded = ops.pad(ops.pad(joined, low=(1, 2), high=(0, 3), mode="reflect"), low=(2, 0), high=(1, 1))
        return [
            ops.relu(padded),
            ops.gather(joined, indices, axis=1) * 2,
            ops.concatenate(x, ops.flip(x, [0]) + 1, axis=0),
        ]

    check(moved, (37, 19), (5, 37), integers(np.int64, 3, 4, low=-24, high=24), symbolic=(37, 19, 5) * symbolic)


def test_a_concatenation_of_many_parts_goes_in_stages():
    model = check(lambda *parts: ops.concatenate(*parts, axis=1), *[(2, 3)] * 67)
    assert max(len(step.inputs) for step in model.program.steps) == 32


def test_unused_lanes_do_not_fail_the_index_check():
    check(lambda x, indices: ops.gather(x, indices - 100), (4, 3), np.array([100, 103, 99]))


@pytest.mark.parametrize("axes", [(0,), (1, 2), (0, 2), (0, 1, 2)])
def test_reductions(axes, symbolic):
    x = normal(9, 70, 35)
    x[3, 4, 5] = np.nan
    reductions = [ops.reduce_sum, ops.reduce_max]
    check(lambda x: [op(x * 2, axes=axes) + 1 for op in reductions], x, symbolic=(9, 35) * symbolic)


def test_reductions_of_other_kinds():
    check(lambda x: ops.reduce_product(1 + x / 100, axes=1), (3, 2500), tolerance=1e-4)
    check(lambda x: [ops.reduce_sum(x, axes=1), ops.reduce_min(x > -9, axes=0)], integers(np.int8, 5, 300))
    check(lambda x: [ops.reduce_sum(x, axes=1), ops.reduce_max(x, axes=1)], (3, 0), symbolic=[0])


@pytest.mark.parametrize(("shape", "axis"), [((5, 100), 1), ((2, 4500), 1), ((3, 70, 9), 1)])
def test_softmax_and_norms_are_one_kernel_each(shape, axis):
    def both(x, y):
        return [ops.softmax(x * 30, axis=axis), ops.relu(ops.layer_norm(x + y, y, y, axes=axis))]

    assert [step.kind for step in check(both, shape, shape).program.steps] == ["softmax", "layer_norm"]


@pytest.mark.parametrize("flag", [False, True])
def test_ties_and_nan_in_searching_and_sorting(flag):
    x = integers(np.float32, 3, 150)
    x[1, [7, 90]] = np.nan
    check(lambda x: [ops.argmax(x, axis=1, last=flag), ops.argmin(x, axis=0, last=flag)], x)
    check(lambda x: ops.argsort(x, axis=1, descending=flag), x, symbolic=[150] * flag)


def test_running_totals():
    check(lambda x: ops.cumulative(x, axis=1), integers(np.int64, 2, 2100))
    check(lambda x: ops.cumulative(1 + x / 9, axis=0, combiner="multiply"), (70, 40), symbolic=[70])


@pytest.mark.parametrize("reduction", [None, "add"])
def test_scatter_applies_repeated_indices_in_order(reduction):
    indices = np.array([3, -1, 3, 0, 19, 3])
    check(lambda *operands: ops.scatter(*operands, reduction=reduction), (20, 2, 70), indices, (6, 2, 70))


@pytest.mark.parametrize(
    "shapes",
    [[(1, 70), (70, 33)], [(3, 7, 20), (20, 17)], [(2, 1, 18, 5), (3, 5, 20)], [(20,), (2, 20, 3)], [(3, 0), (0, 4)]],
)
def test_matmul(shapes, symbolic):
    model = check(lambda a, b: ops.relu(a @ b + 1), *shapes, symbolic=(0, 1, 3, 18, 20, 70) * symbolic)
    assert [step.kind for step in model.program.steps] == ["gemm"]


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float64])
def test_matmul_of_other_dtypes_is_exact(dtype):
    check(lambda a, b: a @ b, integers(dtype, 5, 40, high=2**20), integers(dtype, 40, 18, high=2**20), tolerance=0)


@pytest.mark.parametrize(
    ("x", "weights", "attributes"),
    [
        ((2, 3, 9, 7), (5, 3, 3, 3), {"low": 1, "high": (1, 0), "strides": (2, 1)}),
        ((1, 32, 9), (6, 16, 3), {"groups": 2, "dilations": 2, "low": 3}),
        ((2, 5, 9, 7), (5, 1, 3, 2), {"groups": 5, "low": 1, "high": 1}),
        ((1, 2, 1, 4, 7), (4, 1, 3, 2, 2), {"groups": 2, "low": 1, "high": 1}),
    ],
)
def test_convolution(x, weights, attributes, symbolic):
    bias = normal(weights[0])
    check(lambda x: ops.relu(ops.conv(x, normal(*weights), bias, **attributes)), x, symbolic=(7, 9) * symbolic)


def test_pools_and_transposed_convolution():
    def network(x):
        x = ops.conv_transpose(x, normal(3, 4, 3, 3), strides=2, low=1)
        return ops.average_pool(ops.max_pool(x - 9, window=3, strides=2, low=1, ceil_mode=True), window=2, low=1)

    check(network, (2, 3, 5, 6), symbolic=[5])


@pytest.mark.parametrize(
    ("mask", "attributes"),
    [(None, {"causal": 2}), (np.bool_, {}), (np.float32, {"zero_masked_rows": True}), (np.bool_, {"fill": -9.0})],
)
def test_attention_with_shared_heads_and_rows_that_see_nothing(mask, attributes):
    visible = integers(np.int8, 35, 41) > 0
    visible[3], visible[4, :33] = False, False
    masks = {None: [], np.bool_: [visible], np.float32: [np.where(visible, 0, -np.inf).astype(np.float32)]}[mask]
    shapes = [(1, 4, 35, 24), (1, 2, 41, 24), (1, 2, 41, 10)]
    model = check(lambda *x: ops.attention(*x, scale=0.3, **attributes), *shapes, *masks, symbolic=[41] * bool(mask))
    assert [step.kind for step in model.program.steps] == ["attention"]


def test_attention_on_tensor_cores_keeps_float32_accuracy():
    check(lambda *x: ops.attention(*x, scale=0.3), *[(1, 1, 40, 24)] * 3, precision="bfloat16x6", tolerance=2e-6)


def test_a_long_window_is_summed_in_blocks():
    check(lambda x: ops.average_pool(x, window=300, strides=7), (1, 2, 310))


@pytest.mark.parametrize("width", [128, 130])
def test_attention_with_wide_heads(width):
    check(lambda x: ops.attention(x, x, x, scale=0.01), (1, 1, 70, width))


def layer(cell, width, directions=1, peepholes=False, **attributes):
    rows = {"lstm": 4, "gru": 3, "rnn": 1}[cell] * width
    weights = [normal(directions, *shape) / 6 for shape in ((rows, 3), (rows, width), (2 * rows,))]

    def run(x, state, lengths=None):
        lstm = [state, normal(directions, 3 * width) if peepholes else None] if cell == "lstm" else []
        return ops.recurrent(x, *weights, lengths, state, *lstm, cell=cell, **attributes)

    return run


@pytest.mark.parametrize(("width", "register_bytes"), [(20, 2**17), (10, 0)], ids=["in registers", "a launch a step"])
@pytest.mark.parametrize(
    ("cell", "attributes"),
    [
        ("lstm", {"peepholes": True, "direction": "reverse"}),
        ("gru", {}),
        ("gru", {"reset_after": True}),
        ("rnn", {"directions": 2, "direction": "bidirectional", "activations": ("relu", "tanh")}),
    ],
)
def test_recurrent_layers_are_a_matmul_and_a_time_loop(cell, attributes, width, register_bytes, monkeypatch):
    monkeypatch.setattr(recurrent, "REGISTER_BYTES", register_bytes)
    state, lengths = (attributes.get("directions", 1), 4, width), [np.int32([3, 0, 1, 2])] * bool(attributes)
    model = check(layer(cell, width, **attributes), (3, 4, 3), state, *lengths, symbolic=[4])
    assert [step.kind for step in model.program.steps if step.anchor] == ["gemm", "time_steps"]


def test_a_layer_wider_than_one_load_of_a_warp():
    check(layer("rnn", 130), (2, 1, 3), (1, 1, 130))


@pytest.mark.parametrize("width", [64, 65])
def test_a_sequence_of_no_steps_keeps_its_first_states(width, symbolic):
    check(layer("lstm", width), (0, 5, 3), (1, 5, width), symbolic=[0] * symbolic)
