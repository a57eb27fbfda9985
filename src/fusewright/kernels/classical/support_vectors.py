"""Distances to support vectors, and the probabilities of classes from those of their pairs."""

from __future__ import annotations

from collections.abc import Callable

from fusewright.codegen.language import (
    Expression,
    Variable,
    flatten,
    forever,
    let,
    loop,
    multiply_add,
    stop,
    vectors,
)
from fusewright.ir import Dimension, Node
from fusewright.ir.dimensions import at_most, ceil_divide, minimum
from fusewright.kernels.context import KernelContext, kernel
from fusewright.kernels.tasks import each_row, share, split, tasks_wanted
from fusewright.machine.costs import CHAINS, size_hint
from fusewright.ops.classical.support_vectors import (
    COUPLING_ROUNDS,
    COUPLING_TOLERANCE,
    couple_probabilities,
    squared_distances,
)

TILE_ROWS = 4


def _distance_flops(node: Node) -> Dimension:
    return 3 * node.output.size * node.inputs[0].shape[1]


@kernel(squared_distances, in_memory=(0, 1), read_once=(), flops=_distance_flops)
def measure_distances(context: KernelContext) -> None:
    """A register tile of rows by points. A strip of points stays in the cache while the rows pass."""
    (x, points), machine, (rows, count) = context.inputs, context.machine, context.shape
    height = 1 if at_most(rows, 1) else TILE_ROWS
    lanes = machine.lanes_of(x.dtype) * (CHAINS // height if machine.lanes > 1 else 1)
    lanes = min(lanes, 1 << (size_hint(count) - 1).bit_length())
    cycles = _distance_flops(context.node) // (3 * machine.lanes)
    row_parts = split(rows, height, tasks_wanted(machine, cycles))
    point_parts = split(count, lanes, tasks_wanted(machine, cycles, row_parts.parts))
    for (first, length), (start, width) in share(machine, cycles, row_parts, point_parts):
        for point in vectors(width, lanes, start, count):
            for tile in loop(ceil_divide(length, height)):
                tile_rows = [let(minimum(first + tile * height + row, rows - 1), rows) for row in range(height)]
                totals = [Variable(0, x.dtype, points[0, point].lanes) for _ in tile_rows]
                for feature in loop(x.shape[1]):
                    for row, total in zip(tile_rows, totals, strict=True):
                        difference = x[row, feature] - points[feature, point]
                        total.value = multiply_add(difference, difference, total.value)
                for row, total in zip(tile_rows, totals, strict=True):
                    context.write(flatten((row, point), context.shape), total.value)


@kernel(couple_probabilities, read_once=())
def couple(context: KernelContext) -> None:
    """Minimises p'Qp over probabilities p, one class at a time."""
    (pairwise,), (rows, classes) = context.inputs, context.shape
    matrix, chances, products = (
        context.thread_scratch(pairwise.dtype, size) for size in (classes * classes, classes, classes)
    )

    def total(term: Callable[[Dimension], Expression]) -> Expression:
        result = Variable(0, pairwise.dtype)
        for place in loop(classes):
            result.value = result.value + term(place)
        return result.value

    for row in each_row(context.machine, rows, rows * classes * classes * 20):
        for i in loop(classes):
            for j in loop(classes):
                matrix[i * classes + j] = -(pairwise[row, j, i] * pairwise[row, i, j])
            matrix[i * classes + i] = total(lambda j: pairwise[row, j, i] * pairwise[row, j, i])
            chances[i] = 1 / size_hint(classes)
        rounds = Variable(0)
        with forever():
            for i in loop(classes):
                products[i] = total(lambda j: matrix[i * classes + j] * chances[j])
            mean, settled = Variable(total(lambda j: chances[j] * products[j])), Variable(True, bool)
            for i in loop(classes):
                error, tolerance = products[i] - mean.value, COUPLING_TOLERANCE / size_hint(classes)
                settled.value = settled.value & (error < tolerance) & (error > -tolerance)
            stop(settled.value | rounds.value.equals(COUPLING_ROUNDS))
            rounds.value = rounds.value + 1
            for i in loop(classes):
                diagonal = matrix[i * classes + i]
                change = (mean.value - products[i]) / diagonal
                shrink = 1 / (1 + change)
                chances[i] = chances[i] + change
                mean.value = (mean.value + change * (change * diagonal + 2 * products[i])) * shrink * shrink
                for j in loop(classes):
                    products[j] = (products[j] + change * matrix[i * classes + j]) * shrink
                    chances[j] = chances[j] * shrink
        for i in loop(classes):
            context.write(row * classes + i, chances[i])
