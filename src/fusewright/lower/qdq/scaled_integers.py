"""Real tensors held as integers with a scale, and the arithmetic that keeps them so."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from fusewright import ops
from fusewright.ir import Array, DType, Value
from fusewright.lower.ranges import Range
from fusewright.ops.fixed_point import Rounding, split_factor
from fusewright.ops.quantisation import Quantisation, compact

LARGEST_SUM = 2**31 - 2**17
"""Leaves an int32 room for a zero point."""
LARGEST_ERROR = 2.0**-12
"""How much of a step the integers may be off before they are rounded. A long float32 sum is no nearer."""
FLOAT32_ROUNDING = 2.0**-22
EXACT_IN_FLOAT32 = 2**24
"""float32 holds every integer up to this one."""
FACTORS_AT_ONCE = 4096
"""A tensor may have a factor for each element, and each is tried against 256 halves."""


class NeedsFloats(Exception):
    """Integers cannot do this faithfully, so the float computation stays."""


def need(condition: object) -> None:
    if not condition:
        raise NeedsFloats


@dataclass(frozen=True, eq=False)
class Scaled(Quantisation):
    """The real tensor that `codes` stand for, clipped to `low` and `high`, to within `error`. The scale is float64."""

    codes: Value
    bound: int
    """The largest that `abs(codes - zero_point)` can be."""
    error: float = 0.0
    low: float = -math.inf
    high: float = math.inf

    @staticmethod
    def read(codes: Value, quantisation: Quantisation, known: Range | None = None) -> Scaled:
        (least, greatest), zero = known or quantisation.limits, quantisation.zero_point.astype(np.int64)
        bound = int(np.maximum(greatest - zero, zero - least).max())
        return Scaled(quantisation.scale.astype(np.float64), quantisation.zero_point, codes, bound)

    @property
    def is_bytes(self) -> bool:
        return self.dtype.itemsize == 1

    def unclipped(self) -> Scaled:
        """The same, with a rectifier applied to the codes. Other limits fall between codes, so they must wait."""
        need(self.low in (0, -math.inf) and self.high == math.inf)
        return self if self.low else replace(self, codes=ops.maximum(self.codes, self.zero_point), low=-math.inf)

    def centred(self) -> Value:
        need(self.bound <= LARGEST_SUM)
        return self.centre(self.unclipped().codes)

    def real(self) -> Value:
        return ops.dequantize(self.centred(), self.scale.astype(np.float32))


def in_int32(steps: Value, scale: Array, bound: float, error: Array | float = 0.0) -> Scaled:
    need(bound <= LARGEST_SUM and np.all(scale > 1e-36))
    return Scaled(compact(scale), np.zeros((), np.int32), steps, int(bound), float(error))


def _times(steps: Value, factor: int) -> Value:
    return steps if factor == 1 else steps * factor


def plus_constant(x: Scaled, addend: Array) -> Scaled:
    """A bias on the grid of `x` is added exactly. For any other, the steps are made as fine as 32 bits allow."""
    steps = addend / x.scale
    reach = x.bound + float(np.abs(steps).max(initial=0)) + 1
    need(reach <= LARGEST_SUM)
    on_grid = np.all(np.abs(steps - np.rint(steps)) <= np.abs(steps) * FLOAT32_ROUNDING)
    finer = 1 if on_grid else 2 ** int(math.log2(LARGEST_SUM / reach))
    total = _times(x.centred(), finer) + np.asarray(np.rint(steps * finer), np.int32)
    return in_int32(total, x.scale / finer, reach * finer, x.error + (0 if on_grid else x.scale.max() / finer / 2))


def times_constant(x: Scaled, factor: Array) -> Scaled:
    steps = x.centred() if np.all(factor > 0) else x.centred() * compact(np.sign(factor)).astype(np.int32)
    largest = np.abs(factor).max(initial=0)
    return in_int32(steps, x.scale * np.where(factor == 0, largest, np.abs(factor)), x.bound, x.error * largest)


def plus(x: Scaled, y: Scaled) -> Scaled:
    """Each is multiplied up to a common scale, from the best fraction for the ratio of the two."""
    need(x.per_tensor and y.per_tensor and 0 < x.bound + y.bound <= LARGEST_SUM)
    coarse, fine = (x, y) if x.scale >= y.scale else (y, x)
    for largest_sum in (EXACT_IN_FLOAT32, LARGEST_SUM):
        ratio = Fraction(float(fine.scale / coarse.scale)).limit_denominator(max(largest_sum // (x.bound + y.bound), 1))
        scale = coarse.scale / ratio.denominator
        if (error := abs(scale * ratio.numerator - fine.scale) * fine.bound) <= coarse.scale * LARGEST_ERROR / 16:
            break
    total = _times(coarse.centred(), ratio.denominator) + _times(fine.centred(), ratio.numerator)
    return in_int32(
        total, scale, coarse.bound * ratio.denominator + fine.bound * ratio.numerator, x.error + y.error + error
    )


def times(x: Scaled, y: Scaled) -> Scaled:
    need(not x.error and not y.error)
    return in_int32(x.centred() * y.centred(), x.scale * y.scale, x.bound * y.bound)


def requantized(x: Scaled, target: Quantisation) -> Value:
    """What `quantize` gives for `x`, with one scale and zero point."""
    need(x.error <= target.scale * LARGEST_ERROR)
    low, high = target.code_of(x.low), target.code_of(x.high)
    if x.per_tensor and (x.dtype, x.scale, x.zero_point) == (target.dtype, target.scale, target.zero_point):
        return x.codes if (low, high) == target.limits else ops.clip(x.codes, low, high)
    steps = replace(x, low=-math.inf, high=math.inf).centred()
    factor, rounding = _factor_and_rounding(x.scale / np.float64(target.scale), target.dtype)
    _, exponent = split_factor(factor)
    if np.any(exponent > 0):
        need(exponent.max() <= 12)
        # What would overflow on the way up saturates in any case.
        reach = compact(np.where(exponent > 0, 2**30 >> np.maximum(exponent, 0), LARGEST_SUM)).astype(np.int32)
        steps = steps if x.bound <= reach.min() else ops.clip(steps, np.asarray(-reach), reach)
    return target.requantize(steps, factor, rounding, low, high)


def _factor_and_rounding(factor: Array, dtype: DType) -> tuple[Array, Rounding]:
    """Bytes get a factor that float32 holds, so that one fused multiply-add can apply it.

    The exception is a fraction such as 1/6, whose results can be true halves that its rounding would tip.
    """
    if dtype.itemsize > 1 or not np.all((factor > 2.0**-100) & (factor < 2.0**100)):
        return factor, "even"
    short = factor.astype(np.float32).astype(np.float64)
    rounded = np.unique(factor[short != factor])
    parts = np.array_split(rounded, len(rounded) // FACTORS_AT_ONCE + 1)
    return (factor, "even") if any(map(_gives_halves, parts)) else (short, "exact")


def _gives_halves(factors: Array) -> bool:
    sums = (np.arange(256) + 0.5) / factors[:, None]
    # Scales such as 0.1 and 0.6 are rounded themselves, and are taken at their word for small sums.
    slack = sums * np.where(sums <= 128, FLOAT32_ROUNDING, 2.0**-50)
    return bool(np.any((np.abs(sums - np.rint(sums)) <= slack) & (sums < EXACT_IN_FLOAT32)))
