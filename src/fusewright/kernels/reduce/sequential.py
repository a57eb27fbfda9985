"""Kernels that go along an axis one element after another."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.codegen.language import (
    INDEX,
    Expression,
    Variable,
    flatten,
    forever,
    let,
    lift,
    loop,
    loops,
    no_more_than,
    select,
    stop,
    unflatten,
    vectors,
)
from fusewright.ir import Dimension, Shape
from fusewright.ir.dimensions import at_most, minimum, product
from fusewright.kernels.context import KernelContext, kernel
from fusewright.kernels.elementwise import elements
from fusewright.kernels.fusion.indexing import checked_index
from fusewright.kernels.reduce.reductions import RUN
from fusewright.kernels.scalar.table import SCALARS
from fusewright.kernels.tasks import each_row
from fusewright.ops.movement import replaced


def _lines(context: KernelContext, axis: int, cost: int) -> Iterator[tuple[Dimension, Callable[[Dimension], Shape]]]:
    """A parallel loop over the lines along `axis`: each one's number, and the index of a position on it."""
    shape = context.inputs[0].shape
    others = replaced(shape, axis, 1)
    for line in each_row(context.machine, product(others), product(shape) * cost):
        at = unflatten(line, others)
        yield line, lambda position: replaced(at, axis, position)


def sorts_before(a: Expression, b: Expression) -> Expression:
    """Whether `a` sorts before `b`, with NaN last."""
    if a.dtype.kind == "b":
        return ~a & b
    return (a < b) | (a.equals(a) & b.differs(b))


@kernel(ops.argmax, ops.argmin)
def find_extreme(context: KernelContext, *, axis: int, keepdims: bool, last: bool) -> None:
    (x,) = context.inputs
    length = x.shape[axis]
    for line, along in _lines(context, axis, 3):
        start = length - 1 if last else 0
        best, found = Variable(x[along(start)]), Variable(start)
        for step in loop(length):
            position = start - step if last else step
            new, old = x[along(position)], best.value
            better = (
                sorts_before(old, new)
                if context.node.op is ops.argmax
                else sorts_before(~old, ~new)
                if old.dtype.kind != "f"
                else sorts_before(-old, -new)
            )
            best.value, found.value = select(better, new, old), select(better, position, found.value)
        context.write(line, found.value)


@kernel(ops.cumulative)
def accumulate(context: KernelContext, *, axis: int, combiner: str) -> None:
    (x,) = context.inputs
    # A long running sum would drift in float32.
    widens = combiner == "add" and x.dtype == np.float32 and not at_most(x.shape[axis], RUN)
    for _, along in _lines(context, axis, 4):
        total = Variable(int(combiner == "multiply"), dtype := np.dtype(np.float64) if widens else x.dtype)
        for position in loop(x.shape[axis]):
            total.value = SCALARS[getattr(ops, combiner)](total.value, x[along(position)].to(dtype))
            context.write(flatten(along(position), x.shape), total.value.to(x.dtype))


@kernel(ops.argsort)
def merge_sort(context: KernelContext, *, axis: int, descending: bool) -> None:
    """Merges runs of doubling length, to and fro between the two halves of the scratch memory."""
    (x,) = context.inputs
    length = x.shape[axis]
    keys, places = (context.thread_scratch(dtype, 2 * length) for dtype in (x.dtype, INDEX))
    for _, along in _lines(context, axis, 60):
        for position in loop(length):
            keys[position], places[position] = x[along(position)], lift(position)
        width, half = Variable(1), Variable(0)
        with forever():
            stop(width.value >= length)
            run, source = let(width.value, low=1), let(half.value)
            for pair in loop((length + 2 * run - 1) // (2 * run)):
                start = let(pair * 2 * run)
                middle, end = (let(minimum(start + count * run, length)) for count in (1, 2))
                left, right = Variable(start), Variable(middle)
                for step in loop(end - start):
                    a, b = (keys[source + let(no_more_than(side.value, end - 1))] for side in (left, right))
                    takes_right = (left.value >= middle) | (right.value < end) & (
                        sorts_before(a, b) if descending else sorts_before(b, a)
                    )
                    taken, target = (
                        source + let(select(takes_right, right.value, left.value)),
                        length - source + start + step,
                    )
                    keys[target], places[target] = keys[taken], places[taken]
                    left.value, right.value = left.value + (~takes_right).to(INDEX), right.value + takes_right.to(INDEX)
            width.value, half.value = 2 * run, length - source
        for position in loop(length):
            context.write(flatten(along(position), x.shape), places[let(half.value) + position])


@kernel(ops.scatter, read_once=(0, 1, 2), epilogue=False, updates_results=True, flops=lambda node: node.inputs[2].size)
def scatter(context: KernelContext, *, reduction: Any) -> None:
    x, indices, updates = context.inputs
    (result,) = context.outputs
    for at in elements(context.machine, x.shape):
        result[flatten(at, x.shape)] = x[at]
    for update in loop(indices.shape[0]):
        row = let(checked_index(indices[(update,)], size=x.shape[0]), x.shape[0])
        for at in _row_elements(x.shape[1:], context.machine.lanes):
            offset, new = flatten((row, *at), x.shape), updates[(update, *at)]
            result[offset] = SCALARS[getattr(ops, reduction)](result[offset], new) if reduction else new


def _row_elements(shape: Shape, lanes: int) -> Iterator[Shape]:
    for outer in loops(shape[:-1]):
        yield from ((*outer, column) for column in vectors(shape[-1], lanes)) if shape else [()]
