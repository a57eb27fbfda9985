"""The transforms of Winograd's minimal filtering, by polynomial interpolation (Cook and Toom)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.polynomial.polynomial import polyfromroots

from fusewright.codegen.language import Expression, multiply_add
from fusewright.ir import Array

POINTS: dict[int, tuple[float, ...]] = {
    1: (),
    3: (1, -1),
    4: (0, 1, -1),
    5: (0.625, -0.625, 1.5, -1.5),
    6: (0, 0.625, -0.625, 1.5, -1.5),
    7: (0.375, -0.375, 1, -1, 2, -2),
    8: (0, 0.5, -0.5, 1, -1, 2, -2),
}
"""For each span, the points besides infinity. Pairs share arithmetic, and near-reciprocals keep errors small."""


@dataclass(frozen=True)
class Transform:
    """Along one axis: `outputs` results of a filter of `taps`, from `span` products."""

    outputs: int
    taps: int

    @property
    def span(self) -> int:
        return self.outputs + self.taps - 1

    @cached_property
    def _data_matrix(self) -> list[Array]:
        points = POINTS[self.span]
        return [polyfromroots([other for other in points if other != point]) for point in (*points, None)]

    def filter_matrix(self) -> Array:
        points = np.array(POINTS[self.span], np.float64)
        weights = [np.prod(point - points[points != point]) for point in points]
        return np.vstack([np.vander(points, self.taps, increasing=True) / np.c_[weights], np.eye(self.taps)[-1]])

    def of_data(self, values: Sequence[Expression]) -> list[Expression]:
        """The rows for a point and its negative differ only in sign, so the builder merges their halves."""
        results = []
        for row in self._data_matrix:
            halves = [_combination(row[parity::2], values[parity::2]) for parity in (0, 1)]
            results.append(_sum([half for half in halves if half is not None]))
        return results

    def of_products(self, values: Sequence[Expression]) -> list[Expression]:
        at = dict(zip(POINTS[self.span], values, strict=False))
        results = []
        for power in range(self.outputs):
            terms = [
                (point**power, at[point] - at[-point] if power % 2 else at[point] + at[-point])
                for point in at
                if point > 0
            ]
            terms += [(1, at[0])] if power == 0 and 0 in at else []
            results.append(_sum(terms + [(1, values[-1])] * (power == self.outputs - 1)))
        return results


def _combination(factors: Array, values: Sequence[Expression]) -> tuple[float, Expression] | None:
    """A sum of products, as a factor and a sum whose last coefficient is 1."""
    terms = [(float(factor), value) for factor, value in zip(factors, values, strict=False) if abs(factor) > 1e-12]
    return (terms[-1][0], _sum([(factor / terms[-1][0], value) for factor, value in terms])) if terms else None


def _sum(terms: Sequence[tuple[float, Expression]]) -> Expression:
    (factor, total), *others = sorted(terms, key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, value in others:
        total = total + value if factor == 1 else total - value if factor == -1 else multiply_add(value, factor, total)
    return total
