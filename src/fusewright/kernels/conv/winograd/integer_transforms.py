"""Winograd transforms for bytes, which are exact.

The points are small fractions, so transformed data and filters can fit 16 bits. The denominators of the usual matrices
are multiplied out, so results come out `gain` times too large. Sums may wrap on the way, as long as those results fit.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from fusewright.codegen.language import Expression
from fusewright.ir import Array
from fusewright.kernels.conv.winograd.transforms import Transform

Point = tuple[int, int]
"""A numerator and a denominator."""

INFINITY = (1, 0)
POINTS: dict[int, tuple[Point, ...]] = {
    1: (INFINITY,),
    3: ((1, 1), (-1, 1), INFINITY),
    4: ((0, 1), (1, 1), (-1, 1), INFINITY),
    5: ((1, 1), (-1, 1), (2, 1), (-2, 1), INFINITY),
    6: ((0, 1), (1, 1), (-1, 1), (2, 1), (-2, 1), INFINITY),
    8: ((0, 1), (1, 1), (-1, 1), (2, 1), (-2, 1), (1, 2), (-1, 2), INFINITY),
}
LARGEST_FACTOR = 16
"""Two axes of byte filters times this still fit 16 bits."""


def _powers(point: Point, count: int) -> list[int]:
    return [point[0] ** power * point[1] ** (count - 1 - power) for power in range(count)]


@dataclass(frozen=True)
class IntegerTransform(Transform):
    @cached_property
    def data_matrix(self) -> Array:
        """Each row is the polynomial that vanishes at all the other points."""
        points = POINTS[self.span]
        factors = ([(-p, q) if q else (1, 0) for p, q in points if (p, q) != point] for point in points)
        return np.array([reduce(np.convolve, row, np.ones(1, int)) for row in factors])

    @cached_property
    def _denominators(self) -> list[int]:
        return [
            int(row @ _powers(point, self.span)) for row, point in zip(self.data_matrix, POINTS[self.span], strict=True)
        ]

    @property
    def gain(self) -> int:
        return math.lcm(*self._denominators)

    @cached_property
    def _late_factors(self) -> list[int]:
        """What each product is multiplied by."""
        factors = [self.gain // denominator for denominator in self._denominators]
        return [2 if abs(n) > LARGEST_FACTOR and n % 4 == 0 else 1 for n in factors]

    def filter_matrix(self) -> Array:
        spans = zip(POINTS[self.span], self._denominators, self._late_factors, strict=True)
        return np.array(
            [np.multiply(_powers(point, self.taps), self.gain // below // late) for point, below, late in spans]
        )

    def of_data(self, values: Sequence[Expression]) -> list[Expression]:
        """The rows for a point and its negative differ only in sign, so the builder merges their halves."""
        wide = [value.to(np.int16) for value in values]
        rows = ([_factored(row[parity::2], wide[parity::2]) for parity in (0, 1)] for row in self.data_matrix.tolist())
        return [_sum([half for half in halves if half]) for halves in rows]

    def of_products(self, values: Sequence[Expression]) -> list[Expression]:
        points = POINTS[self.span]
        at = {
            point: _sum([(late, value)]) for point, late, value in zip(points, self._late_factors, values, strict=True)
        }

        def paired(p: int, q: int, power: int) -> Expression:
            return at[p, q] if not p * q else at[p, q] - at[-p, q] if power % 2 else at[p, q] + at[-p, q]

        return [
            _sum([(_powers((p, q), self.outputs)[power], paired(p, q, power)) for p, q in points if p >= 0])
            for power in range(self.outputs)
        ]


def _factored(factors: Sequence[int], values: Sequence[Expression]) -> tuple[int, Expression] | None:
    """A sum of products, as a common factor and a sum whose last coefficient is positive."""
    if not (terms := [(factor, value) for factor, value in zip(factors, values, strict=True) if factor]):
        return None
    common = math.gcd(*factors) * (1 if terms[-1][0] > 0 else -1)
    return common, _sum([(factor // common, value) for factor, value in terms])


def _sum(terms: Sequence[tuple[int, Expression]]) -> Expression:
    """Terms with factors of one size are added first, and multiplied once."""
    by_size: dict[int, list[tuple[int, Expression]]] = {}
    for factor, value in terms:
        by_size.setdefault(abs(factor), []).append((factor, value))
    parts = []
    for size, group in by_size.items():
        if size:
            sign, total = _signed_sum(group)
            parts.append((sign, total if size == 1 else total + total if size == 2 else total * size))
    sign, total = _signed_sum(parts)
    return total if sign > 0 else -total


def _signed_sum(terms: Sequence[tuple[int, Expression]]) -> tuple[int, Expression]:
    """Adds or subtracts by the sign of each factor. The result is negated if its sign is."""
    (first, total), *others = sorted(terms, key=lambda term: term[0] < 0)
    for factor, value in others:
        total = total + value if factor * first > 0 else total - value
    return first, total
