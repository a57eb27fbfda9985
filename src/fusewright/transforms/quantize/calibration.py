"""What the float graph's values are like on the samples, and the ranges that suit them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.errors import InputError
from fusewright.evaluate import interpret
from fusewright.ir import Array, Graph, TensorType, Value

Feeds = Sequence[Mapping[str, Any]]
Range = tuple[float, float]
BINS = 2048
SHARES = np.linspace(1, 0.3, 29)
"""The parts of a range's ends that are tried."""


@dataclass
class Statistics:
    """The range always holds zero. `means` has, for some axes, the mean at each position along that axis."""

    low: float = 0.0
    high: float = 0.0
    means: dict[int, Array] = field(default_factory=dict)

    @property
    def finite(self) -> bool:
        return math.isfinite(self.high - self.low)


def is_activation(value: Value) -> bool:
    return isinstance(value.type, TensorType) and value.dtype == np.float32 and value.constant is None


def gather_statistics(graph: Graph, feeds: Feeds) -> dict[Value, Statistics]:
    statistics: dict[Value, Statistics] = defaultdict(Statistics)
    summed_axes: dict[Value, set[int]] = defaultdict(set)
    for node in graph.nodes:
        if node.op in (ops.conv, ops.matmul) and node.inputs[1].constant is not None:
            summed_axes[node.inputs[0]].add(1 if node.op is ops.conv else node.inputs[0].rank - 1)

    def observe(value: Value, array: Any) -> None:
        if not is_activation(value) or not array.size:
            return
        if value.node is None and np.isnan(array).any():
            raise InputError(f"a sample of the input {value.name!r} holds NaN")
        seen = statistics[value]
        seen.low, seen.high = float(array.min(initial=seen.low)), float(array.max(initial=seen.high))
        for axis in summed_axes[value] if seen.finite else ():
            mean = array.mean(tuple(other for other in range(array.ndim) if other != axis), np.float64)
            seen.means[axis] = seen.means.get(axis, 0) + mean / len(feeds)

    for feed in feeds:
        interpret(graph, feed, observe)
    return statistics


def grid_for(low: Any, high: Any) -> tuple[Any, Any]:
    """The scale and zero point of the finest int8 grid that holds zero and covers the range to half a step."""
    scale = np.where(high - low > 1e-30, (high - low) / 255, 1).astype(np.float32)
    return scale, (np.rint(-low / scale) - 128).astype(np.int8)


def least_error_ranges(graph: Graph, feeds: Feeds, whole: Mapping[Value, Range]) -> dict[Value, Range]:
    """The parts of the `whole` ranges for which rounding and clipping together have the least squared error."""
    counts = {value: np.zeros(BINS) for value, (low, high) in whole.items() if high > low}

    def observe(value: Value, array: Any) -> None:
        if value in counts:  # Zeros are always exact.
            counts[value] += np.histogram(array[array != 0].astype(np.float64), BINS, whole[value])[0]

    for feed in feeds:
        interpret(graph, feed, observe)
    return {value: _best_range(counts[value], *ends) if value in counts else ends for value, ends in whole.items()}


def _best_range(counts: Array, low: float, high: float) -> Range:
    places = low + (np.arange(BINS) + 0.5) * (high - low) / BINS
    lows, highs = low * SHARES, high * SHARES
    below = np.maximum(lows[:, None] - places, 0) ** 2 @ counts
    above = np.maximum(places - highs[:, None], 0) ** 2 @ counts
    rounding = ((highs - lows[:, None]) / 255) ** 2 / 12 * counts.sum()
    first, second = np.unravel_index(np.argmin(below[:, None] + above + rounding), rounding.shape)
    return float(lows[first]), float(highs[second])
