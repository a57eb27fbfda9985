"""The layer fuzzer's oracle: float64 values in NumPy, each element with the error that float32 may add to it."""

import itertools
from typing import NamedTuple

import numpy as np

ROUNDING, TOLERANCE, TINY = 2.0**-23, 1e-5, 1e-36
"""The error of one operation, and of a sum as a share of its terms' sizes. Below `TINY`, float32 loses digits."""


class Estimate(NamedTuple):
    exact: np.ndarray
    slack: np.ndarray

    @classmethod
    def of(cls, exact, slack=0.0):
        exact = np.asarray(exact, np.float64)
        return cls(exact, np.where(np.isfinite(exact), np.nan_to_num(slack, nan=np.inf, posinf=np.inf), 0))

    @property
    def size(self):
        return np.abs(np.nan_to_num(self.exact, posinf=0, neginf=0)) + self.slack

    def moved(self, function):
        return Estimate(function(self.exact), function(self.slack))

    def mapped(self, function, slope=1.0, roundings=4, absolute=0.0):
        """Through a function that is never steeper than `slope`. It errs by so many roundings of its argument."""
        result = function(self.exact)
        return Estimate.of(result, slope * self.slack + ROUNDING * (roundings * self.size * slope + absolute) + TINY)

    def plus(self, other):
        other = other if isinstance(other, Estimate) else Estimate.of(other)
        return Estimate.of(self.exact + other.exact, self.slack + other.slack + ROUNDING * (self.size + other.size))

    def judge(self, result):
        assert result.shape == self.exact.shape, f"the shape is {result.shape}, not {self.exact.shape}"
        result = result.astype(np.float64)
        right = (np.abs(result - self.exact) <= self.slack) | (result == self.exact) | (self.slack > 1e36)
        wrong = ~(right | (np.isnan(result) & np.isnan(self.exact)))
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            raise AssertionError(
                f"{wrong.sum()} of {wrong.size} elements are wrong: {at} is {result[at]}, "
                f"not {self.exact[at]} within {self.slack[at]:.3g}"
            )


def taps(array, window, strides, dilations, low, high, fill=0.0):
    """For each position in the window: that position, and what every window of [batch, channels, *space] has there."""
    padded = np.pad(array, [(0, 0), (0, 0), *zip(low, high, strict=True)], constant_values=fill)
    spans = list(zip(padded.shape[2:], window, strides, dilations, strict=True))
    counts = [(size - (length - 1) * gap - 1) // step + 1 for size, length, step, gap in spans]
    for tap in itertools.product(*map(range, window)):
        axes = zip(tap, counts, strides, dilations, strict=True)
        yield tap, padded[(..., *(slice(at * gap, at * gap + count * step, step) for at, count, step, gap in axes))]


def _mixed(images, matrix, groups):
    """Images of [batch, channels, *space] times a matrix of [filters, channels of a group]."""
    (batch, _, *space), (filters, channels) = images.shape, matrix.shape
    grouped = images.reshape(batch, groups, channels, int(np.prod(space)))
    return (matrix.reshape(groups, -1, channels) @ grouped).reshape(batch, filters, *space)


def correlate(array, weights, groups=1, **placement):
    weights = weights.astype(np.float64)
    parts = taps(array, weights.shape[2:], **placement)
    return sum(_mixed(part, weights[(..., *tap)], groups) for tap, part in parts)


def window_maximum(array, window, fill=0.0, **placement):
    result = None
    for _, part in taps(array, window, fill=fill, **placement):
        result = part if result is None else np.maximum(result, part)
    return result


def _sum_slack(x, weights, sizes):
    """Sums of whole numbers are exact for as long as float32 can count."""
    whole = not x.slack.any() and (x.size % 1 == 0).all() and (weights % 1 == 0).all()
    return np.where((sizes < 2**24) & whole, 0, TOLERANCE * sizes + TINY * (sizes > 0))


def conv(x, weights, groups=1, **placement):
    """Within `TOLERANCE` of the sum, over channels, of the window's largest input times the absolute weights."""
    magnitudes = np.abs(weights).astype(np.float64)
    largest = window_maximum(x.size, weights.shape[2:], **placement)
    sizes = _mixed(largest, magnitudes.reshape(*weights.shape[:2], -1).sum(-1), groups)
    inherited = correlate(x.slack, magnitudes, groups, **placement) if x.slack.any() else 0
    return Estimate.of(correlate(x.exact, weights, groups, **placement), _sum_slack(x, weights, sizes) + inherited)


def matmul(x, y):
    y = y if isinstance(y, Estimate) else Estimate.of(y)
    return Estimate.of(x.exact @ y.exact, _sum_slack(x, y.size, x.size @ y.size) + x.slack @ y.size + x.size @ y.slack)


def total(x, add):
    """`add` sums an array in some way."""
    return Estimate.of(add(x.exact), add(x.slack) + TOLERANCE * add(x.size) + TINY)


def softmax(x):
    """Along the last axis."""
    shifted = x.exact - x.exact.max(-1, keepdims=True, initial=-np.inf)
    weights = np.exp(shifted)
    weights /= weights.sum(-1, keepdims=True)
    spread = 2 * x.slack.max(-1, keepdims=True, initial=0) + 4 * ROUNDING * np.minimum(np.abs(shifted), 200)
    return Estimate.of(weights, np.minimum(np.where(spread < 1, weights * np.expm1(spread + TOLERANCE), 1) + TINY, 1))


def layer_norm(x, axes, epsilon=1e-5):
    def mean(array):
        return array.sum(axes, keepdims=True) / np.prod([array.shape[axis] for axis in axes])

    centred = x.exact - mean(x.exact)
    deviation = np.sqrt(mean(centred**2) + epsilon)
    moved = x.slack + mean(x.slack) + 0.5 * TOLERANCE * mean(x.size) + ROUNDING * x.size
    drift = np.sqrt(mean(moved**2)) / deviation
    result = centred / deviation
    # The plain form has no answer either where the sum of squares is past float32's range.
    drift[(centred**2).sum(axes, keepdims=True) > 0.999 * np.finfo(np.float32).max] = np.inf
    return Estimate.of(
        result, np.where(drift < 0.5, 2 * moved / deviation + np.abs(result) * (2 * drift + TOLERANCE), np.inf)
    )


def requantised(x, scale, zero, limits):
    """Quantised and dequantised. A value near a tie may take either step."""
    near = x.slack + 4 * ROUNDING * x.size
    low, high = (np.clip(np.rint((x.exact + side * near) / scale) + zero, *limits) - zero for side in (-1, 1))
    return Estimate.of((low + high) / 2 * scale, ((high - low) / 2 + ROUNDING * np.maximum(-low, high)) * scale)
