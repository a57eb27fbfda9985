"""Stable sorting, and top-k by sorting only the elements that can be among the first k."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np

from fusewright import ops
from fusewright.codegen.language import (
    INDEX,
    INT,
    Buffer,
    Expression,
    Variable,
    across_lanes,
    all_of,
    at_least,
    below,
    either,
    flatten,
    forever,
    index,
    let,
    lift,
    local,
    loop,
    mark,
    no_more_than,
    ramp,
    select,
    stop,
    vectors,
    when,
)
from fusewright.ir import Dimension, DType, TensorType, Value, primitive, require
from fusewright.ir.dimensions import ceil_divide, maximum, minimum, product
from fusewright.kernels.context import KernelContext, kernel
from fusewright.kernels.lines import each_line
from fusewright.kernels.selection.compaction import GROUP, collect_positions
from fusewright.kernels.selection.keys import key_dtype, lane_numbers, lanes_in_use, sort_key
from fusewright.machine import costs
from fusewright.machine.variants import variant
from fusewright.ops.movement import replaced

RANK_SORT = variant("rank_sort", "Sorts a short line by counting, for each element, those that come before it.")
PARTIAL_SELECTION = variant("partial_selection", "Top-k sorts only the elements that pass a bound on the k-th.")

DIGIT_BITS = 8
DIGITS = 1 << DIGIT_BITS


class Sorter:
    """Sorts up to `capacity` places by their keys, on one thread. Make it outside the parallel loop.

    `keys` and `places` have two halves. The caller fills the first.
    """

    def __init__(self, context: KernelContext, dtype: DType, capacity: Dimension) -> None:
        self.machine, self.capacity, self.dtype = context.machine, capacity, key_dtype(dtype)
        self.lanes = self.machine.lanes_of(self.dtype)
        self.keys, self.places = (context.thread_scratch(kind, 2 * capacity) for kind in (self.dtype, INDEX))

    def sort(self, count: Dimension) -> Buffer:
        """The first `count` places, in the order of their keys."""
        half, longest = Variable(self.capacity), max(costs.RANK_SORT_VECTORS * self.lanes, costs.SHORTEST_RADIX_SORT)
        is_short = RANK_SORT.wanted(below(self.capacity, longest) is True or below(count, longest))
        either(is_short, lambda: self._by_ranks(count), lambda: self._by_digits(count, half))
        return self.places + let(half.value)

    def _by_ranks(self, count: Dimension) -> None:
        mark(RANK_SORT)
        lanes, keys, ranks = self.lanes, self.keys, local(INT, self.lanes)
        for block in loop(ceil_divide(count, lanes)):
            start = block * lanes
            width = let(minimum(count - start, lanes), lanes + 1)
            own, rank = keys.load(start, lanes, width if lanes > 1 else 1), Variable(0, INT, lanes)
            for other in loop(start):
                rank.value += (keys[other] <= own).to(INT)
            for lane in loop(width):
                key = keys[start + lane]
                rank.value += select(lane_numbers(lanes) > lift(lane, INT), key <= own, key < own).to(INT)
            for other in loop(count - start - width):
                rank.value += (keys[start + width + other] < own).to(INT)
            ranks.store(0, rank.value)
            for lane in loop(width):
                self.places[self.capacity + let(ranks[lane].to(INDEX))] = self.places[start + lane]

    def _by_digits(self, count: Dimension, half: Variable) -> None:
        """A radix sort from the lowest digit, to and fro between the halves. It skips digits that all keys share."""
        keys, places, starts = self.keys, self.places, local(INDEX, DIGITS)
        least = self._fold(count, no_more_than, np.iinfo(self.dtype).max, keys.__getitem__)
        varying = self._fold(count, operator.or_, 0, lambda position: keys[position] - least)
        half.value = 0
        for turn in loop(8 * self.dtype.itemsize // DIGIT_BITS):
            shift = lift(turn * DIGIT_BITS, self.dtype)

            def digit(key: Expression) -> Dimension:
                return let(((key - least) >> shift & DIGITS - 1).to(INDEX), DIGITS)

            with when((varying >> shift & DIGITS - 1).differs(0)):
                source, total = let(half.value), Variable(self.capacity - let(half.value))
                half.value = total.value
                for bucket in vectors(DIGITS, self.lanes):
                    starts[bucket] = 0
                for position in loop(count):
                    starts[digit(keys[source + position])] += 1
                for bucket in loop(DIGITS):
                    starts[bucket], total.value = total.value, total.value + starts[bucket]
                for position in loop(count):
                    key, place = keys[source + position], places[source + position]
                    bucket = digit(key)
                    target = let(starts[bucket])
                    starts[bucket], keys[target], places[target] = lift(target + 1), key, place

    def shortlist(self, length: Dimension, wanted: Dimension) -> Dimension:
        """Of `length` keys, keeps a few that include the least `wanted`, with their places. Gives their number."""
        mark(PARTIAL_SELECTION)
        keys, places, bound = self.keys, self.places, self._bound(length, wanted)
        strict = select(bound > np.iinfo(self.dtype).min, bound - 1, bound)

        def may_win(position: Dimension, found: Expression) -> Expression:
            return keys[position] <= select(found < wanted, bound, strict)  # Late ties with the bound cannot.

        count = collect_positions(self.machine, places, length, may_win)
        for number in loop(count):
            keys[number] = keys[let(places[number])]
        return count

    def _bound(self, length: Dimension, wanted: Dimension) -> Expression:
        """A key that at least `wanted` do not exceed: about the `wanted`-th of the minima of interleaved groups."""
        lanes, keys, minima, limits = self.lanes, self.keys, self.keys + self.capacity, np.iinfo(self.dtype)
        steps = let(minimum(ceil_divide(maximum(costs.GROUPS_FOR_A_WINNER * wanted, GROUP), lanes), length // lanes))
        groups = steps * lanes
        for step in loop(steps):
            minima.store(step * lanes, keys.load(step * lanes, lanes))
        for turn in loop(let(length // maximum(groups, 1) - 1)):
            for step in loop(steps):
                position = ramp(step * lanes, lanes)
                minima[position] = no_more_than(minima[position], keys[(turn + 1) * groups + position])
        low = Variable(self._fold(groups, no_more_than, limits.max, minima.__getitem__))
        high = Variable(self._fold(groups, at_least, limits.min, minima.__getitem__))
        with forever():
            stop(low.value >= high.value)
            middle = (low.value & high.value) + ((low.value ^ high.value) >> 1)
            passed = self._fold(groups, Expression.__add__, 0, lambda at: (minima[at] <= middle).to(self.dtype))
            spare = passed.to(INDEX) - wanted
            low.value, high.value = select(spare < 0, middle + 1, low.value), select(spare < 0, high.value, middle)
            stop((spare >= 0) & (spare <= wanted // 8))
        return high.value

    def _fold(
        self,
        count: Dimension,
        combine: Callable[[Expression, Expression], Expression],
        identity: int,
        read: Callable[[Dimension], Expression],
    ) -> Expression:
        total = Variable(identity, self.dtype, self.lanes)
        for position in vectors(count, self.lanes):
            total.value = combine(total.value, select(lanes_in_use(position, self.lanes), read(position), identity))
        return across_lanes(combine, total.value)


@primitive
def partial_argsort(x: Value, *, axis: int, descending: bool, count: Dimension) -> TensorType:
    """The first `count` results of `argsort`."""
    require(count, "be at most", x.shape[axis], "the number of elements to choose")
    return TensorType(np.int64, replaced(x.shape, axis, count))


@kernel(ops.argsort, partial_argsort)
def sort_lines(context: KernelContext, *, axis: int, descending: bool, count: Dimension | None = None) -> None:
    (x,), machine = context.inputs, context.machine
    length, wanted = x.shape[axis], context.shape[axis]
    sorter = Sorter(context, x.dtype, length)
    cycles = product(replaced(x.shape, axis, 1)) * (8 * length // machine.lanes + 40 * wanted + 200)
    for _, along in each_line(machine, x.shape, axis, cycles):
        for position in vectors(length, machine.lanes):
            sorter.keys[position] = sort_key(x[along(position)], x.value.dtype, descending)
        candidates = Variable(length)

        def shortlist() -> None:
            candidates.value = sorter.shortlist(length, wanted)

        def take_all() -> None:
            for position in vectors(length, machine.lanes):
                sorter.places[position] = index(position)

        applies = count is not None and below(wanted + sorter.lanes - 1, length)
        pays = all_of(below(2 * wanted, length), below(costs.SHORTEST_RADIX_SORT, length))
        shortens = all_of(applies, PARTIAL_SELECTION.wanted(pays))
        either(shortens, shortlist, take_all)
        order = sorter.sort(length if shortens is False else let(candidates.value, length + 1))
        for position in vectors(wanted, machine.lanes):
            context.write(flatten(along(position), context.shape), order[position])
