"""What each op computes in the interpreter, against PyTorch or values worked out by hand."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch
from gradient_checks import graph_of
from support import assert_close, normal, run
from torch.nn import functional

import fusewright as fw
from fusewright import ops

SPECIAL = np.float32([-np.inf, -200, -2.5, -1, -0.5, -1e-6, 0, 1e-6, 0.5, 1, 1.5, 2.5, 200, np.inf, np.nan])
ORDINARY = np.linspace(-8, 8, 33, dtype=np.float32)
CUBE = normal(3, 4, 5)
TIES = np.float32([[1, 3, 3, 0, 0], [2, np.nan, 2, np.nan, 1]])


def check(function, arrays, want, tolerance=1e-5):
    """`want` is the result, or a function of PyTorch tensors. The inferred type must be the result's too."""
    graph, feed = graph_of(function, arrays)
    if callable(want):
        want = want(*map(torch.tensor, feed.values())).numpy()
    (got,), (result,) = run(graph, feed, "interpreter", optimize=False), graph.outputs.values()
    assert_close(got, want, tolerance)
    assert result.dtype == got.dtype
    assert all(size == actual for size, actual in zip(result.shape, got.shape, strict=True) if isinstance(size, int))


UNARY = """negative absolute floor ceil round sqrt exp expm1 log log1p sigmoid erf sin cos tan asin acos atan sinh cosh
tanh asinh acosh atanh relu"""


@pytest.mark.parametrize("name", UNARY.split())
def test_unary_ops(name):
    got = run(*graph_of(getattr(ops, name), [SPECIAL]), "interpreter")[0]
    np.testing.assert_allclose(got, getattr(torch, name)(torch.tensor(SPECIAL)), rtol=1e-6, atol=1e-30)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        *(
            (name, name)
            for name in ["add", "subtract", "multiply", "divide", "maximum", "minimum", "less", "less_equal"]
        ),
        ("equal", "eq"),
        ("power", "pow"),
        ("remainder", "fmod"),
        ("modulo", "remainder"),
    ],
)
def test_binary_ops(ours, theirs):
    check(
        getattr(ops, ours),
        [np.float32([[-3], [-0.5], [0], [2], [np.nan]]), np.float32([-2, 0, 0.5, 2])],
        getattr(torch, theirs),
    )


@pytest.mark.parametrize(
    ("op", "x", "y", "want"),
    [
        (ops.divide, [7, -7, 7, -7, 1, -128], [2, 2, -2, -2, 0, -1], [3, -3, -3, 3, 0, -128]),
        (ops.remainder, [7, -7, 7, 1], [3, 3, -3, 0], [1, -1, 1, 0]),
        (ops.modulo, [7, -7, 7, 1], [3, 3, -3, 0], [1, 2, -2, 0]),
        (ops.power, [2, -2, 2, -1, -1, 1, 0], [3, 3, -1, -3, -2, -5, 0], [8, -8, 0, -1, 1, 1, 1]),
        (ops.add, [127], [1], [-128]),
        (ops.shift_left, [1, 1], [3, 8], [8, 0]),
        (ops.shift_right, [-8, 8], [1, 9], [-4, 0]),
        (ops.bitwise_xor, [12], [10], [6]),
    ],
)
def test_integer_arithmetic(op, x, y, want):
    check(op, [np.int8(x), np.int8(y)], np.int8(want))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64, np.uint64, ml_dtypes.int4])
