"""Attention for too few queries to fill a vector, as in decoding. It is bound by reading the KV cache.

Keys and values stream by once, where they lie, for all the heads that share them. Each task takes a part of the
keys, so that few heads still feed every thread, and a second loop merges the parts.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusewright.codegen.language import (
    Buffer,
    Expression,
    Variable,
    across_lanes,
    at_least,
    below,
    flatten,
    let,
    lift,
    local,
    loop,
    mark,
    multiply_add,
    ramp,
    ramp_in,
    scratch,
    select,
    shuffle,
    unflatten,
    vectors,
    when,
)
from fusewright.ir import Dimension
from fusewright.ir.dimensions import ceil_divide, minimum
from fusewright.kernels.attention.operands import Operands, Row, finite, flops
from fusewright.kernels.context import KernelContext
from fusewright.kernels.reduce.reductions import column_groups
from fusewright.kernels.scalar.mathematics import exp_of_normal
from fusewright.kernels.tasks import each, each_row, share, split
from fusewright.machine import costs
from fusewright.machine.costs import CACHED_KEYS, KEYS_OF_A_TASK
from fusewright.machine.variants import variant

FEW_QUERIES = variant("few_queries", "Attention for too few queries to fill a vector: keys and values stream by once.")

MOST_UNROLLED_VECTORS = 16


def _sums_of_each(rows: Sequence[Expression]) -> Expression:
    """A vector with the sum of the lanes of each row, of which there are as many as lanes."""
    lanes = len(rows)
    while len(rows) > 1:
        gap = len(rows) // 2
        low = [lanes + lane - gap if lane & gap else lane for lane in range(lanes)]
        high = [lane + gap for lane in low]
        rows = [shuffle(a, low, b) + shuffle(a, high, b) for a, b in zip(rows[:gap], rows[gap:], strict=True)]
    return rows[0]


class Decoder(Operands):
    """`partials` has, for each query, head and part of the keys: the greatest score, the total weight and the sums."""

    def __init__(self, context: KernelContext) -> None:
        super().__init__(context)
        self.context, self.lanes = context, context.machine.lanes
        self.group = self.heads // self.shared_heads
        self.together = next(n for n in (4, 3, 2, 1) if n == 1 or self.group % n == 0)
        """The heads that take each key and value while it is in registers."""
        self.parts = split(self.keys, CACHED_KEYS, 2, KEYS_OF_A_TASK, multiple=2)
        self.slot = (ceil_divide(self.width, self.lanes) + 1) * max(self.lanes, 2)
        self.partials = scratch(np.float32, self.batch * self.heads * self.queries * self.parts.parts * self.slot)
        self.scaled = context.thread_scratch(np.float32, self.queries * self.group * self.depth)

    def partial(self, image: Dimension, head: Dimension, asked: Dimension, part: Dimension) -> Buffer:
        shape = self.batch, self.heads, self.parts.parts, self.queries
        return self.partials + let(flatten((image, head, part, asked), shape)) * self.slot

    def sums(self, partial: Buffer) -> Buffer:
        return partial + max(self.lanes, 2)

    def run_task(self, image: Dimension, shared: Dimension, part: Dimension) -> None:
        (first, count), together = self.parts.part(part), self.together
        for asked in loop(self.queries):
            for member in loop(self.group):
                head = let(shared * self.group + member, self.heads)
                partial, scaled = self.partial(image, head, asked, part), self._scaled(asked, member)
                partial[0], partial[1] = -np.inf, 0.0
                for column in vectors(self.width, self.lanes):
                    self.sums(partial)[column] = 0.0
                for column in vectors(self.depth, self.lanes):
                    scaled[column] = self.query[image, head, asked, column] * self.scale
        products, weights = (
            local(np.float32, together * CACHED_KEYS * self.lanes),
            local(np.float32, together * (CACHED_KEYS + 1)),
        )
        for block in loop(ceil_divide(count, CACHED_KEYS)):
            start = let(first + block * CACHED_KEYS, self.keys)
            for asked in loop(self.queries):
                size = let(minimum(minimum(first + count, self.seen_by(asked + 1)) - start, CACHED_KEYS))
                with when(below(0, size)):
                    size = let(size, CACHED_KEYS + 1)
                    for team in loop(self.group // together):
                        base = shared * self.group + team * together
                        self._multiply_keys(
                            products, (image, shared, start, size), self._scaled(asked, team * together)
                        )
                        for member in loop(together):
                            at = image, let(base + member, self.heads), start, asked
                            own = products + member * CACHED_KEYS * self.lanes, weights + member * CACHED_KEYS
                            weights[together * CACHED_KEYS + member] = self._weigh(*own, at, size, part)
                        partials = [self.partial(image, base + member, asked, part) for member in range(together)]
                        self._add_values(weights, (image, shared, start, size), partials)

    def _scaled(self, asked: Dimension, member: Dimension) -> Buffer:
        return self.scaled + (asked * self.group + member) * self.depth

    def _multiply_keys(self, products: Buffer, block: tuple[Dimension, ...], scaled: Buffer) -> None:
        """For each head and key, a vector whose lanes add up to the score."""
        lanes, depth, members = self.lanes, self.depth, range(self.together)
        unrolled = isinstance(depth, int) and depth % lanes == 0 and depth <= MOST_UNROLLED_VECTORS * lanes
        columns = [ramp(at, lanes, limit=depth) for at in range(0, depth, lanes)] if unrolled else []
        held = {(member, column): scaled[member * depth + column] for member in members for column in columns}
        for row, key, value in self.rows(*block):
            value.prefetch()
            totals = [Variable(0.0, np.float32, lanes) for _ in members]
            for column in columns or vectors(depth, lanes):
                element = self._in_use(key, column)
                for member, total in zip(members, totals, strict=True):
                    query = held[member, column] if columns else scaled[member * depth + column]
                    total.value = multiply_add(self._first_lanes(query, column), element, total.value)
            for member, total in zip(members, totals, strict=True):
                products.store((member * CACHED_KEYS + row) * lanes, total.value)

    def _in_use(self, row: Row, column: Dimension) -> Expression:
        return self._first_lanes(row.read(column), column)

    def _first_lanes(self, x: Expression, column: Dimension, rest: float = 0.0) -> Expression:
        """`x` as a vector, with `rest` in the lanes that the index does not use."""
        used, numbers = ramp_in(column), lift(tuple(range(self.lanes)), np.dtype(np.int32), self.lanes)
        return select(used.in_use() if used else self.lanes == 1 or numbers < 1, lift(x, lanes=self.lanes), rest)

    def _weigh(
        self, products: Buffer, weights: Buffer, at: tuple[Dimension, ...], size: Dimension, part: Dimension
    ) -> Expression:
        """One step of the running softmax. It returns the factor by which the earlier sums shrink."""
        (image, head, start, asked), lanes = at, self.lanes
        partial, count = self.partial(image, head, asked, part), ceil_divide(size, lanes)
        for row in loop(count * lanes - size):
            products.store(let(size + row, CACHED_KEYS) * lanes, 0.0, lanes)
        highest, total = Variable(-np.inf, np.float32, lanes), Variable(0.0, np.float32, lanes)
        for number in loop(count, CACHED_KEYS // lanes):
            score = _sums_of_each([products.load((number * lanes + row) * lanes, lanes) for row in range(lanes)])
            used = let(minimum(lanes, size - number * lanes), lanes + 1)
            keys = ramp(let(start + number * lanes, self.keys), lanes, used, self.keys, aligned=False)
            score = self._first_lanes(
                self.masked(score, image, head, keys, asked) if self.mask else score, keys, -np.inf
            )
            weights.store(number * lanes, score)
            highest.value = at_least(highest.value, score)
        before = partial[0]
        partial[0] = greatest = at_least(before, across_lanes(at_least, highest.value))
        for number in loop(count, CACHED_KEYS // lanes):
            weight = exp_of_normal(weights.load(number * lanes, lanes) - finite(greatest))
            weights.store(number * lanes, self.guarded(weight))
            total.value += weight
        factor = exp_of_normal(before - finite(greatest))
        partial[1] = multiply_add(partial[1], factor, across_lanes(lambda a, b: a + b, total.value))
        return self.guarded(factor)

    def _add_values(self, weights: Buffer, block: tuple[Dimension, ...], partials: Sequence[Buffer]) -> None:
        lanes, room = self.lanes, self.context.machine.registers * 3 // 4 // self.together
        ways = next(n for n in (8, 6, 5, 4, 3, 2, 1) if n == 1 or (n <= room and self.width % (n * lanes) == 0))
        for columns in column_groups(0, self.width, self.width, lanes, ways):
            totals = [[Variable(0.0, np.float32, lanes if ramp_in(c) else 1) for c in columns] for _ in partials]
            for row, key, value in self.rows(*block):
                key.prefetch(CACHED_KEYS)
                elements = [value.read(column) for column in columns]
                for member, own in enumerate(totals):
                    weight = weights[member * CACHED_KEYS + row]
                    for element, total in zip(elements, own, strict=True):
                        total.value = multiply_add(weight, element, total.value)
            for member, (partial, own) in enumerate(zip(partials, totals, strict=True)):
                sums, factor = self.sums(partial), weights[self.together * CACHED_KEYS + member]
                for column, total in zip(columns, own, strict=True):
                    sums[column] = multiply_add(sums[column], factor, total.value)

    def merge(self, image: Dimension, asked: Dimension, head: Dimension) -> None:
        greatest, total = Variable(-np.inf, np.float32), Variable(0.0, np.float32)
        for part in loop(self.parts.parts):
            greatest.value = at_least(greatest.value, self.partial(image, head, asked, part)[0])
        for part in loop(self.parts.parts):
            partial = self.partial(image, head, asked, part)
            factor = exp_of_normal(partial[0] - finite(greatest.value))
            partial[0], total.value = self.guarded(factor), multiply_add(partial[1], factor, total.value)
        factor = self.reciprocal(total.value)
        for column in vectors(self.width, self.lanes):
            result = Variable(0.0, np.float32, self.lanes if ramp_in(column) else 1)
            for part in loop(self.parts.parts):
                partial = self.partial(image, head, asked, part)
                result.value = multiply_add(partial[0], self.sums(partial)[column], result.value)
            self.context.write(flatten((image, asked, head, column), self.context.shape), result.value * factor)


def attend_few_queries(context: KernelContext) -> None:
    machine, own = context.machine, Decoder(context)
    cache_bytes = 4 * own.batch * own.shared_heads * own.keys * (own.depth + own.width)
    cycles = flops(context.node) // (2 * own.lanes) + cache_bytes // costs.MEMORY_BYTES_PER_CYCLE
    tasks = each(own.batch), each(own.shared_heads), each(own.parts.parts)
    for (image, _), (shared, _), (part, _) in share(machine, cycles, *tasks, moved=0):
        mark(FEW_QUERIES)
        own.run_task(image, shared, part)
    rows = own.batch * own.queries * own.heads
    for row in each_row(machine, rows, rows * own.parts.parts * (own.width // own.lanes + 16)):
        own.merge(
            *(let(item, size) for item, size in zip(unflatten(row, context.shape[:3]), context.shape, strict=False))
        )
