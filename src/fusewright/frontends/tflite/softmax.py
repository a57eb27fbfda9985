"""Softmax in floats, in 8 bits and in 16."""

from __future__ import annotations

import math

import numpy as np

from fusewright import ops
from fusewright.frontends.shape_arithmetic import known
from fusewright.frontends.tflite.approximations import exp_of_negative, one_over_one_plus, tabulated16
from fusewright.frontends.tflite.conversion import CONVERTERS
from fusewright.frontends.tflite.model import Operator, Tensor
from fusewright.frontends.tflite.scaling import has_scaling, real_value
from fusewright.ir import Array, Value
from fusewright.ops.fixed_point import (
    leading_zeros,
    look_up,
    rescale,
    rounding_high_multiply,
    rounding_shift_right,
    scale_by,
    split_factor,
)

EXPONENT_BITS, SUM_BITS = 5, 12
"""The integer bits of the 8-bit softmax's exponents and of its sums."""


@CONVERTERS("SOFTMAX")
def _softmax(operator: Operator, x: Tensor) -> Value:
    beta, output = operator.option("beta", 0.0), operator.output
    if not x.quantised or not _has_usual_codes(output, x):
        return ops.softmax(real_value(x) if beta == 1 else real_value(x) * beta)
    largest = ops.reduce_max(x.value, axes=-1, keepdims=True)
    below = ops.cast(largest, dtype=np.int32) - ops.cast(x.value, dtype=np.int32)
    if x.dtype == np.int16:
        return output.codes.saturate(_softmax16(below, float(x.scale) * beta), low=0)
    return output.codes.saturate(_softmax8(below, float(x.scale) * beta, 8 * output.dtype.itemsize))


def _has_usual_codes(output: Tensor, x: Tensor) -> bool:
    """The integer kernels give fixed steps. Where one widens 8 bits to 16, no runtime reads the stated scale."""
    if x.dtype == np.int16:
        return has_scaling(output, 2**-15, 0)
    return has_scaling(output, 2**-8 if output.dtype.itemsize == 1 else float(output.scale), output.codes.limits[0])


def _exp_table(scale: float) -> Array:
    """exp(-i * scale) in 31 bits."""
    multiplier, exponent = split_factor(min(scale * 2 ** (31 - EXPONENT_BITS), 2**31 - 1))
    radius = math.floor((2**EXPONENT_BITS - 1) * 2.0 ** (31 - EXPONENT_BITS - int(exponent)))
    steps = ops.constant(-np.arange(256), np.int32)
    powers = exp_of_negative(scale_by(steps, multiplier, exponent), EXPONENT_BITS)
    return known(ops.where(steps < -radius, 0, powers), "the table")


def _softmax8(below: Value, scale: float, output_bits: int) -> Value:
    powers = look_up(_exp_table(scale), below)
    total = ops.reduce_sum(rounding_shift_right(powers, SUM_BITS), axes=-1, keepdims=True)
    zeros = leading_zeros(total)
    reciprocal = one_over_one_plus(ops.shift_left(total, zeros) & 2**31 - 1)
    shift = SUM_BITS + 31 - output_bits - zeros
    # A shift past 31 bits leaves nothing.
    return rounding_shift_right(
        rounding_high_multiply(powers, ops.where(shift > 31, 0, reciprocal)), ops.minimum(shift, 31)
    )


def _softmax16(below: Value, scale: float) -> Value:
    powers = tabulated16(np.exp, -10, 0, rescale(-below, scale / (10 / 65535)) + (2**15 - 1))
    total = ops.reduce_sum(powers, axes=-1, keepdims=True)
    zeros = leading_zeros(total)
    fraction = ops.shift_right(ops.shift_right(ops.shift_left(total, zeros - 1), 13) + 1, 1) - 3 * 2**15
    reciprocal = tabulated16(lambda x: 1 / (1 + x), 0, 1, fraction)
    return rounding_shift_right(powers * reciprocal, 31 - zeros)
