"""First and second derivatives of every op, against finite differences."""

from functools import partial

import numpy as np
import pytest
from gradient_checks import check_gradients, graph_of
from support import normal

from fusewright import ops
from fusewright.ir import Op
from fusewright.ops.algebra import determinant, einsum
from fusewright.ops.fourier import fourier_transform
from fusewright.ops.resize import resize
from fusewright.ops.sampling import sample
from fusewright.ops.selection import top_k

INDICES = np.array([[2, 0], [-1, 2]])
ROWS = np.array([1, 3, 1, -4, 1])
WITH_ZEROS = np.array([[2.0, 3, -1, 0.5], [2, 0, -1, 3], [0, 2, 0, 3], [0, 0, 0, 2]])
MASK = np.array([[True, False, True], [False, False, True]])


def between(low, high, *shape):
    return np.random.default_rng(shape).uniform(low, high, shape)


def case(function, *operands, shapes=None, **attributes):
    """Operands are arrays, or the shapes of random ones."""
    arrays = [
        normal(*item, seed=position, dtype=np.float64) if isinstance(item, tuple) else item
        for position, item in enumerate(operands)
    ]
    name = function.name if isinstance(function, Op) else function.__name__.strip("<>")
    return pytest.param(partial(function, **attributes), arrays, shapes, id=name)


