"""Winograd transforms for bytes and filters of three taps, which are exact.

The points are small integers, so transformed data and filters fit 16 bits. The fractions of the usual matrices are
multiplied out, so results come out `gain` times too large. Sums may wrap on the way, as long as those results fit.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fusewright.ir import Array
from fusewright.kernels.language import Expression

FILTER_MATRICES = {
    2: ((2, 0, 0), (1, 1, 1), (1, -1, 1), (0, 0, 2)),
    4: ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 12)),
}


@dataclass(frozen=True)
class IntegerTransform:
    """Along one axis: 2 or 4 `outputs`, from `span` products."""

    outputs: int

    @property
    def span(self) -> int:
        return self.outputs + 2

    @property
    def gain(self) -> int:
        return 2 if self.outputs == 2 else 24

    def filter_matrix(self) -> Array:
        return np.array(FILTER_MATRICES[self.outputs])

    def of_data(self, values: Sequence[Expression]) -> list[Expression]:
        """At most 10 times as large as the values, so two axes of bytes fit."""
        d = [value.to(np.int16) for value in values]
        if self.outputs == 2:
            return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]]
        even, odd = d[4] - d[2], d[3] - d[1]
        inner_even, inner_odd = d[4] - (d[2] << 2), d[3] - (d[1] << 2)
        first, last = ((d[0] - d[2]) << 2) + even, (d[5] - d[3]) - (odd << 2)
        return [first, inner_even + inner_odd, inner_even - inner_odd, even + (odd + odd), even - (odd + odd), last]

    def of_products(self, m: Sequence[Expression]) -> list[Expression]:
        even, odd = m[1] + m[2], m[1] - m[2]
        if self.outputs == 2:
            return [m[0] + even, odd + m[3]]
        far_even, far_odd = m[3] + m[4], m[3] - m[4]
        return [
            m[0] + even + far_even,
            odd + (far_odd << 1),
            even + (far_even << 2),
            odd + (far_odd << 3) + (m[5] << 1),
        ]
