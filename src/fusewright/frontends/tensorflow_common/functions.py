"""Elementwise functions, by their names in TensorFlow. TFLite writes the same names in capitals."""

from __future__ import annotations

from collections.abc import Callable

from fusewright import ops
from fusewright.ir import Value, is_float


def _square(x: Value) -> Value:
    return x * x


def _floor_divide(x: Value, y: Value) -> Value:
    return ops.floor(x / y) if is_float(x.dtype) else (x - ops.modulo(x, y)) / y


def select_rows(condition: Value, x: Value, y: Value) -> Value:
    """The first version of Select, in which a vector picks along the first axis."""
    return ops.where(ops.along_axis(condition, 0, x.rank) if condition.rank == 1 else condition, x, y)


UNARY: dict[str, Callable[[Value], Value]] = {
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
}
BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "Add": ops.add,
    "AddV2": ops.add,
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
    "SquaredDifference": lambda x, y: _square(x - y),
    "Sub": ops.subtract,
}
