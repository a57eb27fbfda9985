"""Argmax and argmin. Each lane keeps the least sort key that it has seen, and the step at which it saw it."""

from __future__ import annotations

import numpy as np

from fusewright import ops
from fusewright.codegen.language import (
    INDEX,
    Expression,
    Variable,
    across_lanes,
    at_least,
    below,
    either,
    first_lane,
    flatten,
    lift,
    loop,
    mark,
    no_more_than,
    ramp_in,
    select,
    vectors,
)
from fusewright.ir import DType, Shape
from fusewright.ir.dimensions import product
from fusewright.kernels.context import KernelContext, kernel
from fusewright.kernels.elementwise import elements
from fusewright.kernels.lines import each_line
from fusewright.kernels.selection.keys import key_dtype, lane_numbers, lanes_in_use, sort_key
from fusewright.machine.costs import SHORTEST_ARGMAX_LINE, size_hint
from fusewright.machine.variants import variant
from fusewright.ops.movement import replaced

ALONG_LINES = variant("argmax_along_lines", "The lanes of argmax share one line, instead of taking a line each.")


class _Leaders:
    """The least key of each lane and its step. Of equal keys the first stays, or else the `last`."""

    def __init__(self, dtype: DType, lanes: int, last: bool) -> None:
        self.keys, self.steps, self.last = Variable(np.iinfo(dtype).max, dtype, lanes), Variable(0, dtype, lanes), last

    def offer(self, key: Expression, step: Expression, in_use: bool | Expression = True) -> None:
        old = self.keys.value
        key = select(in_use, key, np.iinfo(key.dtype).max)
        better = select(in_use, key <= old, False) if self.last else key < old
        self.keys.value = no_more_than(old, key)
        self.steps.value = select(better, step.to(key.dtype), self.steps.value)


@kernel(ops.argmax, ops.argmin)
def find_extreme(context: KernelContext, *, axis: int, keepdims: bool, last: bool) -> None:
    (x,), machine = context.inputs, context.machine
    length, others, dtype, lanes = x.shape[axis], replaced(x.shape, axis, 1), key_dtype(x.dtype), machine.lanes
    greatest = context.node.op is ops.argmax

    def key(at: Shape) -> Expression:
        return sort_key(x[at], x.value.dtype, descending=greatest, nan_greatest=greatest)  # A NaN wins both.

    def across_lines() -> None:
        for at in elements(machine, others, 6 * size_hint(length), lanes=lanes):
            leaders = _Leaders(dtype, used.lanes if (used := ramp_in(*at)) else 1, last)
            for position in loop(length):
                place = replaced(at, axis, position)
                if lanes > 1 and not is_last_axis and x.is_dense(1):  # The processor follows fewer streams than this.
                    x.locate(place).prefetch(4 * lanes)
                leaders.offer(key(place), lift(position))
            context.write(flatten(at, others), leaders.steps.value.to(INDEX))

    def along_lines() -> None:
        for line, along in each_line(machine, x.shape, axis, product(others) * (3 * length // lanes + 30)):
            mark(ALONG_LINES)
            leaders = _Leaders(dtype, lanes, last)
            for position in vectors(length, lanes):
                step = first_lane(position) >> lanes.bit_length() - 1
                leaders.offer(lift(key(along(position)), lanes=lanes), step, lanes_in_use(position, lanes))
            keys, positions = leaders.keys.value, leaders.steps.value.to(INDEX) * lanes + lane_numbers(lanes, INDEX)
            wins = keys.equals(across_lanes(no_more_than, keys)) & (positions < length)
            found = select(wins, positions, 0 if last else lift(length))
            context.write(line, across_lanes(at_least if last else no_more_than, found))

    is_last_axis = product(x.shape[axis + 1 :]) == 1
    pays = product(others) == 1 or (is_last_axis and below(SHORTEST_ARGMAX_LINE - 1, length))
    either(lanes > 1 and ALONG_LINES.wanted(pays), along_lines, across_lines)
