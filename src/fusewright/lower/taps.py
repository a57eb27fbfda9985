"""A convolution whose windows lie mostly in the padding, as a sum over its taps of products that leave that out.

The wide dilations of an atrous pyramid are like this, and so is any window on a very small image.
"""

from __future__ import annotations

import itertools
import math
from functools import reduce
from typing import NamedTuple

import numpy as np

from fusewright import ops
from fusewright.ir import Dimension, Shape, Value
from fusewright.ir.dimensions import ceil_divide, maximum, minimum, product
from fusewright.kernels.conv.input_bands import Placement
from fusewright.machine import Machine, costs
from fusewright.machine.costs import image_hint, size_hint, streamed_gemm_cycles
from fusewright.machine.variants import variant

TAP_BY_TAP = variant("tap_by_tap", "Convolves each tap only where it lies inside the image, and adds the results.")


class Span(NamedTuple):
    """Along one axis: the results for which a tap lies inside the image, and where the first of them reads it."""

    tap: int
    first: Dimension
    length: Dimension
    start: Dimension


def _spans(image: Shape, result: Shape, placement: Placement) -> list[tuple[Span, ...]]:
    """For each tap that may lie inside the image."""
    axes = []
    for size, total, taps, step, gap, low, _ in zip(image[1:-1], result[1:-1], *placement, strict=True):
        spans = []
        for tap in range(size_hint(taps)):
            first = minimum(ceil_divide(maximum(low - tap * gap, 0), step), total)
            count = maximum(minimum(total, ceil_divide(size + low - tap * gap, step)) - first, 0)
            spans.append(Span(tap, first, count, maximum(minimum(first * step + tap * gap - low, size - 1), 0)))
        axes.append([span for span in spans if span.length != 0])
    return list(itertools.product(*axes))


def _pays(machine: Machine, image: Shape, result: Shape, placement: Placement) -> bool:
    image = image_hint(image)
    axes = zip(image[1:-1], *placement, strict=True)
    space = [(size + low + high - (taps - 1) * gap - 1) // step + 1 for size, taps, step, gap, low, high in axes]
    result = image[0], *(maximum(size, 1) for size in space), result[-1]

    def cycles(counts: Shape, taps: Dimension) -> int:
        rows, depth, columns = image[0] * product(counts), size_hint(taps * image[-1]), size_hint(result[-1])
        return size_hint(streamed_gemm_cycles(machine.lanes, rows, depth, columns, costs.FLOAT_PACE, 4))

    adding = costs.TAP_CYCLES + costs.TAP_SUM_CYCLES * size_hint(product(result)) // machine.lanes
    by_taps = sum(
        adding + cycles(tuple(span.length for span in spans), 1) for spans in _spans(image, result, placement)
    )
    return by_taps < costs.TAPS_SHARE * cycles(result[1:-1], product(placement.window))


def tap_by_tap(machine: Machine, x: Value, weights: Value, shape: Shape, placement: Placement) -> Value | None:
    """The convolution of an NHWC image, or None if too little of it is padding."""
    if weights.constant is None or weights.dtype != np.float32 or not placement.is_padded or machine.lanes == 1:
        return None
    is_fixed = all(isinstance(size, int) for size in (*placement.low, *placement.high))
    if not is_fixed or math.prod(map(size_hint, placement.window)) > costs.MOST_SEPARATE_TAPS:
        return None
    if not TAP_BY_TAP.wanted(_pays(machine, x.shape, shape, placement)):
        return None
    filters, terms = np.asarray(weights.constant), []
    # A weight that is not finite makes NaN of the padding.
    for spans in _spans(x.shape, shape, placement) if np.isfinite(filters).all() else ():
        taps, firsts, counts, starts = zip(*spans, strict=True)
        sizes, steps = (x.shape[0], *counts, x.shape[-1]), (1, *placement.strides, 1)
        term = ops.slice(x, starts=(0, *starts, 0), sizes=sizes, steps=steps) @ filters[(..., *taps)].T
        high = (total - first - count for total, first, count in zip(shape[1:-1], firsts, counts, strict=True))
        terms.append(ops.with_shape(ops.pad(term, low=(0, *firsts, 0), high=(0, *high, 0)), shape))
    return reduce(ops.add, terms) if terms and TAP_BY_TAP.chosen() else None
