"""From 32-bit sums to bytes: `requantize`, a zero point and limits, in a third of the instructions.

float32 gives the same byte unless the real result is very near a tie. The rare vector that has such a lane is done
again in integers.
"""

from __future__ import annotations

import numpy as np

from fusewright import ops
from fusewright.codegen.language import BOOL, Expression, choose, clamp, emit, lift, multiply_add, select
from fusewright.ir import Array, DType, TensorType, Value, primitive
from fusewright.kernels.fusion.composition import evaluate
from fusewright.kernels.scalar.table import spells

ORIGIN, FRACTION_BITS = 768, 14
"""Near this number, the bits of a float32 are fixed-point, with the byte right above so many bits of fraction."""
DOUBT = 2
"""In units of the last of those bits. The roundings of the sum, factor, offset and result come to less."""


@primitive
def rescaled(
    x: Value,
    multiplier: Value,
    shift: Value,
    factor: Value,
    offset: Value,
    negative_offset: Value | None = None,
    *,
    rounding: str,
    zero: int,
    low: int,
    high: int,
    dtype: DType,
) -> TensorType:
    """`clip(requantize(x, multiplier, shift) + zero, low, high)` as bytes. `approximation` gives the other operands."""
    return TensorType(dtype, x.shape)


rescaled.elementwise = True


def approximation(multiplier: Array, shift: Array, rounding: str, zero: int, low: int) -> list[Array]:
    """The factor, the offset, and the offset for negative sums if it differs."""
    offset = ORIGIN + zero + 0.5 + DOUBT * 2.0**-FRACTION_BITS
    # Rounding twice moves each threshold towards zero.
    nudge = np.where(shift > 0, 0.5 ** (shift + 1), 0) if rounding == "twice" else 0
    parts = multiplier * 0.5 ** (31 + shift), offset + nudge, offset - nudge
    return [np.asarray(part, np.float32) for part in parts[: 3 if rounding == "twice" and low < zero else 2]]


@spells(rescaled)
def _rescale(
    x: Expression,
    multiplier: Expression,
    shift: Expression,
    factor: Expression,
    offset: Expression,
    negative_offset: Expression | None,
    *,
    rounding: str,
    zero: int,
    low: int,
    high: int,
    dtype: DType,
) -> Expression:
    if negative_offset is not None:
        offset = select(x < 0, negative_offset, offset)
    real = clamp(multiply_add(x.to(np.float32), factor, offset), ORIGIN + low + 0.5, ORIGIN + high + 0.5)
    bits = real.bits_as(np.int32)
    doubtful = emit("any", BOOL, 1, [(bits & (1 << FRACTION_BITS) - 2 * DOUBT).equals(0)])

    def exact() -> Expression:
        like, operands = [ops.constant(0, np.int32)] * 3, [x, multiplier, shift]
        (steps,) = evaluate(lambda *values: [ops.requantize(*values, rounding=rounding)], like, operands)
        return lift(clamp(steps + zero, low, high) << FRACTION_BITS, lanes=bits.lanes)

    fixed = choose(doubtful, exact, lambda: bits, bits.dtype, bits.lanes)
    # Shifts, unlike a mask, show LLVM that a signed byte fits.
    return ((fixed << 24 - FRACTION_BITS).to(f"{dtype.kind}4") >> 24).to(dtype)
