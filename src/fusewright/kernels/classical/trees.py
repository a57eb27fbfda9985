"""Walks decision trees through their table, many at a time. The code is the same however many trees there are."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import reduce

from fusewright.codegen.language import (
    INDEX,
    Buffer,
    Expression,
    Variable,
    forever,
    let,
    lift,
    loop,
    loops,
    mark,
    select,
    stop,
    vectors,
)
from fusewright.ir import Dimension, Node
from fusewright.ir.dimensions import at_most, ceil_divide, maximum, minimum
from fusewright.kernels.context import KernelContext, Source, kernel
from fusewright.kernels.tasks import share, split, tasks_wanted
from fusewright.machine.costs import TREE_BLOCK_ROWS, WALK_CYCLES, WALK_LIST_BITS, size_hint
from fusewright.machine.variants import variant
from fusewright.ops.classical.tree_tables import COLUMN, NEXT, THRESHOLD, WALKS, root_position
from fusewright.ops.classical.trees import COMBINERS, walk_trees

WALK_LIST = variant("tree_walk_list", "Takes one step of each of many walks in turn, and prefetches its next node.")


def _walk_count(node: Node) -> Dimension:
    return node.inputs[0].shape[0] * node.inputs[2].size * node.attributes["group_size"]


@kernel(walk_trees, in_memory=range(5), read_once=(), flops=_walk_count)
def walk_forest(context: KernelContext, *, group_size: int, uneven: bool, targets: int, combiner: str) -> None:
    """A block of rows passes through one group of trees after another, so that each group stays in the cache."""
    keys, nodes, steps, weights, first_targets = context.inputs
    machine, (rows, columns), dtype = context.machine, keys.shape, weights.dtype
    lanes, cycles = machine.lanes_of(dtype), _walk_count(context.node) * WALK_CYCLES
    together = 1 if at_most(rows, 1) else WALKS // group_size  # Rows make up for a lack of trees.
    fitting = machine.level2_bytes // 4 // ((columns + targets) * dtype.itemsize)
    blocks = split(rows, together, tasks_wanted(machine, cycles), most=maximum(minimum(fitting, TREE_BLOCK_ROWS), 1))
    totals = context.thread_scratch(dtype, ceil_divide(blocks.largest, together) * together * targets)
    forest = _Forest(keys, nodes, steps, weights, first_targets, totals, group_size, targets, combiner, lanes)
    leaves_cache = machine.lanes > 1 and size_hint(nodes.value.tensor.bytes) > machine.level2_bytes
    lists = context.thread_scratch(INDEX, 3 << WALK_LIST_BITS) if WALK_LIST.wanted(uneven and leaves_cache) else None
    for ((first, count),) in share(machine, cycles, blocks):
        for offset in vectors(ceil_divide(count, together) * together * targets, lanes):
            totals[offset] = COMBINERS[combiner][1]
        if lists is None:
            _walk_in_registers(forest, first, count, together, uneven)
        else:
            _walk_in_lists(forest, first, count, lists)
        for row in vectors(count, lanes) if targets == 1 else loop(count):
            for target in vectors(targets, lanes):
                context.write((first + row) * targets + target, totals[row * targets + target])


@dataclass(frozen=True)
class _Forest:
    """The kernel's operands, and the `totals` of a block's rows."""

    keys: Source
    nodes: Source
    steps: Source
    weights: Source
    first_targets: Source | None
    totals: Buffer
    group_size: int
    targets: int
    combiner: str
    lanes: int

    def roots(self, group: Dimension) -> list[Dimension]:
        return [group * root_position(self.group_size) + root_position(tree) for tree in range(self.group_size)]

    def field(self, position: Expression, field: int) -> Expression:
        return self.nodes.memory[let(position, self.nodes.shape[0]) + field]

    def step(self, row: Buffer, position: Expression) -> tuple[Expression, Expression]:
        """The next position for a row of keys, and the column that decided it, which is 0 on a leaf."""
        column = self.field(position, COLUMN)
        is_above = self.field(position, THRESHOLD) < row[let(column.to(INDEX), self.keys.shape[1])]
        return self.field(position, NEXT).to(INDEX) + is_above.to(INDEX), column

    def combine(self, row: Dimension, reached: list[Expression]) -> None:
        """Takes leaves' weights into a row's totals, in the order of the trees, so that batching changes no bit."""
        totals, (count, width) = self.totals + row * self.targets, self.weights.shape
        leaves = [let(leaf.to(INDEX), count) for leaf in reached]
        for sharing in [leaves] if self.first_targets is None else [[leaf] for leaf in leaves]:
            start = let(self.first_targets.memory[sharing[0]].to(INDEX), self.targets) if self.first_targets else 0
            for column in vectors(width, self.lanes):
                parts = (self.weights.memory[leaf * width + column] for leaf in sharing)
                totals[start + column] = reduce(self._combined, parts, totals[start + column])

    def _combined(self, total: Expression, weight: Expression) -> Expression:
        if self.combiner == "add":
            return total + weight
        is_better = weight < total if self.combiner == "minimum" else total < weight
        return select(is_better | total.differs(total), weight, total)


def _walk_in_registers(forest: _Forest, first: Dimension, count: Dimension, together: int, uneven: bool) -> None:
    """A few walks go in step until the longest ends."""
    (rows, columns), size = forest.keys.shape, forest.group_size

    def step(walks: list[tuple[Buffer, Variable]]) -> Expression:
        """Gives zero if all walks had ended before."""
        read = []
        for row, position in walks:
            position.value, column = forest.step(row, position.value)
            read.append(column)
        return reduce(operator.or_, read)

    for group in loop(forest.steps.shape[0]):
        certain_steps = let(forest.steps.memory[group].to(INDEX), forest.nodes.shape[0])
        for turn in loop(ceil_divide(count, together)):
            places = [turn * together + row for row in range(together)]
            read = [let(minimum(first + place, rows - 1) if together > 1 else first + place, rows) for place in places]
            walks = [(forest.keys.memory + row * columns, Variable(at)) for row in read for at in forest.roots(group)]
            for _ in loop(certain_steps):
                step(walks)
            if uneven:
                with forever():
                    stop(step(walks).equals(0))
            leaves = [forest.field(position.value, THRESHOLD) for _, position in walks]
            for number, place in enumerate(places):
                forest.combine(place, leaves[number * size :][:size])


def _walk_in_lists(forest: _Forest, first: Dimension, count: Dimension, lists: Buffer) -> None:
    """For deep trees that leave the cache. A walk drops out of the list when it ends, so that no step is wasted.

    A walk's tag holds the offset of its row of keys, and in its low bits the walk's number.
    """
    mark(WALK_LIST)
    capacity, size, (groups,) = 1 << WALK_LIST_BITS, forest.group_size, forest.steps.shape
    positions, tags, leaves = (lists + part * capacity for part in range(3))
    height = let(maximum(minimum(count, capacity // size), 1))
    span = let(capacity // size // height, low=1)
    for part, tile in loops((ceil_divide(groups, span), ceil_divide(count, height))):
        shape = let(minimum(span, groups - part * span)), let(minimum(height, count - tile * height))
        for group, row in loops(shape):
            for tree, root in enumerate(forest.roots(part * span + group)):
                walk, keys = (
                    (group * shape[1] + row) * size + tree,
                    (first + tile * height + row) * forest.keys.shape[1],
                )
                positions[walk], tags[walk] = lift(root), lift(keys * capacity + walk)
        active = Variable(shape[0] * shape[1] * size)
        with forever():
            stop(active.value.equals(0))
            kept = Variable(0)
            for walk in loop(let(active.value)):
                position, tag, place = positions[walk], tags[walk], let(kept.value)
                following, column = forest.step(forest.keys.memory + let(tag >> WALK_LIST_BITS), position)
                forest.nodes.memory.prefetch(let(following))
                leaves[let(tag & capacity - 1)] = forest.field(position, THRESHOLD).to(INDEX)
                positions[place], tags[place] = following, tag
                kept.value = lift(place) + column.differs(0).to(INDEX)
            active.value = kept.value
        for group, row in loops(shape):
            forest.combine(
                tile * height + row, [leaves[(group * shape[1] + row) * size + tree] for tree in range(size)]
            )
