"""Attention in blocks of keys with a running softmax, so that the scores are never stored whole.

Queries lie across the lanes. The softmax then needs no sums across lanes, and keys and values need no packing.
"""

from __future__ import annotations

import operator
from functools import partial
from typing import Literal

import numpy as np

from fusewright.codegen.language import (
    Buffer,
    Expression,
    Variable,
    across_lanes,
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
from fusewright.ir import Dimension, TensorType, Value, primitive
from fusewright.ir.dimensions import ceil_divide, maximum, minimum
from fusewright.kernels.attention.decoding import FEW_QUERIES, attend_few_queries
from fusewright.kernels.attention.operands import Operands, finite, flops
from fusewright.kernels.context import KernelContext, kernel
from fusewright.kernels.gemm.product import Depth, Product
from fusewright.kernels.gemm.tiles import Tile, choose_tile
from fusewright.kernels.scalar.mathematics import exp_of_normal
from fusewright.kernels.tasks import each, share, split, tasks_wanted
from fusewright.kernels.transpose import each_in_use, transposed
from fusewright.machine.costs import KEY_BLOCK, size_hint
from fusewright.machine.variants import variant

MASK_BLOCKS = variant(
    "mask_blocks", "Attention skips blocks that a mask hides, and ignores the mask where it hides nothing."
)
SHOWN = 1 << 16
"""A mask's summary counts, in each block of keys, 1 for a score that it changes and this for one that stays visible."""


@primitive
def tiled_attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    starts: Value | None = None,
    summary: Value | None = None,
    *,
    keys: Dimension,
    scale: float,
    causal: Dimension | None,
    zero_masked_rows: bool,
    zero_nan_rows: bool,
    fill: float,
) -> TensorType:
    """`attention`, with a mask of [batch, heads, keys, queries] and a result of [batch, queries, heads, width].

    It attends to the first `keys` positions of the past followed by the new, or of their `write_cache` at `starts`.
    `summary` is the mask's, of [batch, heads, queries, blocks]. With `zero_nan_rows`, NaN weights count as zero.
    """
    batch, heads, queries, _ = query.shape
    return TensorType(query.dtype, (batch, queries, heads, value.shape[3]))