UNARY = "negative absolute exp expm1 sigmoid erf sin cos atan sinh cosh tanh asinh relu silu softplus gelu hard_swish"
PLACEMENTS = [
    {},
    {"low": 1, "high": (0, 1)},
    {"low": (3, 0), "high": 4},
    {"strides": 2, "low": 1, "high": 1},
    {"strides": (3, 2)},
    {"strides": (1, 4), "dilations": (2, 1), "high": (1, 0)},
    {"dilations": 2, "low": 2, "high": 2},
]
POOLS = [
    {"window": 2, "strides": 2},
    {"window": 2, "strides": 2, "ceil_mode": True},
    {"window": 3, "strides": 2, "low": 1, "high": 1},
    {"window": (3, 2), "dilations": (1, 2)},
    {"window": (1, 2), "strides": 3, "high": (0, 1), "ceil_mode": True},
]
IMAGE = [("N", 4, "H", "W")]
CASES = [
    *(case(getattr(ops, name), between(-4, 4, 3, 4)) for name in UNARY.split()),
    *(case(op, between(1.1, 3, 5)) for op in (ops.sqrt, ops.log, ops.log1p, ops.acosh)),
    *(case(op, between(-0.9, 0.9, 5)) for op in (ops.asin, ops.acos, ops.atanh, ops.tan)),
    *(case(lambda x, op=op: op(x * 3) * x, (6,)) for op in (ops.floor, ops.ceil, ops.round, ops.sign)),
    *(
        case(getattr(ops, name), (2, 1, 3), (4, 1))
        for name in ["add", "subtract", "multiply", "divide", "maximum", "minimum", "remainder", "modulo", "leaky_relu"]
    ),
    case(ops.power, between(0.5, 2, 2, 3), (3,)),
    case(lambda x: x**2 + x**3 + x**0 + x**1, np.array([-1.5, 0, 2])),
    case(lambda x: x * x + x, (3,)),
    case(ops.gelu, (7,), approximate=True),
    case(ops.elu, (7,), alpha=0.7),
    case(ops.hard_sigmoid, between(-4, 4, 9)),
    case(ops.clip, (4, 5), (5,), (4, 1)),
    case(lambda x, high: ops.clip(x, None, high), (4, 5), ()),
    case(ops.where, MASK, (3,), (2, 1)),
    case(ops.cast, (3,), dtype=np.float64),
    case(ops.dequantize, np.array([[1, -2, 3]], np.int8), (2, 1), np.array(1, np.int8)),
    case(ops.reshape, (2, 6), shape=(3, -1)),
    case(ops.assume_shape, (2, 3), shapes=[("N", 3)], shape=(2, 3)),
    case(ops.transpose, (2, 3, 4), permutation=(1, 2, 0)),
    case(ops.broadcast_to, (3, 1), shape=(2, 3, 4)),
    case(ops.broadcast_to, (1, 4), shapes=[("N", "M")], shape=(3, 4)),
    case(ops.slice, (5, 6, 7), starts=(1, 4, 0), sizes=(3, 2, 3), steps=(1, -1, 3)),
    case(ops.slice, (7,), starts=(6,), sizes=(3,), steps=(-2,)),
    case(ops.slice, (3, 2), starts=(9, 0), sizes=(0, 2)),
    case(lambda x: ops.slice_axis(x, 0, 1, x.shape[0] - 1), (5,), shapes=[("N",)]),
    case(lambda x, step: ops.slice(x, starts=[1], sizes=[2], steps=[ops.as_size(step)]), (5,), np.array(3)),
    case(lambda x: ops.flip(x, [0]), (4,), shapes=[("N",)]),
    case(lambda x, y: ops.concatenate(x, y, x, axis=1), (2, 3), (2, 1), shapes=[("B", "N"), ("C", "M")]),
    case(ops.pad, (2, 3), (), low=(1, 0), high=(2, 1)),
    *(case(ops.pad, (2, 3, 2), low=(1, 4, 0), high=(2, 1, 0), mode=mode) for mode in ("edge", "reflect", "wrap")),
    *(
        case(op, (2, 3, 4), **over)
        for op in (ops.reduce_sum, ops.reduce_mean, ops.reduce_max, ops.reduce_min, ops.reduce_product)
        for over in ({}, {"axes": (0, 2)}, {"axes": 1, "keepdims": True})
    ),
    case(ops.reduce_mean, (2, 3), shapes=[("N", "M")], axes=1),
    case(ops.reduce_product, WITH_ZEROS[:3], axes=1),
    case(ops.cumulative, (3, 4), axis=1),
    case(ops.cumulative, (3, 4), axis=0, combiner="multiply"),
    *(case(ops.gather, (3, 4, 3), INDICES, axis=axis) for axis in range(3)),
    case(ops.gather, (3, 4), np.array(1), shapes=[("N", "M"), ()], axis=1),
    *(case(ops.gather_elements, (3, 4), INDICES, axis=axis) for axis in range(2)),
    *(
        case(ops.scatter, (4, 2), ROWS, (5, 2), reduction=how)
        for how in (None, "add", "multiply", "maximum", "minimum")
    ),
    case(lambda x: ops.gather_elements(x, ops.argsort(x), axis=1) * x, (2, 5)),
    case(lambda x: ops.gather(x * x, ops.true_positions(x > 0)), (8,)),
    *(
        case(ops.matmul, a, b)
        for a, b in [((2, 3), (3, 4)), ((3,), (3,)), ((3,), (2, 3, 4)), ((2, 4, 3), (3,)), ((2, 5, 3), (3, 4))]
    ),
    case(ops.matmul, (2, 1, 4, 3), (5, 3, 2)),
    case(ops.matmul, (1, 4, 3), (5, 3, 2), shapes=[("A", "M", "K"), ("B", "L", 2)]),
    case(ops.softmax, (3, 4), axis=0),
    case(ops.log_softmax, (3, 4)),
    case(ops.rms_norm, (3, 4)),
    case(ops.rms_norm, (3, 4), (2, 1, 4)),
    case(ops.layer_norm, (2, 3, 4), (3, 1), (4,), axes=(1, 2)),
    case(ops.batch_norm, (2, 3, 4), (3,), (3,), (3,), between(0.5, 2, 3)),
    case(ops.attention, (2, 4, 3, 5), (2, 2, 6, 5), (2, 2, 6, 3), (3, 6), scale=0.4),
    case(ops.attention, (1, 2, 3, 4), (1, 2, 3, 4), (1, 2, 3, 4), shapes=[(1, 2, "S", 4)] * 3, scale=0.5, causal=0),
    case(ops.attention, (1, 1, 2, 2), (1, 1, 3, 2), (1, 1, 3, 2), MASK, scale=1.0, fill=-1.0),
    case(ops.attention, (1, 1, 3, 2), (1, 1, 3, 2), (1, 1, 3, 2), scale=1.0, causal=-1, zero_masked_rows=True),
    *(case(ops.conv, (2, 4, 7, 6), (6, 2, 3, 2), (6,), groups=2, **placement) for placement in PLACEMENTS),
    case(ops.conv, (2, 4, 7, 6), (4, 1, 3, 3), shapes=[*IMAGE, (4, 1, 3, 3)], groups=4, strides=2, low=1, high=1),
    case(ops.conv, (2, 4, 7, 6), (2, 4, 3, 2), shapes=[*IMAGE, (2, 4, 3, 2)], strides=(1, 2), low=1),
    case(ops.conv, (0, 2, 5), (4, 2, 3)),
    case(ops.conv, (2, 3, 5), (4, 3, 1)),
    case(ops.conv, (1, 2, 4, 3, 4), (2, 2, 2, 2, 2), strides=2),
    *(case(ops.conv_transpose, (2, 4, 7, 6), (4, 3, 3, 2), (6,), groups=2, **placement) for placement in PLACEMENTS),
    case(
        ops.conv_transpose, (1, 4, 3, 2), (4, 1, 2, 2), (1,), shapes=[*IMAGE, (4, 1, 2, 2), (1,)], low=-1, high=(1, -2)
    ),
    *(case(op, (2, 2, 7, 6), **pool) for op in (ops.max_pool, ops.sum_pool, ops.average_pool) for pool in POOLS),
    *(case(ops.max_pool, (1, 4, 5, 6), shapes=IMAGE, **pool) for pool in POOLS[:3]),
    case(ops.average_pool, (1, 4, 5, 6), shapes=IMAGE, window=3, low=1, high=1, count_padding=True),
    *(case(resize, (2, 3, 4), axes=(1, 2), sizes=(6, 3), mode=mode) for mode in ("nearest", "linear", "cubic")),
    case(resize, (2, 9), shapes=[("N", "W")], axes=(1,), sizes=(4,), mode="linear", antialias=True),
    *(
        case(
            lambda x, *places, mode=mode: sample(x, places, mode),
            (1, 2, 3, 4),
            between(-1, 3, 1, 5),
            between(0, 5, 1, 5),
        )
        for mode in ("linear", "cubic")
    ),
    case(lambda x, y: einsum("bii,bij->j", x, y), (2, 3, 3), (2, 3, 4)),
    case(determinant, (2, 3, 3)),
    *(case(fourier_transform, (2, length), (2, length)) for length in (6, 128)),
    case(lambda x: top_k(x, count=2)[0], (3, 5)),
]


@pytest.mark.parametrize(("function", "arrays", "shapes"), CASES)
def test_first_and_second_derivatives(function, arrays, shapes):
    check_gradients(*graph_of(function, arrays, shapes), order=2)


@pytest.mark.parametrize(
    ("function", "arrays", "shapes"),
    [
        case(ops.reduce_product, WITH_ZEROS, axes=1),
        case(ops.cumulative, WITH_ZEROS, axis=1, combiner="multiply"),
        case(ops.scatter, (4, 4), np.array([1, 1, 3, 3]), WITH_ZEROS, reduction="multiply"),
    ],
)
def test_products_with_zeros(function, arrays, shapes):
    check_gradients(*graph_of(function, arrays, shapes))
