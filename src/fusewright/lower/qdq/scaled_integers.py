"""Real tensors held as integers with a scale, and the arithmetic that keeps them so."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.ir import Array, DType, Value
from fusewright.ops.fixed_point import narrowed, scale_by, split_factor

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


def need(condition: Any) -> None:
    if not condition:
        raise NeedsFloats


def compact(array: Any) -> Array:
    """The array, less the repetition along any axis, and a scalar if all its elements are equal."""
    array = np.asarray(array)
    for axis in range(array.ndim):
        first = array[(*[np.s_[:]] * axis, np.s_[:1])]
        array = first if np.all(array == first) else array
    return array.reshape(()) if array.size == 1 else array


@dataclass(frozen=True)
class Grid:
    """The values that a `quantize` can give."""

    scale: Array
    zero_point: Array

    @property
    def dtype(self) -> DType:
        return self.zero_point.dtype

    def nearest(self, real: float) -> int:
        limits = np.iinfo(self.dtype)
        return int(np.clip(np.rint(np.float32(real) / self.scale) + self.zero_point, limits.min, limits.max))


@dataclass(frozen=True)
class Scaled:
    """`clip((steps - zero) * scale, low, high)`, to within `error`. The positive `scale` and `zero` broadcast."""

    steps: Value
    scale: Array
    zero: Array
    bound: int
    """The largest that `abs(steps - zero)` can be."""
    error: float = 0.0
    low: float = -math.inf
    high: float = math.inf

    @staticmethod
    def on(grid: Grid, steps: Value) -> Scaled:
        limits, zero = np.iinfo(steps.dtype), compact(grid.zero_point).astype(np.int64)
        bound = int(np.maximum(limits.max - zero, zero - limits.min).max())
        return Scaled(steps, compact(grid.scale).astype(np.float64), zero, bound)

    @property
    def uniform(self) -> bool:
        return not self.scale.ndim and not self.zero.ndim

    @property
    def is_bytes(self) -> bool:
        return self.steps.dtype.itemsize == 1

    def unclipped(self) -> Scaled:
        """The same, with a rectifier applied to the steps. Other limits fall between steps and wait for a grid."""
        need(self.low in (0, -math.inf) and self.high == math.inf)
        if self.low:
            return self
        return replace(self, steps=ops.maximum(self.steps, self.zero.astype(self.steps.dtype)), low=-math.inf)

    def centred(self) -> Value:
        need(self.bound <= LARGEST_SUM)
        steps = ops.as_dtype(self.unclipped().steps, np.int32)
        return steps - self.zero.astype(np.int32) if self.zero.any() else steps

    def real(self) -> Value:
        return ops.dequantize(self.centred(), self.scale.astype(np.float32))


def wide(steps: Value, scale: Any, bound: Any, error: Any = 0.0) -> Scaled:
    need(bound <= LARGEST_SUM and np.all(scale > 1e-36))
    return Scaled(steps, compact(scale), np.array(0), int(bound), float(error))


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
    return wide(total, x.scale / finer, reach * finer, x.error + (0 if on_grid else x.scale.max() / finer / 2))


def times_constant(x: Scaled, factor: Array) -> Scaled:
    steps = x.centred() if np.all(factor > 0) else x.centred() * compact(np.sign(factor)).astype(np.int32)
    largest = np.abs(factor).max(initial=0)
    return wide(steps, x.scale * np.where(factor == 0, largest, np.abs(factor)), x.bound, x.error * largest)


def plus(x: Scaled, y: Scaled) -> Scaled:
    """Each is multiplied up to a common scale, from the best fraction for the ratio of the two."""
    need(x.uniform and y.uniform and x.bound + y.bound <= LARGEST_SUM)
    coarse, fine = (x, y) if x.scale >= y.scale else (y, x)
    for largest_sum in (EXACT_IN_FLOAT32, LARGEST_SUM):
        ratio = Fraction(float(fine.scale / coarse.scale)).limit_denominator(max(largest_sum // (x.bound + y.bound), 1))
        scale = coarse.scale / ratio.denominator
        if (error := abs(scale * ratio.numerator - fine.scale) * fine.bound) <= coarse.scale * LARGEST_ERROR / 16:
            break
    total = _times(coarse.centred(), ratio.denominator) + _times(fine.centred(), ratio.numerator)
    return wide(
        total, scale, coarse.bound * ratio.denominator + fine.bound * ratio.numerator, x.error + y.error + error
    )


def times(x: Scaled, y: Scaled) -> Scaled:
    need(not x.error and not y.error)
    return wide(x.centred() * y.centred(), x.scale * y.scale, x.bound * y.bound)


def stored(x: Scaled, grid: Grid) -> Value:
    """What `quantize` gives for `x`."""
    need(not grid.scale.ndim and not grid.zero_point.ndim and x.error <= grid.scale * LARGEST_ERROR)
    low, high, limits = grid.nearest(x.low), grid.nearest(x.high), np.iinfo(grid.dtype)
    if x.uniform and (x.steps.dtype, x.scale, x.zero) == (grid.dtype, grid.scale, grid.zero_point):
        return x.steps if (low, high) == (limits.min, limits.max) else ops.clip(x.steps, low, high)
    steps = replace(x, low=-math.inf, high=math.inf).centred()
    factor, rounding = _factor_and_rounding(x.scale / np.float64(grid.scale), grid)
    multiplier, exponent = split_factor(factor)
    if np.any(exponent > 0):
        need(exponent.max() <= 12)
        # What would overflow on the way up saturates in any case.
        reach = compact(np.where(exponent > 0, 2**30 >> np.maximum(exponent, 0), LARGEST_SUM)).astype(np.int32)
        steps = steps if x.bound <= reach.min() else ops.clip(steps, np.asarray(-reach), reach)
    return narrowed(scale_by(steps, multiplier, exponent, rounding), grid.dtype, int(grid.zero_point), low, high)


def _factor_and_rounding(factor: Array, grid: Grid) -> tuple[Array, str]:
    """Bytes get a factor that float32 holds, so that one fused multiply-add can apply it.

    The exception is a fraction such as 1/6, whose results can be true halves that its rounding would tip.
    """
    if grid.dtype.itemsize > 1 or not np.all((factor > 2.0**-100) & (factor < 2.0**100)):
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
