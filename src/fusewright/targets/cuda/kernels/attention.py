"""Attention that never stores its scores: a program takes some queries past all the keys, with a running softmax."""

from __future__ import annotations

import numpy as np

from fusewright import ops
from fusewright.codegen.language import BOOL, Variable, at_least, flatten, lift, loop, multiply_add, same, select
from fusewright.codegen.triton.tiles import COLUMNS, ROWS, across, lanes, tile_size
from fusewright.ir import Dimension, Node
from fusewright.ir.dimensions import ceil_divide
from fusewright.kernels.fusion.views import stretched
from fusewright.kernels.scalar.mathematics import exp_of_normal
from fusewright.targets.cuda.kernels.context import KernelContext, kernel
from fusewright.targets.cuda.kernels.factors import add_product, parts_of
from fusewright.targets.cuda.kernels.tiling import SMALLEST_SIDE, attention_tiling

WIDEST_HEAD = 128


def has_kernel(node: Node) -> bool:
    widths = (value.shape[3] for value in node.inputs[:3])
    return node.output.dtype == np.float32 and all(isinstance(size, int) and 0 < size <= WIDEST_HEAD for size in widths)


@kernel(ops.attention, read_once=(0,))
def attend(
    context: KernelContext, *, scale: float, causal: Dimension | None, zero_masked_rows: bool, fill: float
) -> None:
    query, key, value, mask = context.inputs
    (batch, heads, queries, depth), keys, width = query.shape, key.shape[2], value.shape[3]
    inner, outer = (tile_size(count, WIDEST_HEAD, SMALLEST_SIDE) for count in (depth, width))
    tiling = attention_tiling(context.machine, batch * heads, queries, keys, max(inner, outer))
    method, height, step = tiling.method, tiling.rows, tiling.step
    context.grid.warps, context.grid.stages = tiling.warps, tiling.stages
    sample, head, number = context.grid.spread(batch, heads, ceil_divide(queries, height))
    shared, zero = head // (heads // key.shape[1]), lift(0, query.dtype)
    rows, features = lanes(number, height, queries, ROWS), lanes(0, outer, width, COLUMNS)
    along, down = (lanes(0, inner, depth, axis) for axis in (COLUMNS, ROWS))
    own_queries = parts_of(select(along.in_use, query[sample, head, rows.at, along.at], 0.0), method)
    greatest, total, result = (Variable(start, np.float32) for start in (-np.inf, 0, 0))
    for turn in loop(ceil_divide(keys, step)):
        columns, value_rows = (lanes(turn, step, keys, axis) for axis in (COLUMNS, ROWS))
        own_keys = parts_of(select(down.in_use, key[sample, shared, columns.at, down.at], 0.0), method)
        scores = add_product(own_queries, own_keys, zero, (height, inner, step), method) * scale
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
        block = add_product(parts_of(weights, method), parts_of(values, method), zero, (height, step, outer), method)
        result.value = multiply_add(result.value, decay, block)
        greatest.value, total.value = new, total.value * decay + across("sum", weights, rows, columns)
    divisor = select(total.value.equals(0.0) if zero_masked_rows else same(keys, 0), lift(1, query.dtype), total.value)
    context.write(flatten((sample, head, rows.at, features.at), context.shape), result.value / divisor)
