"""Arithmetic, comparison and logic."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

import numpy as np

from fusewright import ops
from fusewright.frontends.onnx_import.host import run_on_host
from fusewright.frontends.onnx_import.node import Converted, OnnxNode
from fusewright.frontends.onnx_import.ops.phases import with_phase_of_pi
from fusewright.frontends.onnx_import.ops.precision import in_floats
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import STRING, Value, is_float
from fusewright.ops.elementwise import aligned_at

UNARY: dict[str, Callable[[Value], Value]] = {
    "Abs": ops.absolute,
    "Acos": ops.acos,
    "Acosh": ops.acosh,
    "Asin": ops.asin,
    "Asinh": ops.asinh,
    "Atan": ops.atan,
    "Atanh": ops.atanh,
    "BitwiseNot": ops.bitwise_not,
    "Ceil": ops.ceil,
    "Cos": ops.cos,
    "Cosh": ops.cosh,
    "Erf": lambda x: in_floats(ops.erf, x),
    "Exp": ops.exp,
    "Expm1": ops.expm1,
    "Floor": ops.floor,
    "Identity": lambda x: x,
    "IsNaN": lambda x: ops.is_nan(computable(x)),
    "Log": ops.log,
    "Log1p": ops.log1p,
    "Neg": ops.negative,
    "Not": ops.bitwise_not,
    "Reciprocal": lambda x: 1 / x,
    "Round": ops.round,
    "Sign": ops.sign,
    "Sin": ops.sin,
    "Sinh": ops.sinh,
    "Sqrt": ops.sqrt,
    "Tan": ops.tan,
}
BINARY = {
    "Add": ops.add,
    "And": ops.bitwise_and,
    "BitwiseAnd": ops.bitwise_and,
    "BitwiseOr": ops.bitwise_or,
    "BitwiseXor": ops.bitwise_xor,
    "Div": ops.divide,
    "Equal": ops.equal,
    "Less": ops.less,
    "LessOrEqual": ops.less_equal,
    "Mul": ops.multiply,
    "Or": ops.bitwise_or,
    "Sub": ops.subtract,
    "Xor": ops.bitwise_xor,
}
MIRRORED = {"Greater": ops.less, "GreaterOrEqual": ops.less_equal}
VARIADIC = {"Max": ops.maximum, "Mean": ops.add, "Min": ops.minimum, "Sum": ops.add}


def computable(x: Value) -> Value:
    """Floats of a byte or less are only for storage."""
    return ops.cast(x, dtype=np.float32) if is_float(x.dtype) and x.dtype.itemsize == 1 else x


def same_shapes(*operands: Value) -> list[Value]:
    """The operands of an op that does not broadcast."""
    shape = reduce(lambda known, operand: ops.assume_shape(operand, shape=known).shape, operands, operands[0].shape)
    return [ops.with_shape(x, shape) for x in operands]


def _broadcast(node: OnnxNode, a: Value, b: Value) -> list[Value]:
    """Before opset 7 only the second operand stretched, and only on request."""
    if node.opset >= 7:
        return [a, b]
    if not node.flag("broadcast"):
        node.ignore("axis")
        return same_shapes(a, b)
    axis = node.integer("axis", a.rank - b.rank)
    return [a, ops.reshape(b, shape=()) if b.size == 1 else aligned_at(b, a, axis)]


@converts(*UNARY)
def unary(node: OnnxNode, x: Value) -> Value:
    return UNARY[node.op_type](x)


@converts(*BINARY)
def binary(node: OnnxNode, a: Value, b: Value) -> Converted:
    return run_on_host(node) if a.dtype == STRING else BINARY[node.op_type](*_broadcast(node, a, b))


@converts(*MIRRORED)
def mirrored(node: OnnxNode, a: Value, b: Value) -> Value:
    return MIRRORED[node.op_type](*reversed(_broadcast(node, a, b)))


@converts(*VARIADIC)
def variadic(node: OnnxNode, *operands: Value) -> Value:
    result = reduce(VARIADIC[node.op_type], operands if node.opset >= 8 else same_shapes(*operands))
    return result / len(operands) if node.op_type == "Mean" else result


@converts("Pow")
def power(node: OnnxNode, base: Value, exponent: Value) -> Value:
    base, exponent = _broadcast(node, base, exponent)
    if base.dtype == exponent.dtype:
        return ops.power(base, exponent)
    known = node.known(exponent)
    if known is not None and np.array_equal(narrowed := known.astype(base.dtype), known):
        return ops.power(base, narrowed)
    wide = np.float64 if is_float(base.dtype) or is_float(exponent.dtype) else np.int64
    return ops.as_dtype(ops.power(ops.as_dtype(base, wide), ops.as_dtype(exponent, wide)), base.dtype)


@converts("Mod")
def modulo(node: OnnxNode, a: Value, b: Value) -> Value:
    return ops.remainder(a, b) if node.flag("fmod") else ops.modulo(a, b)


@converts("BitShift")
def shift(node: OnnxNode, x: Value, count: Value) -> Value:
    return (ops.shift_left if node.choice("direction", "LEFT", "RIGHT") == "LEFT" else ops.shift_right)(x, count)


@converts("IsInf")
def is_infinite(node: OnnxNode, x: Value) -> Value:
    x = computable(x)
    signs = [sign for sign, name in ((1, "detect_positive"), (-1, "detect_negative")) if node.flag(name, True)]
    if not signs:
        return ops.full(x.shape, False)
    return ops.equal(ops.absolute(x), np.inf) if len(signs) == 2 else ops.equal(x, signs[0] * np.inf)


@converts("Where")
def where(node: OnnxNode, condition: Value, x: Value, y: Value) -> Value:
    return ops.where(with_phase_of_pi(condition, x, y), x, y)
