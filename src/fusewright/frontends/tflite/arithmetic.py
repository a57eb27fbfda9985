"""Binary operators, reductions and changes of type."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from fusewright import ops
from fusewright.errors import UnsupportedError
from fusewright.frontends.tensorflow_common.contents import integers
from fusewright.frontends.tensorflow_common.functions import BINARY, select_rows
from fusewright.frontends.tflite.conversion import converts
from fusewright.frontends.tflite.model import Operator, Tensor
from fusewright.frontends.tflite.scaling import activated, expect_unquantised, real_value, rescaled, steps_of, stored
from fusewright.ir import Value
from fusewright.ops.fixed_point import quantize_half_away, scale_by, split_factor

FUNCTIONS: dict[str, Callable[..., Value]] = {
    kind: BINARY[kind.title().replace("_", "")]
    for kind in (
        *("ADD", "SUB", "MUL", "DIV", "POW", "FLOOR_DIV", "FLOOR_MOD", "SQUARED_DIFFERENCE", "MAXIMUM", "MINIMUM"),
        *("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL", "LOGICAL_AND", "LOGICAL_OR"),
    )
}
REDUCTIONS = {
    "MEAN": ops.reduce_mean,
    "SUM": ops.reduce_sum,
    "REDUCE_PROD": ops.reduce_product,
    "REDUCE_MAX": ops.reduce_max,
    "REDUCE_MIN": ops.reduce_min,
    "REDUCE_ANY": ops.reduce_max,
    "REDUCE_ALL": ops.reduce_min,
}


@converts(*FUNCTIONS)
def _binary(operator: Operator, x: Tensor, y: Tensor) -> Value:
    kind, output, function = operator.kind, operator.output, FUNCTIONS[operator.kind]
    if not x.quantised or kind in ("MAXIMUM", "MINIMUM"):
        return activated(operator, function(x.value, y.value))
    if kind == "MUL":
        return stored(
            operator, rescaled(steps_of(x) * steps_of(y), float(x.scale) * float(y.scale) / float(output.scale))
        )
    if output.dtype == np.bool_:
        return function(*(rescaled(steps_of(item) * 2**8, item.scale) for item in (x, y)))
    if kind not in ("ADD", "SUB", "SQUARED_DIFFERENCE"):
        expect_unquantised(x)
    # Both operands go to a common, finer scale, as far as the result leaves room in 32 bits.
    power = 2 if kind == "SQUARED_DIFFERENCE" else 1
    room = {(1, 1): 20, (1, 2): 15, (2, 1): 7, (2, 2): 0}[power, x.dtype.itemsize]
    common = 2 * float(max(x.scale, y.scale))
    total = function(*(rescaled(steps_of(item) * 2**room, float(item.scale) / common) for item in (x, y)))
    return stored(operator, rescaled(total, (common / 2**room) ** power / float(output.scale)))


@converts("ADD_N")
def _add_all(operator: Operator, *terms: Tensor) -> Value:
    expect_unquantised(terms[0])
    return functools.reduce(ops.add, (term.value for term in terms))


@converts("SELECT", "SELECT_V2")
def _select(operator: Operator, condition: Tensor, x: Tensor, y: Tensor) -> Value:
    return (select_rows if operator.kind == "SELECT" else ops.where)(condition.value, x.value, y.value)


@converts(*REDUCTIONS)
def _reduce(operator: Operator, x: Tensor, axes: Tensor) -> Value:
    attributes = {"axes": integers(axes.value, "the axes"), "keepdims": operator.options.get("KeepDims", False)}
    if not x.quantised or operator.kind in ("REDUCE_MAX", "REDUCE_MIN"):
        return REDUCTIONS[operator.kind](x.value, **attributes)
    if operator.kind == "REDUCE_PROD":
        expect_unquantised(x)
    total = ops.reduce_sum(steps_of(x), **attributes)
    multiplier, exponent = map(int, split_factor(float(x.scale) / float(operator.output.scale)))
    if operator.kind == "MEAN":
        if not isinstance(count := x.value.size // total.size, int):
            raise UnsupportedError("the mean of a quantised tensor needs axes of fixed length")
        shift = min(count.bit_length() - 1, 31 + exponent)
        multiplier, exponent = (multiplier << shift) // count, exponent - shift
    return stored(operator, scale_by(total, multiplier, exponent))


@converts("ARG_MAX", "ARG_MIN")
def _extreme_position(operator: Operator, x: Tensor, axis: Tensor) -> Value:
    (position,) = integers(axis.value, "the axis")
    found = (ops.argmax if operator.kind == "ARG_MAX" else ops.argmin)(x.value, axis=position)
    return ops.as_dtype(found, operator.output.dtype)


@converts("QUANTIZE")
def _quantize(operator: Operator, x: Tensor) -> Value:
    output = operator.output
    if x.quantised:
        return stored(operator, rescaled(steps_of(x), float(x.scale) / float(output.scale)))
    return quantize_half_away(x.value, np.asarray(output.scale), np.asarray(output.zero_point, output.dtype))


@converts("DEQUANTIZE")
def _dequantize(operator: Operator, x: Tensor) -> Value:
    return ops.as_dtype(real_value(x), operator.output.dtype)


@converts("CAST")
def _cast(operator: Operator, x: Tensor) -> Value:
    return ops.as_dtype(x.value, operator.output.dtype)
