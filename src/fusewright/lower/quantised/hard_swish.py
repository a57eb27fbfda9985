"""Recognises the table of a hard swish, which four float32 instructions compute faster than it can be read."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fusewright.ir import Array

MARGIN = 2.0**-13
"""How far from a tie every entry must lie, in steps, to leave room for the roundings of float32."""
TRIES, ROUNDS = 64, 6


class HardSwish(NamedTuple):
    """A hard swish in steps: its hard sigmoid rises from 0 at `-knee` to `top` at `knee`."""

    knee: float
    top: float


def _shape(steps: Array, knee: Array) -> Array:
    """Never quite zero, so that it can divide."""
    return steps * np.clip(steps / (2 * knee) + 0.5, 2.0**-40, 1)


def fit_hard_swish(steps: Array, results: Array, low: int, high: int) -> HardSwish | None:
    """The curve that, limited to `low` and `high`, gives exactly these results for these steps, if there is one.

    For each knee the results allow an interval of tops, and the search closes in on the knee with the widest.
    """
    steps, results, ends = steps[steps != 0], results[steps != 0], (0.5, 2.0**12)
    floors = np.where(results == low, -np.inf, results - 0.5 + MARGIN)
    ceilings = np.where(results == high, np.inf, results + 0.5 - MARGIN)
    for _ in range(ROUNDS):
        knees = np.geomspace(*ends, TRIES)
        shapes = _shape(steps, knees[:, None])
        first, second = floors / shapes, ceilings / shapes
        least, greatest = np.minimum(first, second).max(1, initial=0), np.maximum(first, second).min(1, initial=16)
        best = int(np.argmax((greatest - least) / (np.abs(greatest) + least + 2.0**-40)))
        if least[best] < greatest[best]:
            return HardSwish(float(knees[best]), float(least[best] + greatest[best]) / 2)
        ends = knees[max(best - 1, 0)], knees[min(best + 1, TRIES - 1)]
    return None
