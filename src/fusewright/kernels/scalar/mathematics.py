"""float32 functions as vector arithmetic, each within a few units in the last place.

The coefficients are minimax fits of the relative error on the stated ranges, lowest power first.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusewright.codegen.language import Expression, apply, at_least, clamp, lift, multiply_add, no_more_than, select
from fusewright.codegen.language.values import Operand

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
ATAN = (  # (atan(x) / x - 1) / x^2 in x^2, |x| < 1
    -0.333331527, 0.199937728, -0.14211055, 0.106660035, -0.0755221173, 0.0432118285, -0.0163679069, 0.00292068665,
)  # fmt: skip
ASIN = (0.166667539, 0.0749524175, 0.0454771019, 0.0241475848, 0.0422185962)  # The same for asin, |x| < 1 / 2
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
    return _scaled(fraction + 1.0, power)


def expm1(x: Expression) -> Expression:
    return select(apply("absolute", x) < 0.34, multiply_add(x * x, _polynomial(x, EXP), x), exp(x) - 1.0)


def sigmoid(x: Expression, numerator: Operand = 1.0) -> Expression:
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


def with_sign(magnitude: Expression, x: Expression) -> Expression:
    return (magnitude.bits_as(np.int32) ^ x.bits_as(np.int32) & -(2**31)).bits_as(np.float32)


def _odd_series(x: Expression, coefficients: Sequence[float]) -> Expression:
    return multiply_add(x * x * x, _polynomial(x * x, coefficients), x)


def atan(x: Expression) -> Expression:
    size = apply("absolute", x)
    angle = _odd_series(select(size > 1.0, 1.0 / size, size), ATAN)
    return with_sign(select(size > 1.0, math.pi / 2 - angle, angle), x)


def _arcsine(x: Expression) -> tuple[Expression, Expression]:
    """Whether `x` is past a half in size. If so, half its arccosine, and otherwise its arcsine, without the sign."""
    size = apply("absolute", x)
    return size > 0.5, _odd_series(select(size > 0.5, apply("sqrt", (1.0 - size) * 0.5), size), ASIN)


def asin(x: Expression) -> Expression:
    is_large, angle = _arcsine(x)
    return with_sign(select(is_large, multiply_add(angle, -2.0, math.pi / 2), angle), x)


def acos(x: Expression) -> Expression:
    is_large, angle = _arcsine(x)
    far = select(x < 0.0, multiply_add(angle, -2.0, math.pi), angle + angle)
    return select(is_large, far, math.pi / 2 - with_sign(angle, x))


def _hyperbolic(size: Expression, sign: float) -> Expression:
    """(e^x + sign * e^-x) / 2. A large result is made from e^(x / 2), which does not overflow before it does."""
    power = exp(select(size > 80.0, size * 0.5, size))
    return select(size > 80.0, power * 0.5 * power, multiply_add(power, 0.5, 0.5 * sign / power))


def sinh(x: Expression) -> Expression:
    size = apply("absolute", x)
    near_zero = _odd_series(size, [1 / math.factorial(power) for power in (3, 5, 7, 9)])
    return with_sign(select(size < 1.0, near_zero, _hyperbolic(size, -1)), x)


def cosh(x: Expression) -> Expression:
    return _hyperbolic(apply("absolute", x), 1)


def _area(size: Expression, excess: Expression) -> Expression:
    """log(1 + excess). For a large `size` that is log(2 * size), whose square `excess` may not have survived."""
    is_large = size > 4096.0
    return log1p(select(is_large, size - 1.0, excess)) + select(is_large, lift(math.log(2), size.dtype), 0.0)


def asinh(x: Expression) -> Expression:
    size = apply("absolute", x)
    return with_sign(_area(size, size + size * size / (1.0 + apply("sqrt", multiply_add(size, size, 1.0)))), x)


def acosh(x: Expression) -> Expression:
    return select(x < 1.0, np.nan, _area(x, (x - 1.0) + apply("sqrt", (x - 1.0) * (x + 1.0))))


def atanh(x: Expression) -> Expression:
    size = apply("absolute", x)
    return with_sign(select(size > 1.0, np.nan, 0.5 * log1p((size + size) / (1.0 - size))), x)


def tanh_of_softplus(x: Expression) -> Expression:
    """The gate of Mish, with one exponential: n / (n + 2), where n = e^x * (e^x + 2)."""
    power = exp(no_more_than(x, 20.0))
    return (product := power * (power + 2.0)) / (product + 2.0)


def power(x: Expression, y: Expression) -> Expression:
    """As C's `powf`. The logarithm is in float64, since the exponential magnifies its error."""
    size = apply("absolute", x)
    bits = size.to(np.float64).bits_as(np.int64)
    shifted = bits - int(np.float64(math.sqrt(0.5)).view(np.int64))
    mantissa = (bits - (shifted & -(1 << 52))).bits_as(np.float64)
    ratio, twos = (mantissa - 1.0) / (mantissa + 1.0), ((shifted.to(np.uint64) >> 32).to(np.int32) >> 20).to(np.float64)
    exponent = multiply_add(ratio, _polynomial(ratio * ratio, [2 / math.log(2) / odd for odd in range(1, 13, 2)]), twos)
    # Zero and infinity have no mantissa, but any logarithm past this makes a result of zero or infinity.
    exponent = select(size.equals(0.0), -1e300, select(size < np.inf, exponent, size.to(np.float64)))
    exponent = clamp(exponent * y.to(np.float64), -151.0, 129.0)
    integer_part = apply("round", exponent)
    result = _scaled(_polynomial((exponent - integer_part).to(np.float32), EXP2), integer_part.to(np.float32) + ROUNDER)
    half = y * 0.5
    is_whole, is_even = apply("floor", y).equals(y), apply("floor", half).equals(half)
    result = select(
        is_whole & ~is_even, with_sign(result, x), select((x < 0.0) & (size < np.inf) & ~is_whole, np.nan, result)
    )
    return select(y.equals(0.0) | x.equals(1.0) | size.equals(1.0) & apply("absolute", y).equals(np.inf), 1.0, result)


def _scaled(x: Expression, rounded: Expression) -> Expression:
    """`x` times two to a power, given as that power plus `ROUNDER`. Two factors reach subnormals and infinity."""
    power = rounded.bits_as(np.int32) - (ROUNDER_BITS - 254)
    first, second = ((half << 23).bits_as(np.float32) for half in (power >> 1, power - (power >> 1)))
    return x * first * second
