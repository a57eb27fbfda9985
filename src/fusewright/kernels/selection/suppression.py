"""Greedy non-maximum suppression. Each candidate, best first, is tested against vectors of the boxes kept so far."""

from __future__ import annotations

import numpy as np

from fusewright.codegen.language import (
    BOOL,
    INT,
    Expression,
    Variable,
    at_least,
    forever,
    let,
    lift,
    loop,
    no_more_than,
    stop,
    unflatten,
    vectors,
    when,
)
from fusewright.ir import Dimension, TensorType, Value, primitive
from fusewright.kernels.context import KernelContext, kernel
from fusewright.kernels.selection.compaction import any_lane, collect_positions
from fusewright.kernels.selection.keys import sort_key
from fusewright.kernels.selection.sorting import Sorter
from fusewright.kernels.tasks import each_row

NO_BOX = -1


@primitive
def kept_boxes(
    boxes: Value, scores: Value, overlap: Value, threshold: Value | None = None, *, centred: bool, limit: Dimension
) -> TensorType:
    """For each image and class, the numbers of the boxes that `non_max_suppression` keeps, filled up with `NO_BOX`."""
    return TensorType(np.int32, (*scores.shape[:2], limit))


@kernel(kept_boxes, read_once=(1,), epilogue=False, flops=lambda node: node.inputs[1].size)
def suppress(context: KernelContext, *, centred: bool, limit: Dimension) -> None:
    (boxes, scores, overlap, threshold), machine, (result,) = context.inputs, context.machine, context.outputs
    (batch, classes, length), lanes = scores.shape, machine.lanes_of(boxes.dtype)
    sorter, room = Sorter(context, scores.dtype, length), limit + lanes
    memory = context.thread_scratch(boxes.dtype, 5 * room)
    kept = [memory + part * room for part in range(5)]

    def box(image: Dimension, number: Dimension) -> list[Expression]:
        """Its top, left, bottom, right and area."""
        a, b, c, d = (boxes[image, number, part] for part in range(4))
        if centred:
            top, left, bottom, right = a - c / 2, b - d / 2, a + c / 2, b + d / 2
        else:
            # A NaN in either corner reaches the area, so that such a box neither covers nor is covered.
            top, left, bottom, right = no_more_than(a, c), no_more_than(b, d), at_least(c, a), at_least(d, b)
        return [top, left, bottom, right, (bottom - top) * (right - left)]

    def is_covered(own: list[Expression], count: Dimension) -> Expression:
        covered, start = Variable(False, BOOL), Variable(0)
        with forever():
            stop(covered.value | (start.value >= count))
            other = [part.load(let(start.value), lanes) for part in kept]
            height, width = (
                at_least(no_more_than(other[axis + 2], own[axis + 2]) - at_least(other[axis], own[axis]), 0.0)
                for axis in (0, 1)
            )
            common = height * width
            covered.value = any_lane((common > 0.0) & (common / (own[4] + other[4] - common) > overlap[()]))
            start.value += lanes
        return covered.value

    for line in each_row(machine, batch * classes, batch * classes * (length + 20 * limit)):
        image, label = unflatten(line, (batch, classes))

        def is_eligible(position: Dimension, _: Expression) -> Expression:
            return scores[image, label, position] > threshold[()] if threshold else lift(True, BOOL)

        candidates = collect_positions(machine, sorter.places, length, is_eligible)
        for position in loop(candidates):
            score = scores[image, label, let(sorter.places[position], length)]
            sorter.keys[position] = sort_key(score, scores.dtype, descending=True)
        order, count, tried = sorter.sort(candidates), Variable(0), Variable(0)
        with forever():
            stop((tried.value >= candidates) | (count.value >= limit))
            number, place = let(order[let(tried.value)], length), let(count.value, limit)
            with when(~is_covered(own := box(image, number), place)):
                with when((count.value & lanes - 1).equals(0)):
                    for part in kept:  # Boxes without area fill up the vector.
                        part.store(place, 0.0, lanes)
                for part, value in zip(kept, own, strict=True):
                    part[place] = value
                result[line * limit + place] = lift(number, INT)
                count.value += 1
            tried.value += 1
        filled = let(count.value, limit + 1)
        for position in vectors(limit - filled, machine.lanes):
            result[line * limit + filled + position] = NO_BOX
