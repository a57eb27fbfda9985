"""Attention in blocks of keys with a running softmax, so that the scores are never stored whole.

Queries lie across the lanes. The softmax then needs no sums across lanes, and keys and values need no packing.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from fusewright import ops
from fusewright.ir import Dimension, Shape, TensorType, Value, primitive
from fusewright.ir.dimensions import ceil_divide, maximum, minimum
from fusewright.kernels.dot import Depth, Product, choose_tile
from fusewright.kernels.language import (
    Buffer,
    Expression,
    Variable,
    at_least,
    below,
    flatten,
    index,
    let,
    lift,
    local,
    loop,
    multiply_add,
    otherwise,
    ramp,
    ramp_in,
    scratch,
    select,
    vectors,
    when,
)
from fusewright.kernels.mathematics import exp_of_normal
from fusewright.kernels.reductions import column_groups, reduce_row
from fusewright.kernels.splitting import each, share, split, tasks_wanted
from fusewright.kernels.work import Work, kernel, typical

KEY_BLOCK = 96


@primitive
def tiled_attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    *,
    scale: float,
    causal: Any,
    zero_masked_rows: bool,
    fill: float,
) -> TensorType:
    """`attention`, with a mask of [batch, heads, keys, queries] and a result of [batch, queries, heads, width]."""
    batch, heads, queries, _ = query.shape
    return TensorType(query.dtype, (batch, queries, heads, value.shape[3]))


def _flops(node: Any) -> Dimension:
    return 2 * (node.inputs[0].size + node.output.size) * node.inputs[1].shape[2]


@kernel(tiled_attention, read_once=(0, 1, 2), flops=_flops)
def attend(work: Work, **attributes: Any) -> None:
    queries = work.shape[1]
    with when(few := below(queries, work.machine.lanes // 2 + 1)):
        if few is not False:
            _one_by_one(work, **attributes)
    with otherwise():
        if few is not True:
            _in_panels(work, **attributes)


def _masked(score: Expression, mask: Expression, fill: float) -> Expression:
    return select(mask, score, fill) if mask.dtype == np.bool_ else score + mask


def _finite(greatest: Expression) -> Expression:
    """What to subtract from scores. Where all are minus infinity their weights must be 0, not NaN."""
    return select(greatest.equals(-np.inf), 0.0, greatest)


def _reciprocal(total: Expression, keys: Dimension, zero_masked_rows: bool) -> Expression:
    return select(total.equals(0.0) & (zero_masked_rows or lift(keys).equals(0)), 0.0, 1.0 / total)


def _in_panels(work: Work, *, scale: float, causal: Any, zero_masked_rows: bool, fill: float) -> None:
    (query, key, value, mask), machine, (batch, queries, heads, width) = work.inputs, work.machine, work.shape
    shared_heads, keys, depth = key.shape[1:]
    tile = choose_tile(machine, query.dtype, typical(queries, 2 * machine.lanes), width)
    lanes, across, threads = tile.lanes, tile.width, machine.threads
    cycles = _flops(work.node) // (3 * lanes)
    panel_parts = split(ceil_divide(queries, across), 1, tasks_wanted(machine, cycles, batch * heads))
    key_rows, value_rows = scratch(np.float32, keys * depth, threads), scratch(np.float32, keys * width, threads)
    panel, sums = (
        scratch(np.float32, depth * across, threads),
        scratch(np.float32, (width + tile.rows) * across, threads),
    )
    for (image, _), (head, _), (first_panel, panels) in share(machine, cycles, each(batch), each(heads), panel_parts):
        shared = head if shared_heads == heads else let(head // (heads // shared_heads), shared_heads)
        for row in loop(keys):
            for source, target in ((key, key_rows), (value, value_rows)):
                for column in vectors(source.shape[3], lanes):
                    target[row * source.shape[3] + column] = source[image, shared, row, column]
        weights, factors = local(np.float32, (KEY_BLOCK + tile.rows) * across), local(np.float32, across)
        for step in loop(panels):
            first = let(first_panel + step) * across
            count = across if queries % across == 0 else let(minimum(across, queries - first), across + 1)
            for row in loop(across):
                for column in vectors(depth, lanes):
                    panel[column * across + row] = (
                        query[image, head, let(minimum(first + row, queries - 1), queries), column] * scale
                    )
            greatest, totals = local(np.float32, across), local(np.float32, across)
            for target, size, start in ((greatest, 1, -np.inf), (totals, 1, 0.0), (sums, width, 0.0)):
                for offset in vectors(size * across, lanes):
                    target[offset] = start
            seen = keys if causal is None else let(maximum(minimum(keys, first + count + causal), 0), keys + 1)
            for block in loop(ceil_divide(seen, KEY_BLOCK)):
                start = block * KEY_BLOCK
                size = (
                    seen if below(seen, KEY_BLOCK + 1) is True else let(minimum(KEY_BLOCK, seen - start), KEY_BLOCK + 1)
                )
                scores = Product(tile, size, lambda row, start=start: key_rows + (start + row) * depth, Depth(depth))  # type: ignore[misc]
                for number in loop(scores.tiles):
                    scores.into(weights + number * tile.rows * across, panel, number)
                for vector in loop(tile.vectors):
                    place = ramp(vector * lanes, lanes)
                    asked = _queries(first + vector * lanes, lanes, queries, queries % across == 0)
                    highest = Variable(greatest[place])
                    for row in loop(size):
                        score, at = weights[row * across + place], let(start + row, keys)
                        if mask:
                            score = _masked(score, mask[image, head, at, asked], fill)
                        if causal is not None:
                            score = select(index(asked) + causal < at, -np.inf, score)
                        if mask or causal is not None:
                            weights[row * across + place] = score
                        highest.value = at_least(highest.value, score)
                    shift = _finite(highest.value)
                    factors[place] = factor = exp_of_normal(greatest[place] - shift)
                    total = Variable(0.0, np.float32, lanes)
                    for row in loop(size):
                        weights[row * across + place] = weight = exp_of_normal(weights[row * across + place] - shift)
                        total.value += weight
                    greatest[place], totals[place] = highest.value, multiply_add(totals[place], factor, total.value)

                def rescaled(row: Buffer, vector: int, factors: Buffer = factors) -> Expression:
                    return row.load(vector * lanes, lanes) * factors.load(vector * lanes, lanes)

                values = Product(
                    tile, width, lambda row, start=start: value_rows + start * width + row, Depth(size, step=width)
                )  # type: ignore[misc]
                for number in loop(values.tiles):
                    values.into(sums + number * tile.rows * across, weights, number, initial=rescaled)
            for row in loop(count):
                factor = _reciprocal(totals[row], keys, zero_masked_rows)
                for column in vectors(width, lanes):
                    work.write(
                        flatten((image, let(first + row, queries), head, column), work.shape),
                        sums[column * across + row] * factor,
                    )


def _queries(start: Dimension, lanes: int, queries: Dimension, whole: bool) -> Dimension:
    """A vector of queries. One that lies wholly past the end stands for the last query."""
    if whole:
        return ramp(start, lanes, limit=queries)
    start = let(minimum(start, queries - 1), queries)
    return ramp(start, lanes, let(minimum(lanes, queries - start), lanes + 1), queries, aligned=False)


def _one_by_one(work: Work, *, scale: float, causal: Any, zero_masked_rows: bool, fill: float) -> None:
    """For too few queries to fill the lanes, as in decoding: keys and values stream by once, where they lie."""
    (query, key, value, mask), machine, (batch, queries, heads, width) = work.inputs, work.machine, work.shape
    (shared_heads, keys, depth), lanes = key.shape[1:], machine.lanes
    weights, scaled = scratch(np.float32, keys, machine.threads), scratch(np.float32, depth, machine.threads)
    for (image, _), (head, _), (asked, _) in share(
        machine, _flops(work.node) // lanes, each(batch), each(heads), each(queries)
    ):
        shared = head if shared_heads == heads else let(head // (heads // shared_heads), shared_heads)
        seen = keys if causal is None else let(maximum(minimum(keys, asked + 1 + causal), 0), keys + 1)
        for column in vectors(depth, lanes):
            scaled[column] = query[image, head, asked, column] * scale
        highest = Variable(-np.inf, np.float32)
        for row in loop(seen, keys):
            score = reduce_row(
                ops.reduce_sum, key.dtype, lanes, (depth,), lambda at: scaled[at[0]] * key[image, shared, row, at[0]]
            )  # noqa: B023
            weights[row] = score = _masked(score, mask[image, head, row, asked], fill) if mask else score
            highest.value = at_least(highest.value, score)
        shift = _finite(highest.value)

        def weigh(at: Shape, shift: Expression = shift) -> Expression:
            weights[at[0]] = weight = exp_of_normal(weights[at[0]] - shift)
            return weight

        factor = _reciprocal(reduce_row(ops.reduce_sum, key.dtype, lanes, (seen,), weigh), keys, zero_masked_rows)
        ways = next(count for count in (8, 4, 2, 1) if count == 1 or width % (count * lanes) == 0)
        for group in column_groups(0, width, width, lanes, ways):
            totals = [Variable(0.0, np.float32, lanes if ramp_in(column) else 1) for column in group]
            for row in loop(seen, keys):
                weight = weights[row]
                for column, total in zip(group, totals, strict=True):
                    total.value = multiply_add(weight, value[image, shared, row, column], total.value)
            for column, total in zip(group, totals, strict=True):
                work.write(flatten((image, asked, head, column), work.shape), total.value * factor)
