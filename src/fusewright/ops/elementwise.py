"""The scalar table: ops that act on each element, with NumPy's broadcasting."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from fusewright.errors import GraphError
from fusewright.ir import (
    Array,
    DType,
    Node,
    Op,
    Placeholder,
    TensorType,
    Value,
    broadcast_shapes,
    is_float,
    is_integer,
)
from fusewright.ops.movement import assume_shape, broadcast_to, reshape
from fusewright.ops.sources import constant

KINDS: dict[str, Callable[[DType], bool]] = {
    "floats": is_float,
    "integers": is_integer,
    "numbers": lambda dtype: is_float(dtype) or is_integer(dtype),
    "integers or booleans": lambda dtype: is_integer(dtype) or dtype == np.bool_,
    "numbers or booleans": lambda dtype: is_float(dtype) or is_integer(dtype) or dtype == np.bool_,
    "anything": lambda dtype: True,
}


class Elementwise(Op):
    """An op of the scalar table.

    Its builder takes `broadcast=`: "numpy", "none", or the axis of the first operand at which the others
    are aligned. Other modes are spelled as views of the operands, so that nodes know only NumPy's.
    """

    def __init__(self, type_rule: Callable[..., TensorType], meaning: Callable[..., object], name: str | None = None):
        super().__init__(type_rule, name)
        self.type_rule, self.meaning, self.elementwise = type_rule, meaning, True
        Value.operators[self.name] = self

    def __call__(self, *inputs: Any, broadcast: str | int = "numpy", **attributes: Any) -> Any:
        if broadcast == "numpy" or any(isinstance(operand, Placeholder) for operand in inputs):
            return super().__call__(*inputs, **attributes)
        first, *others = filter(None, self.as_values(inputs))
        if broadcast == "none":
            shape = first.shape
            for other in others:
                shape = assume_shape(other, shape=shape).shape
            return super().__call__(*(assume_shape(operand, shape=shape) for operand in (first, *others)), **attributes)
        if not isinstance(broadcast, int):
            raise GraphError(f'{self.name}: broadcast must be "numpy", "none" or an axis, not {broadcast!r}')
        return super().__call__(first, *(aligned_at(other, first, broadcast) for other in others), **attributes)


def aligned_at(operand: Value, first: Value, axis: int) -> Value:
    """`operand` stretched to the shape of `first`, with its own first axis at `axis`."""
    trailing = first.rank - (axis + first.rank if axis < 0 else axis) - operand.rank
    if trailing < 0 or trailing + operand.rank > first.rank:
        raise GraphError(f"{operand.type} cannot be aligned at axis {axis} of {first.type}")
    return broadcast_to(reshape(operand, shape=operand.shape + (1,) * trailing), shape=first.shape)


def common_dtype(*operands: Value, kind: str = "anything") -> DType:
    """The dtype that the operands must share."""
    dtype = operands[0].dtype
    if any(operand.dtype != dtype for operand in operands):
        raise GraphError(f"the operands differ in dtype: {', '.join(str(operand.type) for operand in operands)}")
    if not KINDS[kind](dtype):
        raise GraphError(f"it works on {kind}, not on {dtype.name}")
    return dtype


def flat_gradient(node: Node, *gradients: Value) -> list[None]:
    """The gradient of an op that moves in steps: zero wherever it exists."""
    return [None] * len(node.inputs)


def unary_gradient(rule: Callable[[Value, Value, Value], Value]) -> Callable[[Node, Value], list[Value]]:
    """A gradient from `rule(gradient, x, y)`, where the op maps `x` to `y`."""
    return lambda node, gradient: [rule(gradient, node.inputs[0], node.output)]


def unary(
    name: str, meaning: Callable[..., object], rule: Callable[..., Value] | None = None, kind: str = "floats"
) -> Op:
    def type_rule(x: Value) -> TensorType:
        common_dtype(x, kind=kind)
        return x.tensor

    op = Elementwise(type_rule, meaning, name)
    op.gradient = unary_gradient(rule) if rule else flat_gradient
    return op


def binary(name: str, meaning: Callable[..., object], kind: str, commutes: bool = False, compares: bool = False) -> Op:
    def type_rule(x: Value, y: Value) -> TensorType:
        dtype = common_dtype(x, y, kind=kind)
        return TensorType(np.bool_ if compares else dtype, broadcast_shapes(x.shape, y.shape))

    op = Elementwise(type_rule, meaning, name)
    op.operand_orders = [(1, 0)] if commutes else []
    return op


def _divide(x: Array, y: Array) -> Array:
    """Integers truncate, and give 0 for a divisor of 0."""
    return x / y if is_float(x.dtype) else (x - np.fmod(x, y)) // y


def _power(x: Array, y: Array) -> Array:
    if is_float(x.dtype):
        return np.power(x, y)
    return np.where(y >= 0, np.power(x, np.maximum(y, 0)), np.where(np.abs(x) == 1, np.power(x, y & 1), 0))


def _sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)


add = binary("add", np.add, "numbers", commutes=True)
subtract = binary("subtract", np.subtract, "numbers")
multiply = binary("multiply", np.multiply, "numbers", commutes=True)
divide = binary("divide", _divide, "numbers")
remainder = binary("remainder", np.fmod, "numbers")  # The sign follows the dividend.
modulo = binary("modulo", np.mod, "numbers")  # The sign follows the divisor.
power = binary("power", _power, "numbers")
maximum = binary("maximum", np.maximum, "numbers or booleans", commutes=True)
minimum = binary("minimum", np.minimum, "numbers or booleans", commutes=True)
equal = binary("equal", np.equal, "anything", commutes=True, compares=True)
less = binary("less", np.less, "numbers", compares=True)
less_equal = binary("less_equal", np.less_equal, "numbers", compares=True)
bitwise_and = binary("bitwise_and", np.bitwise_and, "integers or booleans", commutes=True)
bitwise_or = binary("bitwise_or", np.bitwise_or, "integers or booleans", commutes=True)
bitwise_xor = binary("bitwise_xor", np.bitwise_xor, "integers or booleans", commutes=True)
shift_left = binary("shift_left", np.left_shift, "integers")
shift_right = binary("shift_right", np.right_shift, "integers")
bitwise_not = unary("bitwise_not", np.invert, kind="integers or booleans")
negative = unary("negative", np.negative, lambda g, x, y: -g, "numbers")
absolute = unary("absolute", np.abs, lambda g, x, y: g * sign(x), "numbers")
sign: Op = unary("sign", np.sign, kind="numbers")
floor = unary("floor", np.floor)
ceil = unary("ceil", np.ceil)
round = unary("round", np.rint)  # Halves go to the even neighbour.
sqrt = unary("sqrt", np.sqrt, lambda g, x, y: g / (y * 2))
exp = unary("exp", np.exp, lambda g, x, y: g * y)
expm1 = unary("expm1", np.expm1, lambda g, x, y: g * exp(x))
log = unary("log", np.log, lambda g, x, y: g / x)
log1p = unary("log1p", np.log1p, lambda g, x, y: g / (x + 1))
sigmoid = unary("sigmoid", _sigmoid, lambda g, x, y: g * (y * (1 - y)))
erf = unary("erf", _erf, lambda g, x, y: g * (exp(-(x * x)) * (2 / math.sqrt(math.pi))))
sin = unary("sin", np.sin, lambda g, x, y: g * cos(x))
cos: Op = unary("cos", np.cos, lambda g, x, y: -g * sin(x))
tan = unary("tan", np.tan, lambda g, x, y: g * (y * y + 1))
asin = unary("asin", np.arcsin, lambda g, x, y: g / sqrt((1 - x) * (1 + x)))
acos = unary("acos", np.arccos, lambda g, x, y: -g / sqrt((1 - x) * (1 + x)))
atan = unary("atan", np.arctan, lambda g, x, y: g / (x * x + 1))
sinh = unary("sinh", np.sinh, lambda g, x, y: g * cosh(x))
cosh: Op = unary("cosh", np.cosh, lambda g, x, y: g * sinh(x))
tanh = unary("tanh", np.tanh, lambda g, x, y: g * (1 - y * y))
asinh = unary("asinh", np.arcsinh, lambda g, x, y: g / cosh(y))
acosh = unary("acosh", np.arccosh, lambda g, x, y: g / sinh(y))
atanh = unary("atanh", np.arctanh, lambda g, x, y: g / ((1 - x) * (1 + x)))

add.differentiates(lambda node, gradient: [gradient, gradient])
subtract.differentiates(lambda node, gradient: [gradient, -gradient])
multiply.differentiates(lambda node, gradient: [gradient * node.inputs[1], gradient * node.inputs[0]])


@divide.differentiates
def _(node: Node, gradient: Value) -> list[Value]:
    share = gradient / node.inputs[1]
    return [share, -share * node.output]


@remainder.differentiates
@modulo.differentiates
def _(node: Node, gradient: Value) -> list[Value]:
    x, y = node.inputs
    return [gradient, gradient * round((node.output - x) / y)]


@power.differentiates
def _(node: Node, gradient: Value) -> list[Value]:
    x, y = node.inputs
    # A harmless operand stands in where the slope is zero, but its formula would multiply zero by infinity.
    exponent, base = where(equal(x, 0) & equal(y, 0), 0, y - 1), where(equal(x, 0) & (y >= 0), 1, x)
    if y.constant is not None:
        exponent = constant(np.where(y.constant == 0, 0, y.constant - 1), y.dtype)
    return [gradient * (y * x**exponent), gradient * (node.output * log(base))]


@maximum.differentiates
@minimum.differentiates
def _(node: Node, gradient: Value) -> list[Value]:
    x, y = node.inputs
    share = where(equal(x, y), gradient * 0.5, gradient)
    return [where(loses, 0, share) for loses in ((x < y, y < x) if node.op is maximum else (y < x, x < y))]


def _where_type(condition: Value, x: Value, y: Value) -> TensorType:
    if condition.dtype != np.bool_:
        raise GraphError(f"the condition must be boolean, not {condition.type}")
    return TensorType(common_dtype(x, y), broadcast_shapes(condition.shape, x.shape, y.shape))


def _cast_type(x: Value, *, dtype: DType) -> TensorType:
    """Floats truncate towards zero on their way to integers, saturate there, and NaN gives 0. Integers wrap."""
    return TensorType(dtype, x.shape)


def _cast(x: Array, *, dtype: DType) -> Array:
    if is_float(x.dtype) and is_integer(dtype):
        limits, wide = ml_dtypes.iinfo(dtype), np.nan_to_num(x.astype(np.float64))
        exact = np.int64 if limits.min else np.uint64
        inside = np.where(wide >= limits.max, 0, np.maximum(wide, limits.min)).astype(exact)
        return np.where(wide >= limits.max, exact(limits.max), inside).astype(dtype)
    if x.dtype.kind not in "biufO" and dtype != x.dtype:
        x = x.astype(np.float32 if is_float(x.dtype) else np.int8)  # Not every pair of narrow types converts.
    return x.astype(dtype)


def _bitcast_type(x: Value, *, dtype: DType) -> TensorType:
    """The same bits, read as another dtype of the same width."""
    if dtype.itemsize != x.dtype.itemsize:
        raise GraphError(f"{x.dtype.name} and {dtype.name} differ in width")
    return TensorType(dtype, x.shape)


where = Elementwise(_where_type, np.where, "where")
cast = Elementwise(_cast_type, _cast, "cast")
bitcast = Elementwise(_bitcast_type, lambda x, *, dtype: x.view(dtype), "bitcast")


@cast.normalises
@bitcast.normalises
def _(x: Value, *, dtype: DTypeLike) -> dict[str, object]:
    try:
        return {"dtype": np.dtype(dtype)}
    except TypeError:
        raise GraphError(f"{dtype!r} is no dtype") from None


@where.differentiates
def _(node: Node, gradient: Value) -> list[Value | None]:
    return [None, where(node.inputs[0], gradient, 0), where(node.inputs[0], 0, gradient)]


cast.differentiates(lambda node, gradient: [as_dtype(gradient, node.inputs[0].dtype)])


def as_dtype(x: Value, dtype: DTypeLike) -> Value:
    """`cast`, unless `x` has this dtype already."""
    return x if x.dtype == dtype else cast(x, dtype=dtype)


def is_nan(x: Value) -> Value:
    return ~equal(x, x)
