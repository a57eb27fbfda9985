"""Walks decision trees through their table, several at a time. The code is the same however many trees there are."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce

from fusewright.codegen.language import (
    INDEX,
    Buffer,
    Expression,
    Variable,
    forever,
    let,
    loop,
    select,
    stop,
    vectors,
)
from fusewright.ir import Dimension, Node
from fusewright.ir.dimensions import at_most, ceil_divide, maximum, minimum
from fusewright.kernels.context import KernelContext, Source, kernel
from fusewright.kernels.tasks import share, split, tasks_wanted
from fusewright.ops.classical.tree_tables import COLUMN, NEXT, THRESHOLD, WALKS, root_position
from fusewright.ops.classical.trees import COMBINERS, walk_trees

TREE_WALK_CYCLES = 16
"""Of one row through one tree of the usual depth, measured on Zen 5."""
TREE_BLOCK_ROWS = 512
"""With so many rows for each, fetching the trees from memory no longer shows."""


def _walk_count(node: Node) -> Dimension:
    return node.inputs[0].shape[0] * node.inputs[2].size * node.attributes["group_size"]


@kernel(walk_trees, in_memory=range(5), read_once=(), flops=_walk_count)
def walk_forest(context: KernelContext, *, group_size: int, uneven: bool, targets: int, combiner: str) -> None:
    """A block of rows passes through one group of trees after another, so that each group stays in the cache."""
    keys, nodes, steps, weights, first_targets = context.inputs
    machine, (rows, columns), dtype = context.machine, keys.shape, weights.dtype
    lanes, cycles = machine.lanes_of(dtype), _walk_count(context.node) * TREE_WALK_CYCLES
    together = 1 if at_most(rows, 1) else WALKS // group_size  # Rows make up for a lack of trees.
    fitting = machine.level2_bytes // 4 // ((columns + targets) * dtype.itemsize)
    blocks = split(rows, together, tasks_wanted(machine, cycles), most=maximum(minimum(fitting, TREE_BLOCK_ROWS), 1))
    totals = context.thread_scratch(dtype, ceil_divide(blocks.largest, together) * together * targets)
    for ((first, count),) in share(machine, cycles, blocks):
        turns = ceil_divide(count, together)
        for offset in vectors(turns * together * targets, lanes):
            totals[offset] = COMBINERS[combiner][1]
        for group in loop(steps.shape[0]):
            roots = [group * root_position(max(group_size, 2)) + root_position(tree) for tree in range(group_size)]
            certain_steps = let(steps.memory[group].to(INDEX), nodes.shape[0])
            for turn in loop(turns):
                places = [turn * together + row for row in range(together)]
                read = [
                    let(minimum(first + place, rows - 1) if together > 1 else first + place, rows) for place in places
                ]
                walks = [(keys.memory + row * columns, Variable(root)) for row in read for root in roots]
                _walk(nodes, walks, certain_steps, uneven, columns)
                leaves = [let(_field(nodes, at.value, THRESHOLD).to(INDEX), weights.shape[0]) for _, at in walks]
                for number, place in enumerate(places):
                    own = leaves[number * group_size :][:group_size]
                    _combine(totals + place * targets, weights, first_targets, own, combiner, lanes, targets)
        for row in vectors(count, lanes) if targets == 1 else loop(count):
            for target in vectors(targets, lanes):
                context.write((first + row) * targets + target, totals[row * targets + target])


def _field(nodes: Source, position: Expression, field: int) -> Expression:
    return nodes.memory[let(position, nodes.shape[0]) + field]


def _walk(
    nodes: Source, walks: Sequence[tuple[Buffer, Variable]], certain_steps: Dimension, uneven: bool, columns: Dimension
) -> None:
    """Moves each walk, a row of keys and a position, to its leaf."""

    def step() -> Expression:
        """Gives zero if all walks had ended before."""
        read = []
        for row, position in walks:
            at = position.value
            read.append(_field(nodes, at, COLUMN))
            is_above = _field(nodes, at, THRESHOLD) < row[let(read[-1].to(INDEX), columns)]
            position.value = _field(nodes, at, NEXT).to(INDEX) + is_above.to(INDEX)
        return reduce(operator.or_, read)

    for _ in loop(certain_steps):
        step()
    if uneven:
        with forever():
            stop(step().equals(0))


def _combine(
    totals: Buffer,
    weights: Source,
    first_targets: Source | None,
    leaves: Sequence[Dimension],
    combiner: str,
    lanes: int,
    targets: int,
) -> None:
    width = weights.shape[1]

    def combined(total: Expression, weight: Expression) -> Expression:
        if combiner == "add":
            return total + weight
        return select(
            (weight < total if combiner == "minimum" else total < weight) | total.differs(total), weight, total
        )

    def update(start: Dimension, sharing: Sequence[Dimension]) -> None:
        for column in vectors(width, lanes):
            parts = (weights.memory[leaf * width + column] for leaf in sharing)
            totals[start + column] = reduce(combined, parts, totals[start + column])

    if first_targets is None:
        update(0, leaves)
    else:
        for leaf in leaves:
            update(let(first_targets.memory[leaf].to(INDEX), targets), [leaf])
