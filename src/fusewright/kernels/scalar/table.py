"""The scalar table in the kernel language. An elementwise composite without an entry uses its definition."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.codegen.language import (
    BOOL,
    Expression,
    Variable,
    across_lanes,
    apply,
    at_least,
    choose,
    clamp,
    library,
    lift,
    loop,
    multiply_add,
    no_more_than,
    select,
)
from fusewright.ir import Op
from fusewright.kernels.scalar import fixed_point, mathematics

SCALARS: dict[Op, Callable[..., Any]] = {}
"""Functions of a node's operands and attributes. One may return None to leave the node to its definition."""
LONG_OPS: set[Op] = set()
"""The ops that make an epilogue long by themselves."""
POLYNOMIAL_OPS = {ops.sigmoid, ops.silu, ops.gelu, ops.softplus, ops.tanh, ops.erf, ops.exp, ops.log, ops.atan}
"""The usual ops whose float32 form is one chain of some twenty instructions, each of which waits for the last."""


def spells(op: Op) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda function: SCALARS.setdefault(op, function)


def _is_number(x: Expression) -> bool:
    return x.opcode == "constant" and x.detail == x.detail


def _extreme(pick: Callable[[Expression, Expression], Expression], x: Expression, y: Expression) -> Expression:
    """The greater or lesser, and NaN if either is."""
    if x.dtype == BOOL:
        return x | y if pick is at_least else x & y
    if _is_number(x) or _is_number(y) or x.dtype.kind != "f":
        return pick(y, x) if _is_number(x) else pick(x, y)
    return select(y.differs(y), y, pick(x, y))


def _safe_divisor(y: Expression) -> Expression:
    """1 in place of 0 and -1, by which the hardware may refuse to divide."""
    return select(y.equals(0) | y.equals(-1) if y.dtype.kind == "i" else y.equals(0), 1, y)


@spells(ops.divide)
def _divide(x: Expression, y: Expression) -> Expression:
    if x.dtype.kind == "f" or (y.opcode == "constant" and y.detail > 0):
        return x / y
    quotient = select(y.equals(0), 0, x / _safe_divisor(y))
    return select(y.equals(-1), -x, quotient) if x.dtype.kind == "i" else quotient


@spells(ops.remainder)
def _remainder(x: Expression, y: Expression) -> Expression:
    if x.dtype.kind != "f":
        return x % (y if y.opcode == "constant" and y.detail > 0 else _safe_divisor(y))
    if x.dtype != np.float32 or (lanes := max(x.lanes, y.lanes)) == 1:
        return library("fmod", x, y)
    # In float64, a quotient of up to 28 bits and its product with the divisor are exact.
    size, divisor = (apply("absolute", item).to(np.float64) for item in (x, y))
    rest = (size - apply("floor", size / divisor) * divisor).to(x.dtype)
    is_exact = _everywhere((size < divisor * 2.0**28) & (divisor < np.inf))
    return choose(is_exact, lambda: mathematics.with_sign(rest, x), lambda: library("fmod", x, y), x.dtype, lanes)


def _everywhere(condition: Expression) -> Expression:
    return across_lanes(Expression.__and__, condition)


@spells(ops.modulo)
def _modulo(x: Expression, y: Expression) -> Expression:
    rest = _remainder(x, y)
    rest = select(rest.differs(0) & ((rest < 0) ^ (y < 0)), rest + y, rest)
    return select(rest.equals(0), select(y < 0, -lift(0, x.dtype), 0), rest) if x.dtype.kind == "f" else rest


@spells(ops.power)
def _power(x: Expression, y: Expression) -> Expression:
    if y.opcode == "constant" and y.detail in (1, 2, 3, 4):
        return x if y.detail == 1 else x * x if y.detail == 2 else x * x * (x if y.detail == 3 else x * x)
    if x.dtype.kind == "f":
        if y.opcode == "constant" and y.detail in (0.5, -0.5):
            root = select(x.equals(-np.inf), np.inf, apply("sqrt", x) + 0.0)
            return root if y.detail > 0 else 1.0 / root
        return mathematics.power(x, y) if x.dtype == np.float32 and max(x.lanes, y.lanes) > 1 else library("pow", x, y)
    lanes = max(x.lanes, y.lanes)
    result, square, bits = Variable(1, x.dtype, lanes), Variable(x, lanes=lanes), Variable(y, lanes=lanes)
    for _ in loop(8 * x.dtype.itemsize):
        result.value = select((bits.value & 1).differs(0), result.value * square.value, result.value)
        square.value, bits.value = square.value * square.value, bits.value >> 1
    return select((y < 0) & _absolute(x).differs(1), 0, result.value)