@kernel(tiled_attention, read_once=(0, 1, 2, 4, 5), flops=flops)
def attend(context: KernelContext, **attributes: object) -> None:
    few = FEW_QUERIES.wanted(below(context.shape[1], context.machine.lanes // 2 + 1))
    either(few, partial(attend_few_queries, context), partial(_in_panels, context))


class Panels(Operands):
    """A task's panels of queries, with the running softmax and the weighted sums of each."""

    def __init__(self, context: KernelContext, tile: Tile, most: Dimension) -> None:
        super().__init__(context)
        self.context, self.tile = context, tile
        self.lines = self.depth + 2 + self.width + tile.rows
        sizes = (
            most * self.lines * tile.width,
            KEY_BLOCK * self.depth,
            KEY_BLOCK * self.width,
            (KEY_BLOCK + tile.rows + 1) * tile.width,
        )
        self.state, self.key_block, self.value_block, self.weights = (
            context.thread_scratch(np.float32, size) for size in sizes
        )

    def parts(self, slot: Dimension) -> list[Buffer]:
        """A panel's scaled queries, greatest scores, total weights and sums, each with a query to a lane."""
        return [
            self.state + (slot * self.lines + row) * self.tile.width
            for row in (0, self.depth, self.depth + 1, self.depth + 2)
        ]

    def begin(self, image: Dimension, head: Dimension, slot: Dimension, first: Dimension) -> None:
        (scaled, greatest, totals, _), lanes, across = self.parts(slot), self.tile.lanes, self.tile.width
        for vector in loop(self.tile.vectors):
            rows = [
                let(minimum(first + vector * lanes + lane, self.queries - 1), self.queries) for lane in range(lanes)
            ]
            for column in vectors(self.depth, lanes):
                block = transposed([self.query[image, head, row, column] * self.scale for row in rows])
                for step, line in each_in_use(column, block):
                    scaled.store(step * across + vector * lanes, line)
        for target, size, start in ((greatest, 1, -np.inf), (totals, 1 + self.width, 0.0)):
            for offset in vectors(size * across, lanes):
                target[offset] = start

    def load(self, image: Dimension, head: Dimension, start: Dimension, size: Dimension) -> Expression | Literal[False]:
        """Brings a block of keys and values together, as their rows may lie far apart.

        It returns whether a mask that hides the block may skip it, which must not lose a NaN.
        """
        shared = (
            head
            if self.shared_heads == self.heads
            else let(head // (self.heads // self.shared_heads), self.shared_heads)
        )
        lanes = self.tile.lanes
        for row, key, value in self.rows(image, shared, start, size):
            for source, target, length in ((key, self.key_block, self.depth), (value, self.value_block, self.width)):
                for column in vectors(length, lanes):
                    target[row * length + column] = source.read(column)
        if self.summary is None:
            return False
        zeros = Variable(0, np.int32, lanes)
        for block, length in (self.key_block, self.depth), (self.value_block, self.width):
            for offset in vectors(size * length, lanes):
                zeros.value |= (block[offset] * 0.0).differs(0.0).to(np.int32)
        return across_lanes(operator.or_, zeros.value).equals(0)

    def mask_effect(
        self, image: Dimension, head: Dimension, first: Dimension, start: Dimension, size: Dimension
    ) -> tuple[Expression | bool, Expression | bool]:
        """Whether the mask changes any score of a panel's block, and whether it leaves any visible."""
        if self.summary is None:
            return self.mask is not None, True
        mark(MASK_BLOCKS)
        found = Variable(0, np.int32)
        for row in loop(minimum(self.tile.width, self.queries - first)):
            found.value |= self.summary[image, head, let(first + row, self.queries), start // KEY_BLOCK]
        return (found.value & (SHOWN - 1)).differs(0), found.value >= SHOWN

    def absorb(
        self,
        at: tuple[Dimension, Dimension, Dimension],
        slot: Dimension,
        start: Dimension,
        size: Dimension,
        masks: Expression | bool,
    ) -> None:
        """Adds the loaded block to the panel that begins `at` an image, a head and a query."""
        (scaled, greatest, totals, sums), tile, across = self.parts(slot), self.tile, self.tile.width
        image, head, first = at
        weights, factors, causal = self.weights + across, self.weights, self.causal
        scores = Product(tile, size, lambda row: self.key_block + row * self.depth, Depth(self.depth))
        for number in loop(scores.tiles):
            scores.into(weights + number * tile.rows * across, scaled, number)
        places = [ramp(vector * tile.lanes, tile.lanes) for vector in range(tile.vectors)]
        asked = [
            _queries(first + vector * tile.lanes, tile.lanes, self.queries, self.queries % across == 0)
            for vector in range(tile.vectors)
        ]
        highest = [Variable(greatest[place]) for place in places]

        def find_highest(masked: bool) -> None:
            for row in loop(size):
                key = let(start + row, self.keys)
                for place, query, high in zip(places, asked, highest, strict=True):
                    score = weights[row * across + place]
                    if masked and self.mask:
                        score = self.masked(score, image, head, key, query)
                    if masked and causal is not None:
                        is_later = index(query).to(np.int32) < lift(maximum(key - causal, 0), np.dtype(np.int32))
                        score = select(is_later, -np.inf, score)
                    if masked:
                        weights[row * across + place] = score
                    high.value = at_least(high.value, score)

        is_diagonal = causal is not None and below(first + causal + 1, start + size)
        either(_any_of(masks, is_diagonal), partial(find_highest, True), partial(find_highest, False))
        for place, high in zip(places, highest, strict=True):
            factors[place] = exp_of_normal(greatest[place] - finite(high.value))
            greatest[place] = high.value
        # Whole rows at once, so that the long chains of `exp` overlap.
        full_row = tile.across()
        shift, added = finite(greatest[full_row]), [Variable(0.0, np.float32, tile.lanes) for _ in places]
        for row in loop(size):
            weight = exp_of_normal(weights[row * across + full_row] - shift)
            weights[row * across + full_row] = self.guarded(weight)
            for vector, total in enumerate(added):
                total.value += shuffle(weight, range(vector * tile.lanes, (vector + 1) * tile.lanes))
        for place, total in zip(places, added, strict=True):
            totals[place] = multiply_add(totals[place], factors[place], total.value)
            if self.zero_nan_rows:
                factors[place] = self.guarded(factors[place])
        values = Product(tile, self.width, lambda row: self.value_block + row, Depth(size, step=self.width))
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
            factor = self.reciprocal(totals.load(vector * lanes, lanes))
            for column in vectors(self.width, lanes):
                steps = each_position(column, used) if (used := ramp_in(column)) else [column] * lanes
                lines = [sums.load(step * across + vector * lanes, lanes) * factor for step in steps]
                for number, line in enumerate(transposed(lines)):
                    results.store(number * lanes, line)
                for lane in loop(minimum(lanes, self.queries - first - vector * lanes)):
                    at = (image, let(first + vector * lanes + lane, self.queries), head, column)
                    self.context.write(flatten(at, self.context.shape), results.load_for(column, lane * lanes))


def _in_panels(context: KernelContext) -> None:
    machine, (batch, queries, heads, width) = context.machine, context.shape
    tile = choose_tile(machine, np.dtype(np.float32), size_hint(queries, 2 * machine.lanes), width)
    cycles, across = flops(context.node) // (2 * tile.lanes) + 2 * context.node.output.size, tile.width
    most = machine.level2_bytes // 2 // (8 * across * maximum(width, 1))
    parts = split(ceil_divide(queries, across), 1, tasks_wanted(machine, cycles, batch * heads), most)
    panels = Panels(context, tile, parts.largest)
    for (image, _), (head, _), (first, count) in share(machine, cycles, each(batch), each(heads), parts):
        for slot in loop(count):
            panels.begin(image, head, slot, (first + slot) * across)
        for block in loop(ceil_divide(panels.seen_by((first + count) * across), KEY_BLOCK)):
            start = block * KEY_BLOCK
            may_skip = panels.load(image, head, start, let(minimum(KEY_BLOCK, panels.keys - start)))
            for slot in loop(count):
                size = let(minimum(KEY_BLOCK, panels.seen_by((first + slot + 1) * across) - start))
                with when(below(0, size)):
                    at = image, head, (first + slot) * across
                    masks, shows = panels.mask_effect(*at, start, size)
                    with when(may_skip is False or shows | ~may_skip):
                        panels.absorb(at, slot, start, size, masks)
        for slot in loop(count):
            panels.end(image, head, slot, (first + slot) * across)


def _queries(start: Dimension, lanes: int, queries: Dimension, is_full: bool) -> Dimension:
    """A vector of queries. One that lies wholly past the end stands for the last query."""
    if is_full:
        return ramp(start, lanes, limit=queries)
    start = let(minimum(start, queries - 1), queries)
    return ramp(start, lanes, let(minimum(lanes, queries - start), lanes + 1), queries, aligned=False)


def _any_of(first: Expression | bool, second: Expression | bool) -> Expression | bool:
    if isinstance(first, bool):
        return first or second
    return second or first if isinstance(second, bool) else first | second
