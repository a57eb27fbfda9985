"""Attention that never stores its scores: a program takes some queries past all the keys, with a running softmax."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusewright import ops
from fusewright.codegen.language import BOOL, Variable, at_least, flatten, lift, loop, same, select
from fusewright.codegen.triton.tiles import COLUMNS, ROWS, across, dot, lanes, tile_size
from fusewright.ir import Node
from fusewright.ir.dimensions import ceil_divide
from fusewright.kernels.fusion.views import stretched
from fusewright.kernels.scalar.mathematics import exp_of_normal
from fusewright.targets.cuda.kernels.context import KernelContext, kernel
from fusewright.targets.cuda.kernels.products import SMALLEST_SIDE

WIDEST_HEAD = 128
POSITIONS = 32


def has_kernel(node: Node) -> bool:
    widths = (value.shape[3] for value in node.inputs[:3])
    return node.output.dtype == np.float32 and all(isinstance(size, int) and 0 < size <= WIDEST_HEAD for size in widths)


@kernel(ops.attention, read_once=(0,))
def attend(context: KernelContext, *, scale: float, causal: Any, zero_masked_rows: bool, fill: float) -> None:
    query, key, value, mask = context.inputs
    (batch, heads, queries, depth), keys, width = query.shape, key.shape[2], value.shape[3]
    height, step = (tile_size(count, POSITIONS, SMALLEST_SIDE) for count in (queries, keys))
    inner, outer = (tile_size(count, WIDEST_HEAD, SMALLEST_SIDE) for count in (depth, width))
    sample, head, number = context.grid.spread(batch, heads, ceil_divide(queries, height))
    shared, precision = head // (heads // key.shape[1]), context.machine.precision
    rows, features = lanes(number, height, queries, ROWS), lanes(0, outer, width, COLUMNS)
    along, down = (lanes(0, inner, depth, axis) for axis in (COLUMNS, ROWS))
    own_queries = select(along.in_use, query[sample, head, rows.at, along.at], 0.0)
    greatest, total, result = (Variable(start, np.float32) for start in (-np.inf, 0, 0))
    for turn in loop(ceil_divide(keys, step)):
        columns, value_rows = (lanes(turn, step, keys, axis) for axis in (COLUMNS, ROWS))
        own_keys = select(down.in_use, key[sample, shared, columns.at, down.at], 0.0)
        scores = dot(own_queries, own_keys, lift(0, query.dtype), (height, inner, step), precision) * scale
        if mask:
            entry = mask[stretched((sample, head, rows.at, columns.at), (batch, heads, queries, keys), mask.shape)]
            scores = select(entry, scores, fill) if mask.dtype == BOOL else scores + entry
        if causal is not None:
            scores = select(lift(columns.at) <= rows.at + causal, scores, -np.inf)
        scores = select(columns.in_use, scores, -np.inf)
        # A NaN needs no place in the maximum, since its weight is NaN anyway.
        new = at_least(greatest.value, across("max", scores, rows, columns))
        shift = select(new.equals(-np.inf), 0.0, new)
        weights, decay = exp_of_normal(scores - shift), exp_of_normal(greatest.value - shift)
        values = select(value_rows.in_use, value[sample, shared, value_rows.at, features.at], 0.0)
        result.value = dot(weights, values, result.value * decay, (height, step, outer), precision)
        greatest.value, total.value = new, total.value * decay + across("sum", weights, rows, columns)
    divisor = select(total.value.equals(0.0) if zero_masked_rows else same(keys, 0), lift(1, query.dtype), total.value)
    context.write(flatten((sample, head, rows.at, features.at), context.shape), result.value / divisor)
