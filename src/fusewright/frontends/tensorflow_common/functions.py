"""Elementwise functions, reductions and products."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from fusewright import ops
from fusewright.frontends.shape_arithmetic import integers
from fusewright.frontends.tensorflow_common.operators import SHARED, SourceOperator
from fusewright.ir import Value, is_float
from fusewright.ops.movement import pad_axis


def _square(x: Value) -> Value:
    return x * x


def _floor_divide(x: Value, y: Value) -> Value:
    return ops.floor(x / y) if is_float(x.dtype) else (x - ops.modulo(x, y)) / y


def atan2(y: Value, x: Value) -> Value:
    def has_minus_sign(value: Value) -> Value:
        return (value < 0) | (1 / value < 0)

    # Two zeros or two infinities have no quotient.
    slope = ops.where(ops.equal(ops.absolute(x), ops.absolute(y)), ops.sign(x) * ops.sign(y), y / x)
    angle = ops.atan(slope)
    return ops.where(has_minus_sign(x), ops.where(has_minus_sign(y), angle - math.pi, angle + math.pi), angle)


def _select_rows(condition: Value, x: Value, y: Value) -> Value:
    """The first version of Select, in which a vector picks along the first axis."""
    return ops.where(ops.along_axis(condition, 0, x.rank) if condition.rank == 1 else condition, x, y)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "Abs": ops.absolute,
    "Ceil": ops.ceil,
    "Cos": ops.cos,
    "Elu": ops.elu,
    "Erf": ops.erf,
    "Exp": ops.exp,
    "Expm1": ops.expm1,
    "Floor": ops.floor,
    "Log": ops.log,
    "Log1p": ops.log1p,
    "LogicalNot": ops.bitwise_not,
    "LogSoftmax": ops.log_softmax,
    "Neg": ops.negative,
    "Reciprocal": lambda x: 1 / x,
    "Relu": ops.relu,
    "Relu6": lambda x: ops.clip(x, 0, 6),
    "Round": ops.round,
    "Rsqrt": lambda x: 1 / ops.sqrt(x),
    "Selu": lambda x: ops.elu(x, alpha=1.6732632423543772) * 1.0507009873554805,
    "Sigmoid": ops.sigmoid,
    "Sign": ops.sign,
    "Sin": ops.sin,
    "Softmax": ops.softmax,
    "Softplus": ops.softplus,
    "Softsign": lambda x: x / (ops.absolute(x) + 1),
    "Sqrt": ops.sqrt,
    "Square": _square,
    "Tanh": ops.tanh,
    "Add": ops.add,
    "AddV2": ops.add,
    "Atan2": atan2,
    "BitwiseXor": ops.bitwise_xor,
    "Div": ops.divide,
    "DivNoNan": lambda x, y: ops.where(ops.equal(y, 0), 0, x / y),
    "Equal": ops.equal,
    "FloorDiv": _floor_divide,
    "FloorMod": ops.modulo,
    "Greater": lambda x, y: x > y,
    "GreaterEqual": lambda x, y: x >= y,
    "Less": ops.less,
    "LessEqual": ops.less_equal,
    "LogicalAnd": ops.bitwise_and,
    "LogicalOr": ops.bitwise_or,
    "Maximum": ops.maximum,
    "Minimum": ops.minimum,
    "Mul": ops.multiply,
    "NotEqual": lambda x, y: ~ops.equal(x, y),
    "Pow": ops.power,
    "RealDiv": ops.divide,
    "RightShift": lambda x, count: ops.shift_right(x, ops.clip(count, 0, 8 * x.dtype.itemsize - 1)),
    "SquaredDifference": lambda x, y: _square(x - y),
    "Sub": ops.subtract,
    "AddN": lambda *terms: functools.reduce(ops.add, terms),
    "ClipByValue": ops.clip,
    "Select": _select_rows,
    "SelectV2": ops.where,
}
REDUCTIONS = {
    "Mean": ops.reduce_mean,
    "Sum": ops.reduce_sum,
    "Prod": ops.reduce_product,
    "Max": ops.reduce_max,
    "Min": ops.reduce_min,
    "Any": ops.reduce_max,
    "All": ops.reduce_min,
}


def _without_options(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda _, *operands: function(*operands)


def reduced(reduction: Callable[..., Value], operator: SourceOperator, x: Value, axes: Value) -> Value:
    return reduction(x, axes=integers(axes, "the axes"), keepdims=operator.option("keep_dims", False))


def _extreme_position(find: Callable[..., Value], operator: SourceOperator, x: Value, axis: Value) -> Value:
    return ops.as_dtype(find(x, axis=single_axis(axis)), operator.option("output_type", np.int64))


SHARED.update({kind: _without_options(function) for kind, function in FUNCTIONS.items()})
SHARED.update({kind: functools.partial(reduced, reduction) for kind, reduction in REDUCTIONS.items()})
SHARED["ArgMax"] = functools.partial(_extreme_position, ops.argmax)
SHARED["ArgMin"] = functools.partial(_extreme_position, ops.argmin)


def single_axis(value: Value) -> int:
    (axis,) = integers(value, "the axis")
    return axis


@SHARED("LeakyRelu")
def _leaky_relu(operator: SourceOperator, x: Value) -> Value:
    return ops.leaky_relu(x, operator.option("alpha", 0.2))


@SHARED("Cast")
def _cast(operator: SourceOperator, x: Value) -> Value:
    return ops.as_dtype(x, operator.option("DstT"))


@SHARED("Bitcast")
def _bitcast(operator: SourceOperator, x: Value) -> Value:
    """A wider element is made of the last axis of narrower ones, the lowest bits first."""
    dtype = operator.option("type")
    old, new = x.dtype.itemsize, dtype.itemsize
    words, shifts = _same_bits(x, np.dtype(f"u{old}")), np.arange(0, 8 * max(old, new), 8 * min(old, new))
    if old > new:
        words = ops.as_dtype(ops.shift_right(ops.unsqueeze(words, -1), shifts.astype(words.dtype)), f"u{new}")
    elif old < new:
        parts = ops.as_dtype(ops.assume_shape(words, shape=(*x.shape[:-1], len(shifts))), f"u{new}")
        parts = ops.shift_left(parts, shifts.astype(parts.dtype))
        words = functools.reduce(ops.bitwise_or, (ops.gather(parts, np.array(i), axis=-1) for i in range(len(shifts))))
    return _same_bits(words, dtype)


def _same_bits(x: Value, dtype: np.dtype) -> Value:
    return ops.bitcast(x, dtype=dtype) if is_float(x.dtype) or is_float(dtype) else ops.as_dtype(x, dtype)


@SHARED("Bucketize")
def _bucketize(operator: SourceOperator, x: Value) -> Value:
    common = x.dtype if x.dtype == np.float64 else np.float32
    below = ops.unsqueeze(ops.as_dtype(x, common), -1) < np.array(operator.option("boundaries"), common)
    return ops.reduce_sum(ops.as_dtype(~below, np.int32), axes=-1)


@SHARED("Cumsum")
def _running_sum(operator: SourceOperator, x: Value, axis: Value) -> Value:
    along = single_axis(axis)
    flip = functools.partial(ops.flip, axes=[along]) if operator.option("reverse", False) else lambda x: x
    x = flip(x)
    if operator.option("exclusive", False):
        x = ops.slice_axis(pad_axis(x, along, 1, 0), along, 0, x.shape[along])
    return flip(ops.cumulative(x, axis=along))


@SHARED("LRN")
def _local_response_norm(operator: SourceOperator, x: Value) -> Value:
    radius = operator.option("depth_radius", 5)
    squares = ops.reshape(x * x, shape=(-1, 1, x.shape[-1]))
    total = ops.reshape(ops.sum_pool(squares, window=2 * radius + 1, low=radius, high=radius), shape=x.shape)
    return x / (total * operator.option("alpha", 1.0) + operator.option("bias", 1.0)) ** operator.option("beta", 0.5)


def oriented(operator: SourceOperator, a: Value, b: Value) -> list[Value]:
    """The factors of a product, each transposed if the operator says so."""
    flags = ("transpose_a", "transpose_b") if operator.kind == "MatMul" else ("adj_x", "adj_y")
    pairs = zip((a, b), flags, strict=True)
    return [ops.move_axis(x, -1, -2) if operator.option(flag, False) else x for x, flag in pairs]


@SHARED("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def _matmul(operator: SourceOperator, a: Value, b: Value) -> Value:
    return ops.matmul(*oriented(operator, a, b))