def test_casts_to_integers_truncate_and_saturate(dtype):
    low, high = int(ml_dtypes.iinfo(dtype).min), int(ml_dtypes.iinfo(dtype).max)
    x = np.float32([2.9, -2.9, np.nan, np.inf, -np.inf, 1e30, -1e30])
    check(partial(ops.cast, dtype=dtype), [x], np.array([2, max(-2, low), 0, high, low, high, low], dtype))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (ops.gelu, functional.gelu),
        (partial(ops.gelu, approximate=True), partial(functional.gelu, approximate="tanh")),
        (ops.silu, functional.silu),
        (ops.softplus, functional.softplus),
        (ops.hard_swish, functional.hardswish),
        (partial(ops.hard_sigmoid, alpha=1 / 6), functional.hardsigmoid),
        (partial(ops.elu, alpha=0.3), partial(functional.elu, alpha=0.3)),
        (lambda x: ops.leaky_relu(x, 0.2), lambda x: functional.leaky_relu(x, 0.2)),
        (lambda x: ops.clip(x, -1, 2), lambda x: x.clamp(-1, 2)),
        (lambda x: ops.clip(x, 2, -1), lambda x: x.clamp(2, -1)),
        (ops.sign, torch.sign),
    ],
)
def test_activations(ours, theirs):
    check(ours, [ORDINARY], theirs)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (partial(ops.reshape, shape=(-1, 6)), lambda x: x.reshape(10, 6)),
        (partial(ops.transpose, permutation=(2, 0, 1)), lambda x: x.permute(2, 0, 1)),
        (partial(ops.broadcast_to, shape=(2, 3, 4, 5)), lambda x: x.expand(2, 3, 4, 5)),
        (partial(ops.slice, starts=(2, 1, 4), sizes=(1, 2, 3), steps=(1, 2, -2)), lambda x: x.flip(2)[2:, 1::2, ::2]),
        (partial(ops.slice, starts=(7, 0, 0), sizes=(0, 4, 5)), lambda x: x[:0]),
        (lambda x: ops.slice_axis(x, -1, 1, 5, 3), lambda x: x[..., 1:5:3]),
        (lambda x: ops.flip(x, [0, -1]), lambda x: x.flip(0, 2)),
        (lambda x: ops.move_axis(x, 0, -1), lambda x: x.movedim(0, -1)),
        (lambda x: ops.squeeze(ops.unsqueeze(ops.unsqueeze(x, -1), 1), 4), lambda x: x[:, None]),
        (lambda x: ops.concatenate(x, -x, axis=-2), lambda x: torch.cat([x, -x], 1)),
        (
            lambda x: ops.pad(x, 7, low=(1, 0, 2), high=(0, 3, 1)),
            lambda x: functional.pad(x, (2, 1, 0, 3, 1, 0), value=7),
        ),
        *(
            (
                partial(ops.pad, low=(0, 1, 2), high=(0, 3, 0), mode=ours),
                partial(functional.pad, pad=(2, 0, 1, 3), mode=theirs),
            )
            for ours, theirs in [("edge", "replicate"), ("reflect", "reflect"), ("wrap", "circular")]
        ),
        (ops.reduce_sum, torch.sum),
        (partial(ops.reduce_sum, axes=()), torch.clone),
        (partial(ops.reduce_mean, axes=(0, -1), keepdims=True), lambda x: x.mean((0, 2), True)),
        (partial(ops.reduce_product, axes=1), lambda x: x.prod(1)),
        (partial(ops.reduce_max, axes=(0, 1)), lambda x: x.amax((0, 1))),
        (partial(ops.reduce_min, axes=2), lambda x: x.amin(2)),
        (partial(ops.cumulative, axis=1), lambda x: x.cumsum(1)),
        (partial(ops.cumulative, axis=-1, combiner="multiply"), lambda x: x.cumprod(2)),
        (lambda x: ops.gather(x, [[0, -1], [2, 2]], axis=1), lambda x: x[:, torch.tensor([[0, -1], [2, 2]])]),
        (lambda x: ops.gather(x, -1), lambda x: x[-1]),
        (lambda x: ops.gather_elements(x, [[[3], [0]]], axis=2), lambda x: x.gather(2, torch.tensor([[[3], [0]]]))),
        (lambda x: ops.softmax(x * 100, axis=1), lambda x: (x * 100).softmax(1)),
        (lambda x: ops.log_softmax(x * 100), lambda x: (x * 100).log_softmax(2)),
        (lambda x: x @ ops.move_axis(x, 1, 2), lambda x: x @ x.mT),
        (lambda x: ops.where(x > 0, x, -np.inf), lambda x: torch.where(x > 0, x, -np.inf)),
        (partial(ops.bitcast, dtype=np.int32), lambda x: x.view(torch.int32)),
    ],
)
def test_ops_on_one_tensor(ours, theirs):
    check(ours, [CUBE], theirs)


@pytest.mark.parametrize(
    ("function", "want"),
    [
        (partial(ops.argmax, axis=1), [1, 1]),
        (partial(ops.argmax, axis=1, last=True, keepdims=True), [[2], [3]]),
        (partial(ops.argmin, axis=1), [3, 1]),
        (ops.argsort, [[3, 4, 0, 1, 2], [4, 0, 2, 1, 3]]),
        (partial(ops.argsort, descending=True), [[1, 2, 0, 3, 4], [1, 3, 0, 2, 4]]),
        (partial(ops.reduce_max, axes=1), np.float32([3, np.nan])),
        (lambda x: ops.true_positions(ops.reshape(ops.is_nan(x), shape=[10])), [6, 8]),
        (lambda x: ops.true_positions(ops.reshape(x > 9, shape=[10])), np.int64([])),
    ],
)
def test_ties_and_nan(function, want):
    check(function, [TIES], want)


@pytest.mark.parametrize(
    ("op", "dtype", "want"),
    [
        (ops.reduce_sum, np.float32, 0),
        (ops.reduce_product, np.int32, 1),
        (ops.reduce_max, np.float32, -np.inf),
        (ops.reduce_min, np.int8, 127),
        (ops.reduce_min, bool, True),
        (ops.reduce_mean, np.float32, np.nan),
    ],
)
def test_reducing_nothing(op, dtype, want):
    check(partial(op, axes=1), [np.zeros((2, 0), dtype)], np.full(2, want, dtype))


