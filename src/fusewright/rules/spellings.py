"""Pieces of patterns that cover the ways in which exporters write one thing."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright import ops
from fusewright.ir import Dimension, Value, is_float
from fusewright.rewrite import Match, Pattern, either, near

SMALL_BYTES = 4096
"""A constant of this size may be made or copied freely."""

WIDENS = "an operand has more axes or longer ones than the input, so it changes the result's shape"


def number(pattern: Pattern) -> Pattern:
    """A constant without axes. `plain_scalars` puts every constant of one element that adds no axis in this form."""
    return pattern.where(lambda value: value.constant is not None and not value.rank, "a constant scalar")


def floating(pattern: Pattern) -> Pattern:
    return pattern.where(lambda value: is_float(value.dtype), "of a float dtype")


def times(pattern: Pattern, factor: float) -> Pattern:
    return either(pattern * near(factor), pattern / near(1 / factor))


def product_times(first: Pattern, second: Pattern, factor: float) -> Pattern:
    """`first * second * factor`, in any order."""
    return either(times(first * second, factor), times(first, factor) * second, first * times(second, factor))


def squared(pattern: Pattern) -> Pattern:
    return either(pattern * pattern, pattern**2)


def over(numerator: Pattern, denominator: Pattern) -> Pattern:
    return either(numerator / denominator, numerator * (1 / denominator))


def stretched(x: Value, shape: Sequence[Dimension]) -> Value:
    return x if x.shape == tuple(shape) else ops.broadcast_to(x, shape=shape)


def fits_within(operand: Value, x: Value) -> bool:
    """Whether broadcasting the two gives the shape of `x`."""
    pairs = zip(reversed(operand.shape), reversed(x.shape), strict=False)
    return operand.rank <= x.rank and all(size in (1, wanted) for size, wanted in pairs)


def is_expendable(constant: Value, match: Match) -> bool:
    """Whether a changed copy of this constant leaves the model no larger to speak of."""
    return constant.tensor.bytes <= SMALL_BYTES or match.only_user(constant) is not None  # type: ignore[operator]
