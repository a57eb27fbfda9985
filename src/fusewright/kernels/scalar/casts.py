"""Casts. Registers hold the narrow types (half floats and below, 4- and 2-bit integers) as their bits."""

from __future__ import annotations

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from fusewright.codegen.language import (
    Expression,
    apply,
    at_least,
    builder,
    clamp,
    constant,
    emit,
    let,
    mark,
    no_more_than,
    select,
    table,
    vector,
)
from fusewright.ir import DType, is_float, is_integer
from fusewright.machine.variants import variant

HALF_INSTRUCTIONS = variant("float16_instructions", "Converts to and from float16 by the processor's own instructions.")


@cache
def storage(dtype: DType) -> DType:
    """The dtype in which registers and buffers hold elements of `dtype`."""
    native = dtype.isbuiltin != 2 and dtype.kind in "biuf" and dtype != np.float16
    return dtype if native else np.dtype(f"u{dtype.itemsize}")


def literal(value: Any, dtype: DType) -> Expression:
    return constant(np.asarray(value, dtype).reshape(()).view(storage(dtype)), storage(dtype))


def _converts_halves() -> bool:
    machine = builder().machine
    if converts := machine is not None and machine.converts_halves and HALF_INSTRUCTIONS.wanted(True):
        mark(HALF_INSTRUCTIONS)
    return converts


def widened(x: Expression, dtype: DType) -> Expression:
    """The number that the bits of a narrow type stand for, as float32 or a byte."""
    if storage(dtype) == dtype:
        return x
    if is_integer(dtype):
        limits = ml_dtypes.iinfo(dtype)
        return (x.to(np.int8 if limits.min else np.uint8) << 8 - limits.bits) >> 8 - limits.bits
    if dtype.itemsize == 1:
        numbers = table(np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32))
        return vector([numbers[let(x.lane(lane).to(np.int64), 256)] for lane in range(x.lanes)])
    if dtype == np.float16 and _converts_halves():
        return emit("from_half", np.dtype(np.float32), x.lanes, [x])
    bits = x.to(np.uint32)
    if dtype != np.float16:
        return (bits << 16).bits_as(np.float32)
    magnitude = (bits & 0x7FFF) << 13
    rescaled = (magnitude.bits_as(np.float32) * 2.0**112).bits_as(np.uint32)
    return (select(magnitude >= 0x7C00 << 13, magnitude | 0xFF << 23, rescaled) | (bits & 0x8000) << 16).bits_as(
        np.float32
    )


def cast(x: Expression, source: DType, target: DType) -> Expression:
    if source == target:
        return x
    x = widened(x, source)
    if is_integer(target):
        limits = ml_dtypes.iinfo(target)
        if x.dtype.kind == "f":
            x = _truncated(x, int(limits.min), int(limits.max))
        return x.to(target) if storage(target) == target else x.to(np.uint8) & (1 << limits.bits) - 1
    if is_float(target) and storage(target) != target:
        return _narrowed(x if x.dtype.kind == "f" else x.to(np.float32), target)
    return x.to(target)


def _truncated(x: Expression, low: int, high: int) -> Expression:
    """Saturates, and gives 0 for NaN."""
    x = select(x.equals(x), x, 0.0)
    if high < 2**24:
        return clamp(x, low, high).to(np.int32)
    dtype = np.dtype(f"{'i' if low else 'u'}{(high.bit_length() + 1) // 8}")
    past = x >= float(high + 1)
    return select(past, high, at_least(select(past, 0.0, x), float(low)).to(dtype))


def _narrowed(x: Expression, dtype: DType) -> Expression:
    """Rounds half to even. What overflow, NaN and negative zero become is read from the type itself."""
    if (x.dtype, dtype) == (np.float32, np.float16) and _converts_halves():
        return emit("to_half", storage(dtype), x.lanes, [x])
    wide, narrow, integer = np.finfo(x.dtype), ml_dtypes.finfo(dtype), np.dtype(f"i{x.dtype.itemsize}")

    def code(number: float) -> int:
        with np.errstate(all="ignore"):
            return int(np.array(number, np.float32).astype(dtype).view(storage(dtype)))

    magnitude, dropped = apply("absolute", x), wide.nmant - narrow.nmant
    smallest = float(narrow.smallest_normal)
    bits = magnitude.bits_as(integer)
    rounded = (bits + ((bits >> dropped) & 1 | (narrow.nmant == 0)) + ((1 << dropped - 1) - 1)) >> dropped
    rounded = rounded - (int(narrow.minexp - wide.minexp + 1) << narrow.nmant) + code(smallest)
    if code(smallest):
        # Adding this makes the hardware round to the spacing of the subnormal numbers.
        rounder = constant(float(narrow.smallest_subnormal) * 2.0**wide.nmant, x.dtype)
        rounded = select(
            magnitude < smallest, (magnitude + rounder).bits_as(integer) - rounder.bits_as(integer), rounded
        )
    overflows = rounded > code(float(narrow.max))
    result = select(overflows, code(np.inf), at_least(no_more_than(rounded, code(float(narrow.max))), 0))
    if not code(smallest):  # Only exponents: no sign and no zero.
        return select(x > 0.0, result, code(np.nan)).to(storage(dtype))
    negative = x.bits_as(integer) < 0
    result = select(negative & (result.differs(0) | bool(code(-0.0))), result | code(-1.0) ^ code(1.0), result)
    return select(x.equals(x), result, code(np.nan)).to(storage(dtype))
