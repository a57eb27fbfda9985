"""Fixed-point arithmetic. Each op is defined by integer ops, and a target may have a faster spelling for it.

A real factor below one is an int32 `multiplier`, read as a fraction of 2**31, and a `shift` to the right.
"""

from __future__ import annotations

from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fusewright.errors import GraphError, UnsupportedError
from fusewright.ir import Array, Value
from fusewright.ops.activations import elementwise_composite
from fusewright.ops.elementwise import absolute, as_dtype, cast, floor, shift_left, shift_right, sign, where
from fusewright.ops.indexing import gather
from fusewright.ops.sources import constant

Rounding = Literal["twice", "up", "exact", "even"]
TIE_BITS = 22
"""Where a multiplier is itself rounded, a result within 2**-TIE_BITS of a half is taken for that half."""


@elementwise_composite
def rounding_high_multiply(x: Value, multiplier: Value) -> Value:
    """`x * multiplier / 2**31` in int32, with halves rounded up. They may not both be -2**31."""
    return cast(shift_right(_wide(x) * _wide(multiplier) + 2**30, 31), dtype=np.int32)


@elementwise_composite
def rounding_shift_right(x: Value, shift: Value) -> Value:
    """`x / 2**shift`, with halves rounded away from zero."""
    dropped = ~shift_left(-1, shift)
    threshold = shift_right(dropped, 1) + cast(x < 0, dtype=x.dtype)
    return shift_right(x, shift) + cast(threshold < (x & dropped), dtype=x.dtype)


@elementwise_composite
def requantize(accumulator: Value, multiplier: Value, shift: Value, *, rounding: Rounding = "twice") -> Value:
    """`accumulator * multiplier / 2**(31 + shift)` in int32, for a multiplier >= 0 and a shift from 0 to 31.

    `rounding` is one of:
    - "twice": halves go up after the product, then away from zero after the shift, as in TFLite Micro.
    - "up": once, with halves up, as TFLite Micro rounds int64 sums. Here the shift may be as low as -30.
    - "exact": once, with halves to the even neighbour, as in ONNX.
    - "even": like "exact", for a multiplier that only approximates a fraction such as 1/6. See `TIE_BITS`.
    """
    if rounding == "twice":
        return rounding_shift_right(rounding_high_multiply(accumulator, multiplier), shift)
    product, bits = _wide(accumulator) * _wide(multiplier), _wide(shift) + 31
    if rounding == "up":
        addend = shift_left(1, bits - 1)
    elif rounding == "exact":
        addend = shift_left(1, bits - 1) - 1 + (shift_right(product, bits) & 1)
    elif rounding == "even":
        margin = shift_left(1, bits - TIE_BITS)
        addend = shift_left(1, bits - 1) - margin + (shift_right(product, TIE_BITS - 1) & (margin * 2))
    else:
        raise GraphError(f"the rounding must be one of {get_args(Rounding)}, not {rounding!r}")
    return cast(shift_right(product + addend, bits), dtype=np.int32)


@elementwise_composite
def leading_zeros(x: Value) -> Value:
    """How many zero bits stand above the highest one of a positive int32."""
    count = constant(1, np.int32)
    for bits in (16, 8, 4, 2, 1):
        step = where(x < 2 ** (31 - bits), np.array(bits, np.int32), 0)
        x, count = shift_left(x, step), count + step
    return count


@elementwise_composite
def quantize_half_away(x: Value, scale: Value, zero_point: Value) -> Value:
    """Like `quantize` on float32, but halves go away from zero, as in TFLite."""
    return cast(round_half_away(x / scale) + cast(zero_point, dtype=x.dtype), dtype=zero_point.dtype)


def round_half_away(x: Value) -> Value:
    # Adding a whole half would carry the float32 just below a half up to one.
    return sign(x) * floor(absolute(x) + float(np.nextafter(np.float32(0.5), np.float32(0))))


def split_factor(factor: ArrayLike) -> tuple[Array, Array]:
    """The int32 multipliers and exponents for which `factor` is nearest `multiplier * 2**(exponent - 31)`."""
    fraction, exponent = np.frexp(np.asarray(factor, np.float64))
    multiplier = np.floor(fraction * 2**31 + 0.5)
    carried = multiplier == 2**31
    multiplier, exponent = np.where(carried, 2**30, multiplier), exponent + carried
    vanishes = exponent < -31
    return np.where(vanishes, 0, multiplier).astype(np.int32), np.where(vanishes, 0, exponent).astype(np.int32)


def scale_by(x: Value, multiplier: Array | int, exponent: Array | int, rounding: Rounding = "twice") -> Value:
    """`x`, an int32, times a factor from `split_factor`. A positive exponent must not make `x` overflow."""
    if np.any(exponent > 0):
        x = shift_left(x, constant(np.maximum(exponent, 0), np.int32))
    return requantize(
        x, constant(multiplier, np.int32), constant(np.maximum(-exponent, 0), np.int32), rounding=rounding
    )


def rescale(x: Value, factor: ArrayLike, rounding: Rounding = "twice") -> Value:
    """Integers times real factors, in int32. A factor above 1 must not make an int32 `x` overflow."""
    if not np.all(np.asarray(factor) < 2**30):
        raise UnsupportedError("the scale of its output is too small for those of its inputs")
    multiplier, exponent = split_factor(factor)
    if x.dtype != np.int64:
        return scale_by(x, multiplier, exponent, rounding)
    # A 64-bit sum leaves room for only 16 bits of the multiplier.
    short = np.minimum((multiplier.astype(np.int64) + 2**15) >> 16, 2**15 - 1)
    return requantize(x, constant(short, np.int32), constant(-16 - exponent, np.int32), rounding="up")


def every_byte(dtype: DTypeLike) -> Array:
    """All the values of an 8-bit dtype, in the order that `look_up` expects of a table."""
    return np.arange(256, dtype=np.uint8).view(dtype)


def look_up(table: Array, x: Value) -> Value:
    """The entries that the low byte of each element picks from a table of 256."""
    return gather(constant(table), as_dtype(x, np.uint8))


def _wide(x: Value) -> Value:
    return as_dtype(x, np.int64)
