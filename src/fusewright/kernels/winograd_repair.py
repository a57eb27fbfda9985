"""Keeps each NaN and infinity to the windows that hold it. Winograd's transforms would spread it over its patch.

A patch that has one is transformed again, with zeros in their place. They are then added to the results that they
reach, for which the signs of the weights are enough.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from fusewright.ir import Dimension, Shape
from fusewright.ir.dimensions import product
from fusewright.kernels.language import (
    BOOL,
    Buffer,
    Expression,
    Variable,
    across_lanes,
    all_of,
    apply,
    below,
    choose,
    flatten,
    forever,
    let,
    lift,
    loop,
    loops,
    scratch,
    select,
    stop,
    unflatten,
    vectors,
    when,
)
from fusewright.kernels.work import Work


def _is_finite(x: Expression) -> Expression:
    return apply("absolute", x) < np.inf


class Repair:
    """For so many `slots` of transformed patches, in each of `threads` parts."""

    def __init__(self, work: Work, slots: Dimension, threads: int) -> None:
        self.work, self.lanes, self.signs = work, work.machine.lanes, work.inputs[3]
        self.outputs = tuple(item.outputs for item in work.node.attributes["transforms"])
        self.spoilt = scratch(np.int32, slots, threads)
        self.addends = scratch(np.float32, product(self.outputs) * self.lanes, work.machine.threads)

    def attempts(self, slot: Dimension) -> Iterator[Expression]:
        """A loop around the transform of a patch, which says whether to `clean` it. The body must `inspect` it."""
        again = Variable(False, BOOL)
        with forever():
            self.probe = Variable(0, np.float32, self.lanes)
            yield again.value
            stop(again.value | _is_finite(across_lanes(Expression.__add__, self.probe.value)))
            again.value = True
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
        gaps = self.work.node.attributes["placement"].dilations
        with when(needed):
            for at in loops(self.outputs):
                position = [start + step * gap for start, step, gap in zip(corner, at, gaps, strict=True)]
                self.addends.store(
                    flatten(at, self.outputs) * self.lanes, self._sum(image, position, column), self.lanes
                )
        yield
        with when(needed):
            self.clear()

    def _sum(self, image: Dimension, position: Sequence[Dimension], column: Dimension) -> Expression:
        """Of the terms in one window that are not finite."""
        x, (_, channels, *window), attributes = self.work.inputs[0], self.signs.shape, self.work.node.attributes
        (_, _, gaps, low, _), phases = attributes["placement"], attributes["phases"]
        total, step = Variable(0, np.float32, self.lanes), Variable(0)
        with forever():
            taps = unflatten(let(step.value, product(window)), tuple(window))
            spans = zip(position, taps, phases, gaps, low, strict=True)
            at = [start + tap // stride * gap - before for start, tap, stride, gap, before in spans]
            first = flatten(tuple(tap % stride for tap, stride in zip(taps, phases, strict=True)), phases) * channels
            sizes, undefined = x.shape[1:-1], Variable(False, BOOL)
            with when(
                all_of(*(all_of(below(-1, place), below(place, size)) for place, size in zip(at, sizes, strict=True)))
            ):
                for channel in loop(channels):
                    element = x[(image, *map(let, at, sizes), let(first + channel, x.shape[-1]))]
                    with when(~_is_finite(element)):
                        undefined.value |= element.differs(element)
                        signs = choose(
                            undefined.value,
                            lambda: lift(1, np.dtype(np.int8), self.lanes),
                            lambda: lift(self.signs[(column, channel, *taps)], lanes=self.lanes),
                            np.dtype(np.int8),
                            self.lanes,
                        )
                        total.value += element * signs.to(np.float32)
            step.value += 1
            stop(undefined.value | step.value.equals(product(window)))
        return total.value
