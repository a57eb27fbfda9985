"""Keeps Winograd's rounding error within each result's own window.

The transforms mix a whole patch, so their error follows the patch's largest values, even for a window that holds none
of them. The guard estimates that error for each patch, and compares it with what the patch's faintest window allows. A
patch that fails, as one with a NaN or an infinity always does, is convolved directly.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from fusewright.codegen.language import (
    BOOL,
    Buffer,
    Expression,
    Variable,
    across_lanes,
    all_of,
    apply,
    at_least,
    below,
    lift,
    loop,
    multiply_add,
    ramp_in,
    vectors,
)
from fusewright.ir import Array, Dimension, Shape
from fusewright.kernels.conv.winograd.transforms import Transform

LARGEST_ERROR = 2.0**64
"""Below this estimate no transform can overflow."""
LEAST_WEIGHT = 2.0**-40
"""Of a channel in the error, so that a huge value still counts where its weights are zero."""
SPREAD = 4
"""A filter may weigh a channel so many times more or less than the average filter before the guard allows for it."""


def channel_weights(sizes: Array) -> Array:
    """How much each channel counts in the error, and how much in what a window allows.

    `sizes` are each filter's absolute weights, summed by channel. Filters that are all but zero have no say.
    """
    totals = sizes.sum(1, keepdims=True, dtype=np.float64)
    shares = (sizes / np.maximum(totals, np.finfo(np.float64).tiny))[totals[:, 0] >= 1e-7 * totals.max()]
    mean = shares.mean(0)
    upper, lower = np.maximum(mean, shares.max(0) / SPREAD), np.minimum(mean, shares.min(0) * SPREAD)
    upper, lower = np.stack([upper, lower]) / max(upper.max(), LEAST_WEIGHT)
    return np.stack([np.maximum(upper, LEAST_WEIGHT), lower * (lower >= LEAST_WEIGHT)])


class Guard:
    """`weights` are those of `channel_weights`, the first row scaled by the transforms' error.

    Windows are not measured one by one. Along each axis, neighbouring results share a `core` of positions that lies
    in all their windows, and the largest values there are a floor for each of them. `reach` is the positions along
    each axis that a window covers in every channel.
    """

    def __init__(
        self, transforms: Sequence[Transform], reach: Sequence[int], weights: Buffer, channels: Dimension
    ) -> None:
        self.spans, self.weights, self.channels = tuple(item.span for item in transforms), weights, channels
        self.cores = list(itertools.product(*map(_cores, transforms, reach)))
        self.full_segments = max(reach[-1] // transforms[-1].taps, 1)
        self.size = 1 + len(self.cores)
        """The floats of a patch's summary: its error, and then what each core allows."""

    def measure(self, place: Callable[[Shape], Buffer], lanes: int, summary: Buffer) -> None:
        """`place` finds the channels at a position in the patch."""
        total, top, *floors = (Variable(0, np.float32, lanes) for _ in range(1 + self.size))
        for channel in vectors(self.channels, lanes):
            start, count = (used.start, used.count) if (used := ramp_in(channel)) else (channel, 1)

            def largest(positions: Sequence[Shape]) -> Expression:
                """As integers, the bits of magnitudes are in order, with NaN greatest."""
                loads = (place(at).load(start, lanes, count).bits_as(np.int32) & 0x7FFFFFFF for at in positions)
                return reduce(at_least, loads)

            upper, lower = (self.weights.load(row * self.channels + start, lanes, count) for row in (0, 1))
            rest = dict.fromkeys(itertools.product(*map(range, self.spans)))
            peaks: list[Expression] = []
            for floor, core in zip(floors, self.cores, strict=True):
                positions = list(itertools.product(*(places for _, places in core)))
                peak = largest(positions)
                floor.value = multiply_add(peak.bits_as(np.float32), lower, floor.value)
                rest, peaks = {at: None for at in rest if at not in positions}, [reduce(at_least, [*peaks, peak])]
            error = reduce(at_least, peaks + ([largest(list(rest))] if rest else [])).bits_as(np.float32) * upper
            total.value, top.value = total.value + error, at_least(top.value, error)
        # The channels' errors add as a root of squares. This bounds that, and cannot underflow.
        summary[0] = apply("sqrt", _sum(total.value)) * apply("sqrt", across_lanes(at_least, top.value))
        for number, floor in enumerate(floors, 1):
            summary[number] = _sum(floor.value)

    def passes(self, summary: Buffer, counts: Shape, segments: int, gap: int) -> Expression:
        """For a patch with `counts` results along each axis. Further segments read the patches `gap` apart after it."""
        error, floors = Variable(0, np.float32), [Variable(0, np.float32) for _ in self.cores]
        for segment in loop(segments):
            error.value += summary[segment * gap * self.size]
        for segment in loop(self.full_segments):
            for number, floor in enumerate(floors, 1):
                floor.value = at_least(floor.value, summary[segment * gap * self.size + number])
        result = (estimate := error.value * (1 / math.sqrt(segments))) < LARGEST_ERROR
        for floor, core in zip(floors, self.cores, strict=True):
            is_used = all_of(*(below(first, count) for (first, _), count in zip(core, counts, strict=True)))
            result &= ~lift(is_used, BOOL) | (estimate <= floor.value)
        return result


def _cores(transform: Transform, reach: int) -> list[tuple[int, range]]:
    """Along one axis, for each group of results: the first of them, and the positions that all their windows hold."""
    taps = min(transform.taps, reach)
    group = (taps + 1) // 2
    firsts = range(0, transform.outputs, group)
    return [(first, range(min(first + group, transform.outputs) - 1, first + taps)) for first in firsts]


def _sum(x: Expression) -> Expression:
    return across_lanes(Expression.__add__, x)
