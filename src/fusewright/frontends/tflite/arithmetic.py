"""Binary operators and sums on quantised tensors, and changes of quantisation."""

from __future__ import annotations

import numpy as np

from fusewright import ops
from fusewright.frontends.tensorflow_common.functions import reduced
from fusewright.frontends.tensorflow_common.operators import listed
from fusewright.frontends.tflite.conversion import CONVERTERS, shared_converter
from fusewright.frontends.tflite.model import Operator, Tensor
from fusewright.frontends.tflite.scaling import activated, real_value, steps_of, stored
from fusewright.ir import Dimension, Value
from fusewright.ops.fixed_point import rescale, round_half_away, scale_by, split_factor
from fusewright.ops.quantisation import round_away


def _has_small_codes(x: Tensor) -> bool:
    return x.quantised and x.dtype.itemsize <= 2


@CONVERTERS("MUL")
def _multiply(operator: Operator, x: Tensor, y: Tensor) -> Value | list[Value] | None:
    if x.imaginary and y.imaginary:
        (a, b), (c, d) = ((part.value for part in item.parts) for item in (x, y))
        return [a * c - b * d, a * d + b * c]
    if not _has_small_codes(x):
        return None
    factor = float(x.scale) * float(y.scale) / float(operator.output.scale)
    return stored(operator, rescale(steps_of(x) * steps_of(y), factor))


@CONVERTERS("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
def _compare(operator: Operator, x: Tensor, y: Tensor) -> Value | None:
    if not _has_small_codes(x):
        return None
    operands = (rescale(steps_of(item) * 2**8, item.scale) for item in (x, y))
    return listed(shared_converter(operator)(operator, *operands))[0]


@CONVERTERS("ADD", "SUB", "SQUARED_DIFFERENCE")
def _on_common_scale(operator: Operator, x: Tensor, y: Tensor) -> Value | None:
    """Both operands go to a common, finer scale, as far as the result leaves room in 32 bits."""
    if not _has_small_codes(x):
        return None
    power = 2 if operator.kind == "SQUARED_DIFFERENCE" else 1
    room = {(1, 1): 20, (1, 2): 15, (2, 1): 7, (2, 2): 0}[power, x.dtype.itemsize]
    common = 2 * float(max(x.scale, y.scale))
    operands = (rescale(steps_of(item) * 2**room, float(item.scale) / common) for item in (x, y))
    (total,) = listed(shared_converter(operator)(operator, *operands))
    return stored(operator, rescale(total, (common / 2**room) ** power / float(operator.output.scale)))


@CONVERTERS("SUM", "MEAN")
def _sum(operator: Operator, x: Tensor, axes: Tensor) -> Value | None:
    if not _has_small_codes(x):
        return None
    total = reduced(ops.reduce_sum, operator, steps_of(x), axes.value)
    count = x.value.size // total.size if operator.kind == "MEAN" else 1
    return stored(operator, _scaled_mean(total, count, float(x.scale) / float(operator.output.scale)))


def _scaled_mean(total: Value, count: Dimension, factor: float) -> Value:
    """The multiplier takes the division, after it has moved up by as many bits as that would cost."""
    multiplier, exponent = map(int, split_factor(factor))
    if isinstance(count, int):
        bits = min(count.bit_length() - 1, 31 + exponent)
        return scale_by(total, (multiplier << bits) // count, exponent - bits)
    divisor = ops.maximum(ops.as_value(count, np.int32), 1)
    shift = ops.minimum(31 - ops.leading_zeros(divisor), 31 + exponent)
    share = ops.shift_left(multiplier, ops.as_dtype(shift, np.int64)) / ops.as_dtype(divisor, np.int64)
    total = ops.shift_left(total, ops.maximum(exponent - shift, 0))
    return ops.requantize(total, ops.as_dtype(share, np.int32), ops.maximum(shift - exponent, 0))


@CONVERTERS("QUANTIZE")
def _quantize(operator: Operator, x: Tensor) -> Value:
    if not x.quantised:
        return x.value
    return stored(operator, rescale(steps_of(x), float(x.scale) / float(operator.output.scale)))


@CONVERTERS("DEQUANTIZE")
def _dequantize(operator: Operator, x: Tensor) -> Value:
    return ops.as_dtype(real_value(x), operator.output.dtype)


@CONVERTERS("FAKE_QUANT")
def _fake_quantize(operator: Operator, x: Tensor) -> Value:
    """Rounds floats to the steps of a range, which is first moved so that zero is one of them."""
    low, high = np.float32(operator.option("min")), np.float32(operator.option("max"))
    least, greatest = int(operator.option("narrow_range")), 2 ** operator.option("num_bits") - 1
    scale = (high - low) / np.float32(greatest - least)
    zero = np.float32(np.clip(round_away(least - low / scale), least, greatest))
    start, end = float((least - zero) * scale), float((greatest - zero) * scale)
    return round_half_away((ops.clip(x.value, start, end) - start) * float(1 / scale)) * float(scale) + start


@CONVERTERS("L2_NORMALIZATION")
def _unit_length(operator: Operator, x: Tensor) -> Value:
    real = real_value(x)
    return activated(operator, real / ops.maximum(ops.sqrt(ops.reduce_sum(real * real, axes=-1, keepdims=True)), 1e-6))
