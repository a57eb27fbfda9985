"""Reductions."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from fusewright import ops
from fusewright.codegen.language import (
    Expression,
    Variable,
    across_lanes,
    flatten,
    let,
    lift,
    loop,
    mark,
    ramp,
    ramp_in,
    select,
    shuffle,
    unflatten,
    vectors,
)
from fusewright.ir import Dimension, DType, Op, Shape
from fusewright.ir.dimensions import at_most, ceil_divide, minimum, product
from fusewright.kernels.context import KernelContext, kernel
from fusewright.kernels.elementwise import elements, wide_lanes
from fusewright.kernels.fusion.indexing import Reader
from fusewright.kernels.scalar.table import SCALARS
from fusewright.kernels.tasks import each_row, share, split, tasks_wanted
from fusewright.machine import Machine
from fusewright.machine.costs import LONGEST_ROW_IN_LANES, size_hint
from fusewright.machine.variants import variant
from fusewright.ops.reductions import COMBINERS, identity_element

ROWS_IN_LANES = variant("rows_in_lanes", "Reduces or normalises very short rows with one row in each lane.")
RUN = 64
"""Sums start afresh after this many terms, so that rounding errors grow slowly."""


class Totals:
    """Several running reductions, whose independence hides the latency of each."""

    def __init__(self, op: Op, dtype: DType, lanes: int, count: int) -> None:
        self.op, self.dtype, self.lanes = op, dtype, lanes
        self.combine = SCALARS[getattr(ops, COMBINERS[op])]
        self.identity = identity_element(COMBINERS[op], dtype)
        self.variables = [Variable(self.identity, dtype, lanes) for _ in range(count)]

    def add(self, position: int, element: Expression) -> None:
        self.variables[position].value = self.combine(self.variables[position].value, element)

    @property
    def values(self) -> list[Expression]:
        return [variable.value for variable in self.variables]

    def over(self, count: Dimension, terms: Dimension = 1, levels: int = 3) -> Iterator[tuple[Dimension, Totals]]:
        """A loop, with the totals that its body should add to. Each step adds so many `terms` to each."""
        is_exact = self.op is not ops.reduce_sum or self.dtype.kind != "f"
        if is_exact or levels == 1 or count == 1 or at_most(count * terms, RUN):
            yield from ((step, self) for step in loop(count))
        elif terms != 1:
            for step, outer in self.over(count):
                with outer._afresh() as partial:
                    yield step, partial
        else:
            for run, outer in self.over(ceil_divide(count, RUN), 1, levels - 1):
                with outer._afresh() as partial:
                    for step in loop(minimum(RUN, count - run * RUN)):
                        yield let(run * RUN + step, count), partial

    def over_all(self, shape: Shape, terms: Dimension = 1) -> Iterator[tuple[Shape, Totals]]:
        """`over`, as nested loops over every element of a shape."""
        if not shape:
            yield (), self
            return
        for first, outer in self.over(shape[0], product(shape[1:]) * terms):
            yield from (((first, *rest), inner) for rest, inner in outer.over_all(shape[1:], terms))

    @contextmanager
    def _afresh(self) -> Iterator[Totals]:
        yield (partial := Totals(self.op, self.dtype, self.lanes, len(self.variables)))
        for position, value in enumerate(partial.values):
            self.add(position, value)


def reduce_row(op: Op, dtype: DType, lanes: int, shape: Shape, read: Reader, wide: bool = False) -> Expression:
    """Every element of `shape` combined into a scalar, in vectors along its last axis.

    If `wide`, it reads several registers as one vector, which suits a `read` that computes much.
    """
    *outer, length = shape
    ways = 4 if size_hint(length) >= 16 * lanes else 1
    totals = Totals(op, dtype, lanes, ways)
    groups, joined = length // (ways * lanes), ways if wide else 1
    for row, row_totals in totals.over(product(outer), groups + ways):
        at = unflatten(row, tuple(outer))
        for group, partial in row_totals.over(groups):
            for way in range(0, ways, joined):
                terms = read((*at, ramp((group * ways + way) * lanes, joined * lanes, limit=length)))
                for part in range(joined):
                    picked = range(part * lanes, (part + 1) * lanes)
                    partial.add(way + part, shuffle(terms, picked) if terms.lanes > lanes else terms)
        for column in vectors(length - groups * ways * lanes, lanes, groups * ways * lanes):
            used = ramp_in(column)
            in_use = used.in_use() if used else lanes == 1 or lift(tuple(range(lanes)), np.dtype(np.int32), lanes) < 1
            row_totals.add(0, select(in_use, lift(read((*at, column)), lanes=lanes), totals.identity))
    first, *others = totals.values
    for other in others:
        first = totals.combine(first, other)
    return across_lanes(totals.combine, first)


def rows_in_lanes(machine: Machine, row: Shape, count: Dimension) -> bool:
    """Whether to take `count` rows of this shape a vector at a time, as each alone would leave most lanes idle."""
    size = product(row)
    is_short = isinstance(size, int) and 0 < size <= LONGEST_ROW_IN_LANES and machine.lanes > 1
    return is_short and ROWS_IN_LANES.wanted(size_hint(count) >= machine.lanes > size_hint(size))


def each_index(shape: Shape) -> Iterator[Shape]:
    """Of a fixed shape, unrolled."""
    return itertools.product(*(range(size_hint(size)) for size in shape))


def reduce_unrolled(op: Op, shape: Shape, read: Reader) -> Expression:
    return functools.reduce(SCALARS[getattr(ops, COMBINERS[op])], map(read, each_index(shape)))


@kernel(*COMBINERS)
def reduce(context: KernelContext, *, axes: tuple[int, ...], keepdims: bool) -> None:
    (x,), machine, op = context.inputs, context.machine, context.node.op
    long = [axis for axis, size in enumerate(x.shape) if size != 1]
    kept, reduced = [axis for axis in long if axis not in axes], [axis for axis in long if axis in axes]
    kept_shape, reduced_shape = (tuple(x.shape[axis] for axis in chosen) for chosen in (kept, reduced))
    cycles = x.value.size // machine.lanes * 2

    def read(outer: Shape, inner: Shape) -> Expression:
        positions = {**dict(zip(kept, outer, strict=True)), **dict(zip(reduced, inner, strict=False))}
        return x[tuple(positions.get(axis, 0) for axis in range(len(x.shape)))]

    if kept and reduced and reduced[-1] > kept[-1] and rows_in_lanes(machine, reduced_shape, kept_shape[-1]):
        for at in elements(machine, kept_shape, 4 * size_hint(product(reduced_shape))):
            mark(ROWS_IN_LANES)
            context.write(flatten(at, kept_shape), reduce_unrolled(op, reduced_shape, functools.partial(read, at)))
        return
    if not kept or (reduced and reduced[-1] > kept[-1]):
        for row in each_row(machine, product(kept_shape), cycles + 16 * product(kept_shape)):
            at = unflatten(row, kept_shape)
            context.write(
                row, reduce_row(op, x.dtype, machine.lanes, reduced_shape or (1,), lambda inner: read(at, inner))
            )
        return
    rows, columns, lanes = product(kept_shape[:-1]), kept_shape[-1], machine.lanes
    wanted = tasks_wanted(machine, cycles, each=1)
    ways = next(
        count for count in (6, 5, 4, 3, 2, 1) if count == 1 or columns % (count * lanes * (1 + machine.threaded)) == 0
    )
    lanes = wide_lanes(machine, columns) if ways == 1 else lanes
    column_parts = split(columns, ways * lanes, tasks_wanted(machine, cycles, rows, 1))
    for (first_row, height), (start, width) in share(machine, cycles, split(rows, 1, wanted), column_parts):
        for step in loop(height):
            at = unflatten(let(first_row + step, rows), kept_shape[:-1])
            for group in column_groups(start, width, columns, lanes, ways):
                totals = Totals(op, x.dtype, lanes if ramp_in(*group) else 1, ways)
                for inner, partial in totals.over(product(reduced_shape)):
                    for way, column in enumerate(group):
                        partial.add(way, read((*at, column), unflatten(inner, reduced_shape)))
                for column, total in zip(group, totals.variables, strict=True):
                    context.write(flatten((*at, column), kept_shape), total.value)


def column_groups(
    start: Dimension, count: Dimension, limit: Dimension, lanes: int, ways: int
) -> Iterator[list[Dimension]]:
    if ways == 1:
        yield from ([column] for column in vectors(count, lanes, start, limit))
        return
    for group in loop(count // (ways * lanes)):
        yield [ramp(start + (group * ways + way) * lanes, lanes, limit=limit) for way in range(ways)]
