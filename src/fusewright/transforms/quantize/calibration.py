"""What the float graph's values are like on the samples, and the ranges that suit them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from fusewright.ir import Array, Value
from fusewright.transforms.quantize.samples import Observer, Samples

Range: TypeAlias = tuple[float, float]
BINS = 2048
MOST_COUNTED = 2**19
"""About so many elements of a tensor in one sample go into its histogram."""
SHARES = np.linspace(1, 0.3, 29)
"""The parts of a range's ends that are tried."""


@dataclass(frozen=True)
class Channels:
    """For each channel of a tensor: its extremes, and the sums of its `count` values and of their squares."""

    low: Array
    high: Array
    total: Array
    squares: Array
    count: int

    @staticmethod
    def of(array: Array, axis: int) -> Channels:
        others = tuple(other for other in range(array.ndim) if other != axis)
        with np.errstate(all="ignore"):
            sums = array.sum(others, np.float64), np.square(array).sum(others, np.float64)
        return Channels(array.min(others), array.max(others), *sums, array.size // array.shape[axis])

    def __or__(self, other: Channels) -> Channels:
        extremes = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        with np.errstate(all="ignore"):
            return Channels(*extremes, self.total + other.total, self.squares + other.squares, self.count + other.count)

    @property
    def mean(self) -> Array:
        return self.total / self.count

    @property
    def variance(self) -> Array:
        return np.maximum(self.squares / self.count - self.mean**2, 0)


@dataclass(frozen=True)
class Statistics:
    ranges: dict[Value, Range]
    """Each holds zero."""
    inner_ranges: dict[Value, Range]
    """The same, less the sample that sets each end."""
    sizes: dict[Value, float]
    """The mean number of elements."""
    channels: dict[tuple[Value, int], Channels]
    """By value and axis."""

    def is_finite(self, value: Value) -> bool:
        low, high = self.ranges.get(value, (0, 0))
        return math.isfinite(high - low)


def gather_statistics(observe: Observer, samples: Samples, axes: set[tuple[Value, int]]) -> Statistics:
    """Of all that is observed, and by channel along these axes of some values."""
    found = Statistics({}, {}, {}, {})
    for feed in samples.read("Measuring ranges"):
        arrays = observe(feed)
        for value, array in arrays.items():
            seen = [found.ranges.get(value, (0, 0)), found.inner_ranges.get(value, (0, 0))]
            lows, highs = np.sort([*seen, (array.min(initial=0), array.max(initial=0))], 0).T.tolist()
            found.ranges[value], found.inner_ranges[value] = (lows[0], highs[2]), (lows[1], highs[1])
            found.sizes[value] = found.sizes.get(value, 0) + array.size / len(samples)
        for value, axis in axes:
            if arrays[value].size:
                before, new = found.channels.get((value, axis)), Channels.of(arrays[value], axis)
                found.channels[value, axis] = before | new if before else new
    return found


def least_error_ranges(observe: Observer, samples: Samples, full: Mapping[Value, Range]) -> dict[Value, Range]:
    """The parts of the `full` ranges for which rounding and clipping together have the least squared error."""
    counts = {value: np.zeros(BINS) for value, (low, high) in full.items() if high - low > 1e-30}
    for feed in samples.read("Choosing ranges"):
        arrays = observe(feed)
        for value, histogram in counts.items():
            (low, high), array = full[value], arrays[value].ravel()
            width = np.float32((high - low) / (BINS - 0.01))
            part = array[:: (stride := array.size // MOST_COUNTED | 1)]
            bins = (part / width - np.float32(low) / width).astype(np.int16).clip(0, BINS - 1)
            histogram += np.bincount(bins, part != 0, BINS) * stride  # Zeros are always exact.
    return {value: _best_range(counts[value], *ends) if value in counts else ends for value, ends in full.items()}


def _best_range(counts: Array, low: float, high: float) -> Range:
    places = low + (np.arange(BINS) + 0.5) * (high - low) / BINS
    lows, highs = low * SHARES, high * SHARES
    below = np.maximum(lows[:, None] - places, 0) ** 2 @ counts
    above = np.maximum(places - highs[:, None], 0) ** 2 @ counts
    rounding = ((highs - lows[:, None]) / 255) ** 2 / 12 * counts.sum()
    first, second = np.unravel_index(np.argmin(below[:, None] + above + rounding), rounding.shape)
    return float(lows[first]), float(highs[second])
