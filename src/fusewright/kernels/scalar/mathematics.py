"""float32 functions as vector arithmetic, each within a few units in the last place.

The coefficients are minimax fits of the relative error on the stated ranges, lowest power first.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusewright.codegen.language import Expression, apply, at_least, clamp, multiply_add, no_more_than, select

EXP = (0.499999935, 0.166665207, 0.0416683874, 0.00836871023, 0.00138146127)  # (e^x - 1 - x) / x^2, |x| < ln(2) / 2
EXP2 = (1.0, 0.693146978, 0.240222421, 0.0555073375, 0.00967151305, 0.00132647273)  # 2^x, |x| < 1 / 2
LOG = (0.666667771, 0.399774432, 0.298746025)  # (2 atanh(s) / s - 2) / s^2 in s^2, |s| < 0.172
SINE = (-0.166666605, 0.00833308816, -0.000198111125, 2.60893209e-06)  # (sin(x) / x - 1) / x^2 in x^2, |x| < pi / 2
TANH = (  # tanh(x) / x in x^2, |x| < 9
    (0.999999979, 0.133810268, 0.00349558951, 2.06091034e-05, 1.33546874e-08),
    (1.0, 0.467143424, 0.0258769876, 0.000328563701, 7.77656962e-07),
)
ERF = (  # erf(x) / x in x^2, |x| < 3.92
    (1.12837915, 0.190407015, 0.0527487989, 0.00376564135, 0.000284883424, 2.050085e-06),
    (1.0, 0.502076564, 0.114109341, 0.0149692653, 0.00116254171, 3.8091728e-05),
)
ROUNDER = 1.5 * 2**23
"""Adding it rounds a float to an integer, which then stands in the low bits."""
ROUNDER_BITS = int(np.float32(ROUNDER).view(np.int32))


def _polynomial(x: Expression, coefficients: Sequence[float]) -> Expression:
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = multiply_add(x, total, coefficient)
    return total


def _reduce(x: Expression, period: float, count: Expression, parts: int = 2) -> Expression:
    """`x - count * period`, with the period in parts that are short enough to multiply exactly."""
    for remaining in reversed(range(parts)):
        part = round(period * 2 ** (shift := 8 - math.frexp(period)[1])) / 2**shift if remaining else period
        x, period = multiply_add(count, -part, x), period - part
    return x


def exp_of_normal(x: Expression) -> Expression:
    """A shorter e^x, for a softmax's `x` of at most 0. Results too small to be normal numbers are zero."""
    x = at_least(x, -88.0)
    power = multiply_add(x, math.log2(math.e), ROUNDER + 127)
    rest = multiply_add(x, math.log2(math.e), (ROUNDER + 127) - power)
    return _polynomial(rest, EXP2) * (power.bits_as(np.int32) << 23).bits_as(np.float32)


def exp(x: Expression) -> Expression:
    x = clamp(x, -104.0, 89.0)
    power = multiply_add(x, math.log2(math.e), ROUNDER)
    rest = _reduce(x, math.log(2), power - ROUNDER)
    fraction = multiply_add(rest * rest, _polynomial(rest, EXP), rest)
    power = power.bits_as(np.int32) - (ROUNDER_BITS - 254)
    # Two factors reach the subnormal numbers and infinity.
    first, second = ((half << 23).bits_as(np.float32) for half in (power >> 1, power - (power >> 1)))
    return multiply_add(fraction, first, first) * second


def expm1(x: Expression) -> Expression:
    return select(apply("absolute", x) < 0.34, multiply_add(x * x, _polynomial(x, EXP), x), exp(x) - 1.0)


def sigmoid(x: Expression, numerator: Any = 1.0) -> Expression:
    x, factor = clamp(x, -88.5, 88.0), float(np.float32(-math.log2(math.e)))
    power = multiply_add(x, factor, ROUNDER + 127)
    rest = multiply_add(x, -math.log2(math.e) - factor, multiply_add(x, factor, (ROUNDER + 127) - power))
    return numerator / multiply_add(_polynomial(rest, EXP2), (power.bits_as(np.int32) << 23).bits_as(np.float32), 1.0)


def _saturating(x: Expression, fit: tuple[Sequence[float], Sequence[float]], reach: float) -> Expression:
    """An odd rational function. Past its `reach` it goes on as a line, which the clamp makes exactly 1."""
    square = no_more_than(x * x, reach * reach)
    return clamp(x * (_polynomial(square, fit[0]) / _polynomial(square, fit[1])), -1.0, 1.0)


def tanh(x: Expression) -> Expression:
    return _saturating(x, TANH, 9.0)


def erf(x: Expression) -> Expression:
    return _saturating(x, ERF, 3.92)


def log(x: Expression) -> Expression:
    subnormal = x < 2.0**-126
    bits = select(subnormal, x * 2.0**23, x).bits_as(np.int32)
    power = (bits - int(np.float32(math.sqrt(0.5)).view(np.int32))) >> 23
    mantissa = (bits - (power << 23)).bits_as(np.float32)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    result = ratio * multiply_add(ratio * ratio, _polynomial(ratio * ratio, LOG), 2.0)
    result = multiply_add(select(subnormal, power - 23, power).to(np.float32), math.log(2), result)
    return select((x > 0.0) & (x < np.inf), result, select(x.equals(0.0), -np.inf, select(x < 0.0, np.nan, x)))


def log1p(x: Expression) -> Expression:
    """Rounding `1 + x` moves the argument, and the quotient moves the result back."""
    total = x + 1.0
    return select(total.equals(1.0) | total.equals(np.inf), x, log(total) * (x / (total - 1.0)))


def sine(x: Expression, quarter_turns: int) -> Expression:
    """The sine (0) or cosine (1), for `x` of magnitude below `SINE_REACH`."""
    turns = multiply_add(x, 1 / math.pi, 0.5 * quarter_turns) + ROUNDER
    rest = _reduce(x, math.pi, turns - ROUNDER - 0.5 * quarter_turns, parts=4)
    result = multiply_add(rest * rest * rest, _polynomial(rest * rest, SINE), rest)
    return (result.bits_as(np.int32) ^ (turns.bits_as(np.int32) << 31)).bits_as(np.float32)


SINE_REACH = 8192.0
