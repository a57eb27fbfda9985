"""Functions of one tensor. On 8 bits, all but the rectifiers become tables."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from fusewright import ops
from fusewright.frontends.shape_arithmetic import known
from fusewright.frontends.tensorflow_common.operators import listed
from fusewright.frontends.tflite import approximations
from fusewright.frontends.tflite.conversion import CONVERTERS, shared_converter
from fusewright.frontends.tflite.model import Operator, Tensor
from fusewright.frontends.tflite.scaling import (
    code_limits,
    has_scaling,
    limited,
    real_value,
    same_scaling,
    steps_of,
    stored,
)
from fusewright.ir import Value
from fusewright.ops.fixed_point import (
    every_byte,
    look_up,
    rescale,
    round_half_away,
    rounding_shift_right,
    scale_by,
    split_factor,
)

RECTIFIERS = {"RELU": (0, math.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}
FUNCTIONS = (
    *("ABS", "CEIL", "COS", "ELU", "EXP", "FLOOR", "GELU", "HARD_SWISH", "LEAKY_RELU", "LOG", "LOGISTIC", "NEG"),
    *("ROUND", "RSQRT", "SIGN", "SIN", "SQRT", "SQUARE", "TANH"),
)


@CONVERTERS(*RECTIFIERS)
def _rectifier(operator: Operator, x: Tensor) -> Value:
    limits, output = RECTIFIERS[operator.kind], operator.output
    if not x.quantised:
        return limited(x.value, limits)
    if same_scaling(x, output):
        return ops.clip(x.value, *code_limits(output, limits))
    factor = float(x.scale) / float(output.scale)
    return output.codes.requantize(steps_of(x), factor, "twice", *code_limits(output, limits))


@CONVERTERS("PRELU")
def _parametric_rectifier(operator: Operator, x: Tensor, slope: Tensor) -> Value:
    if not x.quantised:
        return ops.leaky_relu(x.value, real_value(slope))
    steps, output_scale = steps_of(x), float(operator.output.scale)
    negative = rescale(steps * steps_of(slope), float(x.scale) * float(slope.scale) / output_scale)
    return stored(operator, ops.where(steps < 0, negative, rescale(steps, float(x.scale) / output_scale)))


@CONVERTERS(*FUNCTIONS)
def _function(operator: Operator, x: Tensor) -> Value:
    if not x.quantised or x.dtype.itemsize > 2:
        return _on_floats(operator, x.value)
    if x.dtype.itemsize == 2:
        return stored(operator, _on_steps(operator, x))
    every = replace(x, array=every_byte(x.dtype), variable=None)
    return look_up(known(stored(operator, _on_steps(operator, every)), "the table"), x.value)


def _on_floats(operator: Operator, x: Value) -> Value:
    if operator.kind == "GELU":
        return ops.gelu(x, approximate=operator.option("approximate", False))
    return ops.hard_swish(x) if operator.kind == "HARD_SWISH" else listed(shared_converter(operator)(operator, x))[0]


def _on_steps(operator: Operator, x: Tensor) -> Value:
    """The result in int32 steps from zero: by TFLite Micro's kernel if it has one, or else rounded from floats."""
    kind, steps, output, is_byte = operator.kind, steps_of(x), operator.output, x.dtype.itemsize == 1
    if kind == "ABS":
        return rescale(ops.absolute(steps), float(x.scale) / float(output.scale))
    if kind == "LEAKY_RELU":
        negative = rescale(steps, float(x.scale) * operator.option("alpha", 0) / float(output.scale))
        return ops.where(steps < 0, negative, rescale(steps, float(x.scale) / float(output.scale)))
    if kind in ("LOGISTIC", "TANH"):
        # The kernels give fixed steps, which cover the function's range or, in 16 bits, that from -1 to 1.
        least, greatest = output.codes.limits
        lowest = 0 if kind == "LOGISTIC" and is_byte else -1
        scale = (1 - lowest) / (greatest - least + 1)
        if has_scaling(output, scale, least - round(lowest / scale)):
            return (_sigmoid8 if is_byte else _sigmoid16)(steps, float(x.scale), kind == "TANH")
    if is_byte and kind in ("HARD_SWISH", "RSQRT"):
        return (_hard_swish if kind == "HARD_SWISH" else _reciprocal_root)(steps, x.scale, output.scale)
    real = round_half_away(_on_floats(operator, real_value(x)) * float(1 / output.scale))
    return ops.cast(ops.clip(real, -(2**17), 2**17), dtype=np.int32)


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
    return ops.where(steps <= 0, 256, rescale(root, 2**-20 / float(np.sqrt(scale) * output_scale)))
