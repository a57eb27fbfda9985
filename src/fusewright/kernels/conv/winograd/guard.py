"""Keeps each NaN and infinity to the windows that hold it. Winograd's transforms would spread it over its patch.

A patch that has one is transformed again, with zeros in their place. They are then added to the results that they
reach, for which the signs of the weights are enough.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from fusewright.codegen.language import (
    BOOL,
    BYTE,
    Buffer,
    Expression,
    Variable,
    across_lanes,
    all_of,
    apply,
    below,
    emit,
    flatten,
    forever,
    let,
    lift,
    loop,
    loops,
    otherwise,
    scratch,
    select,
    stop,
    unflatten,
    vectors,
    when,
)
from fusewright.ir import Array, Dimension, Shape
from fusewright.ir.dimensions import product
from fusewright.kernels.context import KernelContext


def _is_finite(x: Expression) -> Expression:
    return apply("absolute", x) < np.inf


def pack_signs(weights: Array) -> Array:
    """Bits for each filter's positive weights, and for its negative ones."""
    flat = weights.reshape(len(weights), -1)
    return np.stack([np.packbits(chosen, axis=1, bitorder="little") for chosen in (flat > 0, flat < 0)])


class Repair:
    """For so many `slots` of transformed patches, in each of `threads` parts."""

    def __init__(self, context: KernelContext, slots: Dimension, threads: int) -> None:
        self.context, self.lanes, self.signs = context, context.machine.lanes, context.inputs[3]
        self.outputs = tuple(item.outputs for item in context.node.attributes["transforms"])
        self.spoilt = scratch(np.int32, slots, threads > 1)
        self.addends = scratch(np.float32, product(self.outputs) * self.lanes, context.machine.threads > 1)

    def attempts(self, slot: Dimension) -> Iterator[Expression]:
        """A loop around the transform of a patch, which says whether to `clean` it. The body must `inspect` it."""
        again = Variable(False, BOOL)
        with forever():
            self.probe = Variable(0, np.float32, self.lanes)
            yield again.value
            with when(~(again.value | _is_finite(across_lanes(Expression.__add__, self.probe.value))), rarely=True):
                again.value = True
            with otherwise():
                stop()
        self.spoilt[slot] = again.value.to(np.int32)

    def clean(self, patch: Buffer, size: Dimension) -> None:
        for offset in vectors(size, self.lanes):
            patch[offset] = select(_is_finite(element := patch[offset]), element, 0)

    def inspect(self, data: Buffer, stride: Dimension, spans: Sequence[int], channel: Dimension) -> None:
        """Every element of a patch has a share in one of the corners of its transform."""
        for corner in itertools.product(*({0, span - 1} for span in spans)):
            self.probe.value += data[flatten(corner, tuple(spans)) * stride + channel]

    def addend(self, at: Shape, lanes: int) -> Expression:
        return self.addends.load(flatten(at, self.outputs) * self.lanes, lanes)

    def clear(self) -> None:
        for number in loop(product(self.outputs)):
            self.addends.store(number * self.lanes, 0, self.lanes)

    def is_needed(self, slot: Dimension, further: Dimension) -> Expression:
        """For the results of a patch, which also depend on so many `further` ones."""
        found = Variable(0, np.int32)
        for step in loop(further + 1):
            found.value |= self.spoilt[slot + step]
        return found.value.differs(0)

    @contextmanager
    def adding(
        self, needed: Expression, image: Dimension, corner: Sequence[Dimension], column: Dimension
    ) -> Iterator[None]:
        """Within this, `addend` is for these filters and the patch at `corner`. Outside it, all are zero."""
        gaps = self.context.node.attributes["placement"].dilations
        with when(needed, rarely=True):
            for at in loops(self.outputs):
                position = [start + step * gap for start, step, gap in zip(corner, at, gaps, strict=True)]
                self.addends.store(
                    flatten(at, self.outputs) * self.lanes, self._sum(image, position, column), self.lanes
                )
        yield
        with when(needed, rarely=True):
            self.clear()

    def _signs(self, column: Dimension, position: Dimension) -> Expression:
        """Of these filters' weights at a position."""
        positive, negative = (
            self.signs[side, column, position // 8] >> lift(position % 8, BYTE) & 1 for side in (0, 1)
        )
        return lift(positive.to(np.float32) - negative.to(np.float32), lanes=self.lanes)

    def _sum(self, image: Dimension, position: Sequence[Dimension], column: Dimension) -> Expression:
        """Of the terms in one window that are not finite. It ends early once every filter has a NaN."""
        x, attributes = self.context.inputs[0], self.context.node.attributes
        (window, _, gaps, low, _), phases = attributes["placement"], attributes["phases"]
        channels, sizes = x.shape[-1] // product(phases), x.shape[1:-1]
        total, step = Variable(0, np.float32, self.lanes), Variable(0)
        with forever():
            taps = unflatten(number := let(step.value, product(window)), window)
            spans = zip(position, taps, phases, gaps, low, strict=True)
            at = [start + tap // stride * gap - before for start, tap, stride, gap, before in spans]
            first = flatten(tuple(tap % stride for tap, stride in zip(taps, phases, strict=True)), phases) * channels
            inside = (all_of(below(-1, place), below(place, size)) for place, size in zip(at, sizes, strict=True))
            with when(all_of(*inside)):
                channel = Variable(0)
                with forever():
                    own = let(channel.value, channels)
                    element = x[(image, *map(let, at, sizes), let(first + own, x.shape[-1]))]

                    with when(~_is_finite(element)):
                        total.value += element * self._signs(column, let(own * product(window) + number))
                    channel.value += 1
                    stop(element.differs(element) | channel.value.equals(channels))
            step.value += 1
            stop(~emit("any", BOOL, 1, [total.value.equals(total.value)]) | step.value.equals(product(window)))
        return total.value
