"""`requantize` in 32-bit lanes. By its definition it would take 64-bit ones, which hold half as much."""

from __future__ import annotations

import numpy as np

from fusewright.codegen.language import Expression, lift, mark, select, shuffle
from fusewright.machine.variants import variant
from fusewright.ops.fixed_point import TIE_BITS

IN_32_BITS = variant("requantize_in_32_bits", "`requantize` keeps to 32-bit lanes, but for its products.")


def requantize(x: Expression, multiplier: Expression, shift: Expression, *, rounding: str) -> Expression | None:
    lanes = max(x.lanes, multiplier.lanes)
    if lanes == 1 or rounding == "up" or any(item.dtype != np.int32 for item in (x, multiplier, shift)):
        return None
    if not IN_32_BITS.wanted(True):
        return None
    mark(IN_32_BITS)
    x, multiplier, places = lift(x, lanes=lanes), lift(multiplier, lanes=lanes), shift.to(np.uint32)
    if rounding == "twice":
        high = _high_product(x, multiplier, 2**30)
        magnitude, sign = select(high < 0, -high, high).to(np.uint32), high >> 31
        return (((magnitude + ((1 << places) >> 1)) >> places).to(np.int32) ^ sign) - sign
    high, low = _high_product(x, multiplier, 0), (x * (multiplier << 1)).to(np.uint32)
    floor, fraction = high >> shift, ((high.to(np.uint32) << 1) << (31 - places)) | (low >> places)
    if rounding == "exact":
        beyond = ((low << 1) << (31 - places)).differs(0)
        rises = (fraction | beyond.to(np.uint32) | (floor & 1).to(np.uint32)) > 1 << 31
    else:
        rises = (fraction >> 32 - TIE_BITS).to(np.int32) + (floor & 1) * 2 > 1 << TIE_BITS - 1
    return floor + rises.to(np.int32)


def _high_product(x: Expression, y: Expression, addend: int) -> Expression:
    """`(x * y + addend) >> 31`. Even and odd lanes are multiplied apart, each where it lies in a 64-bit lane."""
    first, second = x.bits_as(np.int64), y.bits_as(np.int64)
    even = ((first << 32 >> 32) * (second << 32 >> 32) + addend).to(np.uint64) >> 31
    odd = ((first >> 32) * (second >> 32) + addend) << 1
    picked = [lane + lane % 2 * x.lanes for lane in range(x.lanes)]
    return shuffle(even.bits_as(np.int32), picked, odd.bits_as(np.int32))
