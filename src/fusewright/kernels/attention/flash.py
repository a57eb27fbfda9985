"""Attention in blocks of keys with a running softmax, so that the scores are never stored whole.

Queries lie across the lanes. The softmax then needs no sums across lanes, and keys and values need no packing.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.codegen.language import (
    Buffer,
    Expression,
    Variable,
    at_least,
    below,
    each_position,
    either,
    flatten,
    index,
    let,
    lift,
    local,
    loop,
    mark,
    multiply_add,
    ramp,
    ramp_in,
    select,
    shuffle,
    vectors,
    when,
)
from fusewright.ir import Dimension, Shape, TensorType, Value, primitive
from fusewright.ir.dimensions import ceil_divide, maximum, minimum
from fusewright.kernels.attention.register_transpose import each_in_use, transposed
from fusewright.kernels.context import KernelContext, kernel
from fusewright.kernels.gemm.product import Depth, Product
from fusewright.kernels.gemm.tiles import Tile, choose_tile
from fusewright.kernels.reduce.reductions import Totals, column_groups, reduce_row
from fusewright.kernels.scalar.mathematics import exp_of_normal
from fusewright.kernels.tasks import each, share, split, tasks_wanted
from fusewright.machine.costs import KEY_BLOCK, size_hint
from fusewright.machine.variants import variant

FEW_QUERIES = variant("few_queries", "Attention for too few queries to fill a vector: keys and values stream by once.")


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
def attend(context: KernelContext, **attributes: Any) -> None:
    few = FEW_QUERIES.wanted(below(context.shape[1], context.machine.lanes // 2 + 1))
    either(few, partial(_one_by_one, context, **attributes), partial(_in_panels, context, **attributes))


def _masked(score: Expression, mask: Expression, fill: float) -> Expression:
    return select(mask, score, fill) if mask.dtype == np.bool_ else score + mask


def _finite(greatest: Expression) -> Expression:
    """What to subtract from scores. Where all are minus infinity their weights must be 0, not NaN."""
    return select(greatest.equals(-np.inf), 0.0, greatest)


def _reciprocal(total: Expression, keys: Dimension, zero_masked_rows: bool) -> Expression:
    return select(total.equals(0.0) & (zero_masked_rows or lift(keys).equals(0)), 0.0, 1.0 / total)


class Panels:
    """A task's panels of queries, with the running softmax and the weighted sums of each."""

    def __init__(self, context: KernelContext, tile: Tile, most: Dimension) -> None:
        self.context, self.tile, self.options = context, tile, context.node.attributes
        self.query, self.key, self.value, self.mask = context.inputs
        self.queries, self.depth, self.width = context.shape[1], self.key.shape[3], context.shape[3]
        self.rows = self.depth + 2 + self.width + tile.rows
        sizes = (
            most * self.rows * tile.width,
            KEY_BLOCK * self.depth,
            KEY_BLOCK * self.width,
            (KEY_BLOCK + tile.rows + 1) * tile.width,
        )
        self.state, self.keys, self.values, self.weights = (context.thread_scratch(np.float32, size) for size in sizes)

    def parts(self, slot: Dimension) -> list[Buffer]:
        """A panel's scaled queries, greatest scores, total weights and sums, each with a query to a lane."""
        return [
            self.state + (slot * self.rows + row) * self.tile.width
            for row in (0, self.depth, self.depth + 1, self.depth + 2)
        ]

    def begin(self, image: Dimension, head: Dimension, slot: Dimension, first: Dimension) -> None:
        (scaled, greatest, totals, _), lanes, across = self.parts(slot), self.tile.lanes, self.tile.width
        for vector in loop(self.tile.vectors):
            rows = [
                let(minimum(first + vector * lanes + lane, self.queries - 1), self.queries) for lane in range(lanes)
            ]
            for column in vectors(self.depth, lanes):
                block = transposed([self.query[image, head, row, column] * self.options["scale"] for row in rows])
                for step, line in each_in_use(column, block):
                    scaled.store(step * across + vector * lanes, line)
        for target, size, start in ((greatest, 1, -np.inf), (totals, 1 + self.width, 0.0)):
            for offset in vectors(size * across, lanes):
                target[offset] = start

    def load(self, image: Dimension, head: Dimension, start: Dimension, size: Dimension) -> None:
        """Brings a block of keys and values together, as their rows may lie far apart."""
        heads, (_, shared_heads, keys, _) = self.context.shape[2], self.key.shape
        shared = head if shared_heads == heads else let(head // (heads // shared_heads), shared_heads)
        for row in loop(size):
            for source, target in ((self.key, self.keys), (self.value, self.values)):
                for column in vectors(source.shape[3], self.tile.lanes):
                    target[row * source.shape[3] + column] = source[image, shared, let(start + row, keys), column]

    def absorb(
        self, image: Dimension, head: Dimension, slot: Dimension, first: Dimension, start: Dimension, size: Dimension
    ) -> None:
        """Adds the loaded block to a panel."""
        (scaled, greatest, totals, sums), tile, across = self.parts(slot), self.tile, self.tile.width
        weights, factors, causal = self.weights + across, self.weights, self.options["causal"]
        scores = Product(tile, size, lambda row: self.keys + row * self.depth, Depth(self.depth))
        for number in loop(scores.tiles):
            scores.into(weights + number * tile.rows * across, scaled, number)
        places = [ramp(vector * tile.lanes, tile.lanes) for vector in range(tile.vectors)]
        asked = [
            _queries(first + vector * tile.lanes, tile.lanes, self.queries, self.queries % across == 0)
            for vector in range(tile.vectors)
        ]
        highest = [Variable(greatest[place]) for place in places]
        for row in loop(size):
            at = let(start + row, self.key.shape[2])
            for place, query, high in zip(places, asked, highest, strict=True):
                score = weights[row * across + place]
                if self.mask:
                    score = _masked(score, self.mask[image, head, at, query], self.options["fill"])
                if causal is not None:
                    score = select(
                        index(query).to(np.int32) < lift(maximum(at - causal, 0), np.dtype(np.int32)), -np.inf, score
                    )
                if self.mask or causal is not None:
                    weights[row * across + place] = score
                high.value = at_least(high.value, score)
        for place, high in zip(places, highest, strict=True):
            factors[place] = exp_of_normal(greatest[place] - _finite(high.value))
            greatest[place] = high.value
        # Whole rows at once, so that the long chains of `exp` overlap.
        whole = tile.across()
        shift, added = _finite(greatest[whole]), [Variable(0.0, np.float32, tile.lanes) for _ in places]
        for row in loop(size):
            weights[row * across + whole] = weight = exp_of_normal(weights[row * across + whole] - shift)
            for vector, total in enumerate(added):
                total.value += shuffle(weight, range(vector * tile.lanes, (vector + 1) * tile.lanes))
        for place, total in zip(places, added, strict=True):
            totals[place] = multiply_add(totals[place], factors[place], total.value)
        values = Product(tile, self.width, lambda row: self.values + row, Depth(size, step=self.width))
        for number in loop(values.tiles):
            values.into(
                sums + number * tile.rows * across,
                weights,
                number,
                addend=lambda row, vector: sums[row * across + places[vector]] * factors[places[vector]],
            )

    def end(self, image: Dimension, head: Dimension, slot: Dimension, first: Dimension) -> None:
        (_, _, totals, sums), lanes, across = self.parts(slot), self.tile.lanes, self.tile.width
        results = local(np.float32, lanes * lanes)
        for vector in loop(self.tile.vectors):
            factor = _reciprocal(
                totals.load(vector * lanes, lanes), self.key.shape[2], self.options["zero_masked_rows"]
            )
            for column in vectors(self.width, lanes):
                steps = each_position(column, used) if (used := ramp_in(column)) else [column] * lanes
                lines = [sums.load(step * across + vector * lanes, lanes) * factor for step in steps]
                for number, line in enumerate(transposed(lines)):
                    results.store(number * lanes, line)
                for lane in loop(minimum(lanes, self.queries - first - vector * lanes)):
                    at = (image, let(first + vector * lanes + lane, self.queries), head, column)
                    self.context.write(flatten(at, self.context.shape), results.load_for(column, lane * lanes))


def _in_panels(context: KernelContext, *, causal: Any, **options: Any) -> None:
    machine, (batch, queries, heads, width), keys = context.machine, context.shape, context.inputs[1].shape[2]
    tile = choose_tile(machine, np.dtype(np.float32), size_hint(queries, 2 * machine.lanes), width)
    cycles, across = _flops(context.node) // (2 * tile.lanes) + 2 * context.node.output.size, tile.width
    most = machine.level2_bytes // 2 // (8 * across * maximum(width, 1))
    parts = split(ceil_divide(queries, across), 1, tasks_wanted(machine, cycles, batch * heads), most)
    panels = Panels(context, tile, parts.largest)

    def seen_by(end: Dimension) -> Dimension:
        return keys if causal is None else let(maximum(minimum(keys, end * across + causal), 0), keys + 1)

    for (image, _), (head, _), (first, count) in share(machine, cycles, each(batch), each(heads), parts):
        for slot in loop(count):
            panels.begin(image, head, slot, (first + slot) * across)
        for block in loop(ceil_divide(seen_by(first + count), KEY_BLOCK)):
            start = block * KEY_BLOCK
            panels.load(image, head, start, minimum(KEY_BLOCK, keys - start))
            for slot in loop(count):
                size = let(minimum(KEY_BLOCK, seen_by(first + slot + 1) - start))
                with when(below(0, size)):
                    panels.absorb(image, head, slot, (first + slot) * across, start, size)
        for slot in loop(count):
            panels.end(image, head, slot, (first + slot) * across)


def _queries(start: Dimension, lanes: int, queries: Dimension, whole: bool) -> Dimension:
    """A vector of queries. One that lies wholly past the end stands for the last query."""
    if whole:
        return ramp(start, lanes, limit=queries)
    start = let(minimum(start, queries - 1), queries)
    return ramp(start, lanes, let(minimum(lanes, queries - start), lanes + 1), queries, aligned=False)


def _one_by_one(context: KernelContext, *, scale: float, causal: Any, zero_masked_rows: bool, fill: float) -> None:
    """For too few queries to fill the lanes, as in decoding: keys and values stream by once, where they lie."""
    (query, key, value, mask), machine, (batch, queries, heads, width) = context.inputs, context.machine, context.shape
    (shared_heads, keys, depth), lanes = key.shape[1:], machine.lanes
    weights, scaled = context.thread_scratch(np.float32, keys), context.thread_scratch(np.float32, depth)
    for (image, _), (head, _), (asked, _) in share(
        machine, _flops(context.node) // lanes, each(batch), each(heads), each(queries)
    ):
        mark(FEW_QUERIES)
        shared = head if shared_heads == heads else let(head // (heads // shared_heads), shared_heads)
        seen = keys if causal is None else let(maximum(minimum(keys, asked + 1 + causal), 0), keys + 1)
        for column in vectors(depth, lanes):
            scaled[column] = query[image, head, asked, column] * scale
        highest = Variable(-np.inf, np.float32)
        for row in loop(seen, keys):
            score = reduce_row(
                ops.reduce_sum, key.dtype, lanes, (depth,), lambda at: scaled[at[0]] * key[image, shared, row, at[0]]
            )
            weights[row] = score = _masked(score, mask[image, head, row, asked], fill) if mask else score
            highest.value = at_least(highest.value, score)
        shift = _finite(highest.value)

        def weigh(at: Shape) -> Expression:
            weights[at[0]] = weight = exp_of_normal(weights[at[0]] - shift)
            return weight

        factor = _reciprocal(reduce_row(ops.reduce_sum, key.dtype, lanes, (seen,), weigh), keys, zero_masked_rows)
        ways = next(count for count in (8, 4, 2, 1) if count == 1 or width % (count * lanes) == 0)
        for group in column_groups(0, width, width, lanes, ways):
            totals = Totals(ops.reduce_sum, key.dtype, lanes if ramp_in(*group) else 1, len(group))
            for row, partial_totals in totals.over(seen):
                weight, position = weights[row], let(row, keys)
                for column, total in zip(group, partial_totals.variables, strict=True):
                    total.value = multiply_add(weight, value[image, shared, position, column], total.value)
            for column, result in zip(group, totals.values, strict=True):
                context.write(flatten((image, asked, head, column), context.shape), result * factor)