@spells(ops.absolute)
def _absolute(x: Expression) -> Expression:
    return apply("absolute", x) if x.dtype.kind == "f" else select(x < 0, -x, x)


def _shift(left: bool, x: Expression, y: Expression) -> Expression:
    width = 8 * x.dtype.itemsize
    inside = y.to(f"u{y.dtype.itemsize}") < width
    if not left and x.dtype.kind == "i":
        return x >> select(inside, y, width - 1)
    return select(inside, x << (y & width - 1) if left else x >> (y & width - 1), 0)


def _sine(name: str, x: Expression) -> Expression:
    if x.dtype != np.float32 or x.lanes == 1:
        return library(name, x)

    def near() -> Expression:
        return mathematics.sine(x, 0) / mathematics.sine(x, 1) if name == "tan" else mathematics.sine(x, name == "cos")

    is_near = _everywhere(apply("absolute", x) < mathematics.SINE_REACH)
    return choose(is_near, near, lambda: library(name, x), x.dtype, x.lanes)


def _approximated(name: str, x: Expression) -> Expression:
    return getattr(mathematics, name)(x) if x.dtype == np.float32 else library(name, x)


@spells(ops.sigmoid)
def _sigmoid(x: Expression) -> Expression:
    return mathematics.sigmoid(x) if x.dtype == np.float32 else 1.0 / (1.0 + library("exp", -x))


@spells(ops.silu)
def _silu(x: Expression) -> Expression | None:
    return mathematics.sigmoid(x, numerator=x) if x.dtype == np.float32 else None


@spells(ops.hard_sigmoid)
def _hard_sigmoid(x: Expression, *, alpha: float, beta: float) -> Expression:
    return clamp(multiply_add(x, alpha, beta), 0.0, 1.0)


@spells(ops.gelu)
def _gelu(x: Expression, *, approximate: bool) -> Expression:
    if approximate:
        scale = math.sqrt(2 / math.pi)
        step = _approximated("tanh", x * multiply_add(x * x, 0.044715 * scale, scale))
    else:
        step = _approximated("erf", x * math.sqrt(0.5))
    return x * multiply_add(step, 0.5, 0.5)


SCALARS |= {
    ops.add: lambda x, y: x + y,
    ops.subtract: lambda x, y: x - y,
    ops.multiply: lambda x, y: x * y,
    ops.negative: lambda x: -x,
    ops.maximum: partial(_extreme, at_least),
    ops.minimum: partial(_extreme, no_more_than),
    ops.equal: lambda x, y: x.equals(y),
    ops.less: lambda x, y: x < y,
    ops.less_equal: lambda x, y: x <= y,
    ops.bitwise_and: lambda x, y: x & y,
    ops.bitwise_or: lambda x, y: x | y,
    ops.bitwise_xor: lambda x, y: x ^ y,
    ops.bitwise_not: lambda x: ~x,
    ops.shift_left: partial(_shift, True),
    ops.shift_right: partial(_shift, False),
    ops.sign: lambda x: select(x.differs(x), x, (x > 0).to(x.dtype) - (x < 0).to(x.dtype)),
    ops.where: select,
    ops.requantize: fixed_point.requantize,
    **{getattr(ops, name): partial(apply, name) for name in ("floor", "ceil", "round", "sqrt")},
    **{getattr(ops, name): partial(_approximated, name) for name in ("exp", "expm1", "log", "log1p", "tanh", "erf")},
    **{getattr(ops, name): partial(_sine, name) for name in ("sin", "cos", "tan")},
    **{
        getattr(ops, name): partial(_approximated, name)
        for name in ("asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh")
    },
}