@pytest.mark.parametrize(
    ("reduction", "want"),
    [(None, [5, 2, 0]), ("add", [6, 2, 7]), ("multiply", [5, 2, 0]), ("maximum", [5, 2, 4]), ("minimum", [1, 2, 0])],
)
def test_scatter_applies_repeated_indices_in_turn(reduction, want):
    check(partial(ops.scatter, reduction=reduction), [[1, 2, 3], [2, 0, -1], [4, 5, 0]], want)


def test_norms():
    scale, bias, channel = normal(4, 5), normal(4, 5, seed=1), [normal(4, seed=seed) for seed in range(3)]
    check(
        partial(ops.layer_norm, axes=(1, 2)),
        [CUBE + 10, scale, bias],
        lambda x, *rest: functional.layer_norm(x, (4, 5), *rest),
    )
    check(ops.rms_norm, [CUBE, scale[0]], lambda x, scale: functional.rms_norm(x, (5,), scale, 1e-5))
    check(
        ops.batch_norm,
        [CUBE, *channel, np.exp(normal(4))],
        lambda x, scale, bias, mean, variance: functional.batch_norm(x, mean, variance, scale, bias),
    )


def test_attention():
    operands = [normal(2, 4, 3, 8), normal(2, 2, 5, 8), normal(2, 2, 5, 6)]
    theirs = partial(functional.scaled_dot_product_attention, scale=0.3, enable_gqa=True)
    check(partial(ops.attention, scale=0.3), [*operands, normal(3, 5)], theirs)
    check(partial(ops.attention, scale=0.3, causal=0), operands, partial(theirs, is_causal=True))
    check(partial(ops.attention, scale=0.3), [*operands, normal(3, 5) > -0.5], theirs)
    hidden_row = np.float32([[0], [-np.inf], [0]]) + normal(3, 5)
    check(partial(ops.attention, scale=0.3, zero_masked_rows=True), [*operands, hidden_row], theirs)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("step", "gap", "edge", "groups"), [(1, 1, 0, 1), (2, 1, 1, 2), (3, 2, 2, 4)])
def test_convolutions(rank, step, gap, edge, groups):
    x, weights = normal(2, 4, *(7, 6, 5)[:rank]), normal(4, 4 // groups, *(3, 2, 3)[:rank])
    ours = {"strides": step, "dilations": gap, "low": edge, "high": edge, "groups": groups}
    theirs = {"stride": step, "dilation": gap, "padding": edge, "groups": groups}
    check(partial(ops.conv, **ours), [x, weights, normal(4)], partial(getattr(functional, f"conv{rank}d"), **theirs))
    check(
        partial(ops.conv_transpose, **{**ours, "high": edge - (step - 1)}),
        [x, weights, normal(4)],
        partial(getattr(functional, f"conv_transpose{rank}d"), **theirs, output_padding=step - 1),
    )


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize(("window", "step", "edge"), [(2, 2, 0), (3, 2, 1), (2, 3, 1), (3, 1, 1), (1, 4, 0)])
def test_pools(window, step, edge, ceil_mode):
    x = [normal(2, 3, 7, 8) - 3]
    ours = {"window": window, "strides": step, "low": edge, "high": edge, "ceil_mode": ceil_mode}
    theirs = {"kernel_size": window, "stride": step, "padding": edge, "ceil_mode": ceil_mode}
    for gap in (1, 2):
        check(partial(ops.max_pool, **ours, dilations=gap), x, partial(functional.max_pool2d, **theirs, dilation=gap))
    for counted in (False, True):
        average = partial(functional.avg_pool2d, **theirs, count_include_pad=counted)
        check(partial(ops.average_pool, **ours, count_padding=counted), x, average)


def test_quantising_rounds_halves_to_even_and_saturates():
    x, scale, zero = np.float32([0.25, 0.75, -0.25, 500, -500]), np.float32(0.5), np.uint8(101)
    check(ops.quantize, [x, scale, zero], np.uint8([101, 103, 101, 255, 0]))
    check(ops.dequantize, [np.uint8([0, 101, 255]), scale, zero], np.float32([-50.5, 0, 77]))


def test_integer_products_subtract_zero_points_first():
    a, b = np.uint8([[255, 0]]), np.int8([[-128], [127]])
    check(ops.integer_matmul, [a, b, np.uint8(1), np.int8(-1)], np.int32([[254 * -127 - 128]]))
    filters, zeros = np.int8([[[1, 2]], [[3, 4]]]), np.int8([0, 3])
    check(partial(ops.integer_conv, low=1), [a[None], filters, np.uint8(5), zeros], np.int32([[[500, 240], [250, -5]]]))


def test_a_pool_far_larger_than_its_image_visits_only_the_image():
    x = np.arange(12, dtype=np.float32).reshape(1, 1, 3, 4)
    pooled = ops.sum_pool(x, window=10**6, strides=10**6, ceil_mode=True)
    assert fw.compile(fw.Graph([], pooled), target="interpreter")().item() == 66
