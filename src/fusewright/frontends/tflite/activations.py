"""Functions of one tensor. On 8 bits, all but the rectifiers become tables."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fusewright import ops
from fusewright.frontends.tensorflow_common.contents import known
from fusewright.frontends.tensorflow_common.functions import UNARY
from fusewright.frontends.tflite import approximations
from fusewright.frontends.tflite.conversion import converts
from fusewright.frontends.tflite.model import Operator, Tensor
from fusewright.frontends.tflite.scaling import (
    expect_unquantised,
    limited,
    real_value,
    rescaled,
    step_limits,
    steps_of,
    stored,
)
from fusewright.ir import Value
from fusewright.ops.fixed_point import (
    every_byte,
    look_up,
    narrowed,
    round_half_away,
    rounding_shift_right,
    scale_by,
    split_factor,
)

RECTIFIERS = {"RELU": (0, None), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}
FUNCTIONS: dict[str, Callable[[Value], Value]] = {"LOGISTIC": ops.sigmoid, "HARD_SWISH": ops.hard_swish} | {
    kind: UNARY[kind.title().replace("_", "")]
    for kind in (
        *("ABS", "CEIL", "COS", "ELU", "EXP", "FLOOR", "LOG", "LOGICAL_NOT", "NEG", "ROUND", "RSQRT", "SIGN", "SIN"),
        *("SQRT", "SQUARE", "TANH"),
    )
}


@converts(*RECTIFIERS)
def _rectifier(operator: Operator, x: Tensor) -> Value:
    low, high = RECTIFIERS[operator.kind]
    output = operator.output
    if not x.quantised:
        return limited(x.value, low, high)
    if operator.kind == "RELU6":  # TFLite Micro ignores this one's output scale.
        return ops.clip(x.value, *step_limits(x, low, high))
    steps = rescaled(steps_of(x), float(x.scale) / float(output.scale))
    return narrowed(steps, output.dtype, output.zero_point, *step_limits(output, low, high))


@converts("PRELU")
def _parametric_rectifier(operator: Operator, x: Tensor, slope: Tensor) -> Value:
    if not x.quantised:
        return ops.leaky_relu(x.value, slope.value)
    steps, output_scale = steps_of(x), float(operator.output.scale)
    negative = rescaled(steps * steps_of(slope), float(x.scale) * float(slope.scale) / output_scale)
    return stored(operator, ops.where(steps < 0, negative, rescaled(steps, float(x.scale) / output_scale)))


@converts(*FUNCTIONS, "LEAKY_RELU", "GELU")
def _function(operator: Operator, x: Tensor) -> Value:
    if not x.quantised:
        return _on_floats(operator, x.value)
    if x.dtype.itemsize > 1:
        return stored(operator, _on_steps(operator, x))
    every = replace(x)
    every.value = ops.constant(every_byte(x.dtype))
    return look_up(known(stored(operator, _on_steps(operator, every)), "the table"), x.value)


def _on_floats(operator: Operator, x: Value) -> Value:
    if operator.kind == "GELU":
        return ops.gelu(x, approximate=operator.options.get("Approximate", False))
    if operator.kind == "LEAKY_RELU":
        return ops.leaky_relu(x, operator.options.get("Alpha", 0.0))
    return FUNCTIONS[operator.kind](x)


def _on_steps(operator: Operator, x: Tensor) -> Value:
    """The result in int32 steps from the output's zero point."""
    kind, steps, output_scale = operator.kind, steps_of(x), operator.output.scale
    if kind == "ABS":
        return rescaled(ops.absolute(steps), float(x.scale) / float(output_scale))
    if kind == "LEAKY_RELU":
        negative = rescaled(steps, float(x.scale) * operator.options.get("Alpha", 0) / float(output_scale))
        return ops.where(steps < 0, negative, rescaled(steps, float(x.scale) / float(output_scale)))
    if kind in ("LOGISTIC", "TANH"):
        return (_sigmoid8 if x.dtype.itemsize == 1 else _sigmoid16)(steps, float(x.scale), kind == "TANH")
    if x.dtype.itemsize > 1:
        expect_unquantised(x)
    if kind == "HARD_SWISH":
        return _hard_swish(steps, x.scale, output_scale)
    if kind == "RSQRT":
        return _reciprocal_root(steps, x.scale, output_scale)
    real = round_half_away(_on_floats(operator, real_value(x)) * float(1 / output_scale))
    return ops.cast(ops.cast(real, dtype=np.int16), dtype=np.int32)


def _sigmoid8(steps: Value, scale: float, is_tanh: bool) -> Value:
    multiplier, exponent = split_factor(scale * 2**27)
    radius = math.floor(15 * 2.0 ** (27 - int(exponent)))
    function, bits = (approximations.tanh, 24) if is_tanh else (approximations.sigmoid, 23)
    inside = rounding_shift_right(function(scale_by(steps, multiplier, exponent), 4), bits)
    return ops.where(steps <= -radius, -256, ops.where(steps >= radius, 256, inside))


def _sigmoid16(steps: Value, scale: float, is_tanh: bool) -> Value:
    power = math.log2(scale) + 12
    if abs(power - round(power)) < 1e-3 and round(power) in (0, int(is_tanh)):
        steps = steps * (3 << round(power))
    else:
        multiplier, shift = scale * 4096 * 3, 0
        while multiplier <= 32767 / 2 and shift <= 30:
            multiplier, shift = multiplier * 2, shift + 1
        steps = ops.shift_right(steps * int(multiplier) + (1 << shift >> 1), shift)
    return (approximations.tanh16 if is_tanh else approximations.sigmoid16)(steps)


def _hard_swish(steps: Value, scale: np.float32, output_scale: np.float32) -> Value:
    """The product of `x` and a ramp from -3 to 3, each held in 16 bits."""

    def times(x: Value, multiplier: int) -> Value:
        return ops.shift_right(x * min((multiplier + 2**15) >> 16, 2**15 - 1) + 2**14, 15)

    def saturated(x: Value) -> Value:
        return ops.clip(x, -(2**15), 2**15 - 1)

    fine, fine_scale = steps * 128, scale / 128
    multiplier, exponent = map(int, split_factor(fine_scale / np.float32(3 / 2**15)))
    if exponent > 0:
        ramp = saturated(times(saturated(fine * 2 ** (exponent - 1)), multiplier) * 2)
    else:
        ramp = rounding_shift_right(times(fine, multiplier), -exponent)
    multiplier, exponent = map(int, split_factor(fine_scale / output_scale))
    product = ops.shift_right(ramp + 2**15, 1) * times(fine, multiplier) / 2**15
    return rounding_shift_right(product, -exponent) if exponent <= 0 else product * 2**exponent


def _reciprocal_root(steps: Value, scale: np.float32, output_scale: np.float32) -> Value:
    root = ops.cast(ops.round(2**20 / ops.sqrt(ops.cast(ops.maximum(steps, 1), dtype=np.float64))), dtype=np.int32)
    return ops.where(steps <= 0, 256, rescaled(root, 2**-20 / float(np.sqrt(scale) * output_scale)))


@converts("L2_NORMALIZATION")
def _unit_length(operator: Operator, x: Tensor) -> Value:
    expect_unquantised(x)
    return x.value / ops.maximum(ops.sqrt(ops.reduce_sum(x.value * x.value, axes=-1, keepdims=True)), 1e-6)
