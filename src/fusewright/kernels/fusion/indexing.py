"""The fusible ops that choose which element to read: gathers, padding and concatenation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import numpy as np

from fusewright import ops
from fusewright.codegen.language import (
    INDEX,
    Condition,
    Expression,
    across_lanes,
    all_of,
    at_least,
    below,
    checked,
    choose,
    each_position,
    flatten,
    index,
    is_multiple,
    lane_stride,
    let,
    lift,
    ramp,
    ramp_in,
    select,
    vector,
)
from fusewright.ir import Dimension, Node, Op, Shape, Symbol, Value
from fusewright.ir.dimensions import at_most, maximum, minimum, substitute, symbols_of
from fusewright.kernels.scalar import casts
from fusewright.ops.movement import replaced

Reader = Callable[[Shape], Expression]
Choice = tuple[Condition, Callable[[], Expression]]
"""A condition, and what to read under it."""


class Fusion(Protocol):
    """What these ops need of `composition.Fusion`, to read their operands."""

    def read(self, value: Value, at: Shape) -> Expression: ...

    def read_each_lane(self, value: Value, at: Shape) -> Expression: ...


def checked_index(found: Expression, *, size: Dimension, in_use: Condition = True) -> Expression:
    """An index from data, counted from the start. The run fails if a lane that is `in_use` is out of range."""
    position = shown = found.to(INDEX)
    if found.dtype.kind == "i":
        position = select(position < 0, position + size, position)
    position = select(in_use, position, 0)
    valid = position.to(np.uint64) < lift(size).to(np.uint64)
    if position.lanes > 1:
        shown, valid = across_lanes(at_least, select(valid, -(2**63), shown)), across_lanes(lambda a, b: a & b, valid)
    return checked(position, valid, shown, size)


def _read_index(fusion: Fusion, indices: Value, at: Shape, size: Dimension) -> Expression:
    found, lanes = fusion.read(indices, at), ramp_in(*at)
    return checked_index(found, size=size, in_use=lanes.in_use() if lanes and found.lanes > 1 else True)


def _read_gather(fusion: Fusion, node: Node, at: Shape) -> Expression:
    (x, indices), axis = node.inputs, node.attributes["axis"]
    by_element = node.op is ops.gather_elements
    positions = _read_index(fusion, indices, at if by_element else at[axis : axis + indices.rank], x.shape[axis])
    others = (*at[:axis], 0, *at[axis + (1 if by_element else indices.rank) :])
    if positions.lanes == 1:
        return fusion.read(x, replaced(others, axis, let(positions, x.shape[axis])))
    lanes = ramp_in(*at)
    assert lanes is not None
    columns = zip(*(each_position(item, lanes) for item in others), strict=True)
    return vector(
        [
            fusion.read(x, replaced(column, axis, let(positions.lane(lane), x.shape[axis])))
            for lane, column in enumerate(columns)
        ]
    )


def _read_parts(
    fusion: Fusion, node: Node, at: Shape, parts: Sequence[tuple[Value, Shape]], outside: Reader | None
) -> Expression:
    """Reads from whichever of the `parts`, each with its corner, holds the index, or else from `outside`."""
    lanes, shape = ramp_in(*at), node.output.shape
    straddles = False  # Whether a vector may reach over the edge of a part.
    choices: list[Choice] = []

    def read_part(part: Value, corner: Shape) -> Expression:
        return fusion.read(part, _within(at, corner, part.shape, shape))

    for part, corner in parts:
        conditions: list[Condition] = []
        for position, start, size, full_size in zip(at, corner, part.shape, shape, strict=True):
            if size == full_size or (at_most(start, position) and at_most(position + 1, start + size)):
                continue
            if at_most(position + 1, start) or at_most(start + size, position):
                conditions.append(False)
                continue
            stride, end, last = lane_stride(position, lanes) if lanes else 0, start + size, position
            if stride not in (0, 1):
                return fusion.read_each_lane(node.output, at)
            if lanes and stride:
                edges = (position - lanes.dimension, start, 0 if end == full_size else end)
                if not (lanes.aligned and all(is_multiple(edge, lanes.lanes) for edge in edges)):
                    straddles, last = True, position + lanes.count - 1
            conditions += [start == 0 or _first_below(start - 1, position), end == full_size or _first_below(last, end)]
        choices.append((all_of(*conditions), partial(read_part, part, corner)))
    if straddles or outside:
        choices.append(
            (
                True,
                partial(outside, at) if outside and not straddles else partial(fusion.read_each_lane, node.output, at),
            )
        )
    dtype = casts.storage(node.output.dtype)

    def first_of(choice: Choice, *others: Choice) -> Expression:
        return (
            choose(*choice, partial(first_of, *others), dtype, lanes.lanes if lanes else 1) if others else choice[1]()
        )

    return first_of(*choices)


def _first_below(small: Dimension, large: Dimension) -> Condition:
    """`below`, without the bounds of a ramp, which do not speak of its first lane alone."""
    lanes = ramp_in(small, large)
    first: dict[Symbol, Dimension] = {lanes: lanes.start} if lanes else {}
    return below(substitute(small, first), substitute(large, first))


def _within(at: Shape, corner: Shape, shape: Shape, outer: Shape) -> Shape:
    """An index relative to a part that is known to hold it, in new symbols that carry this knowledge."""
    lanes = ramp_in(*at)
    result = list(at)
    for axis, (position, start, size) in enumerate(zip(at, corner, shape, strict=True)):
        if size == outer[axis]:
            continue
        if not lanes or lane_stride(position, lanes) == 0:
            result[axis] = let(position - start, size)
        elif lane_stride(position, lanes) == 1 and sum(lanes in symbols_of(item) for item in at) == 1:
            aligned = lanes.aligned and is_multiple(position - lanes.dimension - start, lanes.lanes)
            result[axis] = ramp(let(position - start, size), lanes.lanes, lanes.count, size, aligned)
        else:
            result[axis] = position - start
    return tuple(result)


def _read_concatenate(fusion: Fusion, node: Node, at: Shape) -> Expression:
    axis, shape, parts, start = node.attributes["axis"], node.output.shape, [], 0
    for part in node.inputs:
        if (size := part.shape[axis]) != 0:
            parts.append(
                (ops.assume_shape(part, shape=replaced(shape, axis, size)), replaced((0,) * part.rank, axis, start))
            )
        start += size
    return _read_parts(fusion, node, at, parts, None)


def _read_pad(fusion: Fusion, node: Node, at: Shape) -> Expression:
    (x, fill), low, mode = node.inputs, node.attributes["low"], node.attributes["mode"]

    def outside(at: Shape) -> Expression:
        if mode == "constant":
            return fusion.read(fill, ()) if fill else casts.literal(0, x.dtype)
        spans = zip(at, low, x.shape, node.output.shape, strict=True)
        return fusion.read(
            x,
            tuple(
                item if size == full_size else _folded(item - start, size, mode)
                for item, start, size, full_size in spans
            ),
        )

    return _read_parts(fusion, node, at, [(x, low)], outside) if mode == "constant" else outside(at)


def _folded(position: Dimension, size: Dimension, mode: str) -> Dimension:
    if at_most(0, position) and at_most(position + 1, size):
        return position
    if mode == "reflect" and at_most(1 - size, position) and at_most(position, 2 * size - 2):
        return minimum(maximum(position, -position), 2 * size - 2 - position)
    if mode == "edge":
        return minimum(maximum(position, 0), size - 1)
    if mode == "wrap":
        return position % size
    period = maximum(2 * size - 2, 1)
    return minimum(position % period, period - position % period)


def _read_dimensions(fusion: Fusion, node: Node, at: Shape) -> Expression:
    first, *others = node.attributes["values"]
    position, result = index(flatten(at, node.output.shape)), lift(first)
    for place, size in enumerate(others, 1):
        result = select(position.equals(place), lift(size), result)
    return result


INDEXING_OPS: dict[Op, Callable[[Fusion, Node, Shape], Expression]] = {
    ops.iota: lambda fusion, node, at: index(at[0]),
    ops.dimensions: _read_dimensions,
    ops.checked_index: lambda fusion, node, at: _read_index(fusion, node.inputs[0], at, node.attributes["size"]),
    ops.gather: _read_gather,
    ops.gather_elements: _read_gather,
    ops.concatenate: _read_concatenate,
    ops.pad: _read_pad,
}
"""The fusible ops that are neither views nor in the scalar table."""
