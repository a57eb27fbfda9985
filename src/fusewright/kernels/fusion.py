"""A fused value is a function from an index to an expression, so fusing is composing."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.errors import UnsupportedError
from fusewright.ir import Dimension, Node, Op, Shape, TensorType, Value
from fusewright.ir.dimensions import maximum, minimum, substitute
from fusewright.kernels import conversions
from fusewright.kernels.conversions import storage
from fusewright.kernels.language import (
    INDEX,
    Buffer,
    Expression,
    all_of,
    below,
    checked,
    choose,
    flatten,
    index,
    is_multiple,
    lane_by_lane,
    lane_stride,
    let,
    lift,
    ramp,
    ramp_in,
    select,
)
from fusewright.kernels.scalars import SCALARS
from fusewright.kernels.views import VIEWS, stretched
from fusewright.ops.movement import replaced

Reader = Callable[[Shape], Expression]


def is_literal(value: Value) -> bool:
    """Whether the value is a constant that stands in the code instead of in memory."""
    return value.constant is not None and value.constant.size == 1


class Fusion:
    """Reads values: from `buffers`, by the functions in `given`, or else by computing their nodes."""

    def __init__(self, buffers: Mapping[Value, Buffer], given: Mapping[Value, Reader] | None = None) -> None:
        self.buffers, self.given = buffers, given or {}
        self._known: dict[tuple[Value, Shape], Expression] = {}

    def knowing(self, given: Mapping[Value, Reader]) -> Fusion:
        return Fusion(self.buffers, {**self.given, **given})

    def read(self, value: Value, at: Shape) -> Expression:
        known = self._known.get((value, at))
        if known is None or not known.block.open:
            known = self._known[value, at] = self._compute(value, at)
        return known

    def locate(self, value: Value, at: Shape) -> Buffer | None:
        """Where an element lies, if the value is a view of memory."""
        while value not in self.buffers:
            if value in self.given or value.node is None or value.node.op not in VIEWS:
                return None
            value, at = value.node.inputs[0], VIEWS[value.node.op](value.node, at)
        return self.buffers[value] + flatten(at, value.shape)

    def _compute(self, value: Value, at: Shape) -> Expression:
        if value in self.given:
            return self.given[value](at)
        if is_literal(value):
            return conversions.literal(value.constant, value.dtype)
        if value.size == 0:  # Nothing that reads it can run.
            return lift(0, storage(value.dtype))
        if value in self.buffers:
            return self.buffers[value][flatten(at, value.shape)]
        node = value.node
        assert node is not None
        if node.op in VIEWS:
            return self.read(node.inputs[0], VIEWS[node.op](node, at))
        if node.op in MOVERS:
            return MOVERS[node.op](self, node, at)
        operands = [item and self.read(item, stretched(at, value.shape, item.shape)) for item in node.inputs]
        return scalar(node, operands)

    def read_each_lane(self, value: Value, at: Shape) -> Expression:
        """The slow way, for when lanes take different paths."""
        lanes = ramp_in(*at)
        assert lanes is not None
        return lane_by_lane(
            lanes, storage(value.dtype), lambda lane: self.read(value, tuple(substitute(item, lane) for item in at))
        )


def scalar(node: Node, operands: Sequence[Any]) -> Expression:
    """An elementwise node on expressions."""
    op, result = node.op, node.output.dtype
    if op is ops.cast:
        return conversions.cast(operands[0], node.inputs[0].dtype, result)
    if op is ops.bitcast:
        return (
            operands[0].to(storage(result))
            if np.bool_ in (result, operands[0].dtype)
            else operands[0].bits_as(storage(result))
        )
    if op in SCALARS and (op is ops.where or all(storage(item.dtype) == item.dtype for item in node.operands)):
        if (spelled := SCALARS[op](*operands, **node.attributes)) is not None:
            return spelled
    elif op.definition is None and op in SCALARS:
        wide = [conversions.widened(operand, item.dtype) for operand, item in zip(operands, node.inputs, strict=True)]
        computed = SCALARS[op](*wide, **node.attributes)
        return conversions.cast(computed, computed.dtype, result)
    if op.definition is None:
        raise UnsupportedError(f"{node.label} has no kernel")
    return evaluate(lambda *values: op.expand(node, values), node.inputs, operands)[0]


def evaluate(
    function: Callable[..., Sequence[Value]], like: Sequence[Any], operands: Sequence[Any]
) -> list[Expression]:
    """Applies a function of graph values, built of elementwise ops, to expressions of the dtypes of `like`."""
    values = [item and Value(TensorType(item.dtype, ())) for item in like]
    given = {
        value: lambda at, operand=operand: operand for value, operand in zip(values, operands, strict=True) if value
    }
    fusion = Fusion({}, given)
    return [fusion.read(result, (0,) * result.rank) for result in function(*values)]


def checked_index(found: Expression, *, size: Dimension) -> Expression:
    """A scalar index from data, counted from the start. The run fails if it is out of range."""
    position = shown = found.to(INDEX)
    if found.dtype.kind == "i":
        position = select(position < 0, position + size, position)
    return checked(position, position.to(np.uint64) < lift(size).to(np.uint64), shown, size)


def _read_checked_index(fusion: Fusion, node: Node, at: Shape) -> Expression:
    if ramp_in(*at):
        return fusion.read_each_lane(node.output, at)
    return checked_index(fusion.read(node.inputs[0], at), **node.attributes)


def _read_gather(fusion: Fusion, node: Node, at: Shape) -> Expression:
    (x, indices), axis = node.inputs, node.attributes["axis"]
    whole = node.op is ops.gather_elements
    picked = at if whole else at[axis : axis + indices.rank]
    if (lanes := ramp_in(*picked)) and any(lane_stride(item, lanes) != 0 for item in picked):
        return fusion.read_each_lane(node.output, at)
    position = let(checked_index(fusion.read(indices, picked), size=x.shape[axis]), x.shape[axis])
    return fusion.read(x, (*at[:axis], position, *at[axis + (1 if whole else indices.rank) :]))


def _read_parts(
    fusion: Fusion, node: Node, at: Shape, parts: Sequence[tuple[Value, Shape]], outside: Reader | None
) -> Expression:
    """Reads from whichever of the `parts`, each with its corner, holds the index, or else from `outside`."""
    lanes = ramp_in(*at)
    strides = [lane_stride(position, lanes) if lanes else 0 for position in at]
    ragged = False
    choices: list[tuple[Any, Callable[[], Expression]]] = []
    for part, corner in parts:
        conditions = []
        for position, stride, start, size, whole in zip(
            at, strides, corner, part.shape, node.output.shape, strict=True
        ):
            if size == whole:
                continue
            if stride not in (0, 1):
                return fusion.read_each_lane(node.output, at)
            last = position
            if lanes and stride:
                edges = (position - lanes.dimension, start, *[start + size] * (start + size != whole))
                if not (lanes.aligned and all(is_multiple(edge, lanes.lanes) for edge in edges)):
                    ragged, last = True, position + lanes.count - 1
            conditions += [
                start == 0 or _first_below(start - 1, position),
                start + size == whole or _first_below(last, start + size),
            ]
        choices.append(
            (
                all_of(*conditions),
                lambda part=part, corner=corner: fusion.read(part, _within(at, corner, part.shape, node.output.shape)),
            )
        )  # type: ignore[misc]
    if ragged:
        choices.append((True, lambda: fusion.read_each_lane(node.output, at)))
    elif outside:
        choices.append((True, lambda: outside(at)))

    def first_of(options: Sequence[tuple[Any, Callable[[], Expression]]]) -> Expression:
        if len(options) == 1:
            return options[0][1]()
        return choose(
            *options[0], lambda: first_of(options[1:]), storage(node.output.dtype), lanes.lanes if lanes else 1
        )

    return first_of(choices)


def _first_below(small: Dimension, large: Dimension) -> Any:
    """`below`, without the bounds of a ramp, which do not speak of its first lane alone."""
    lanes = ramp_in(small, large)
    return (
        below(substitute(small, {lanes: lanes.start}), substitute(large, {lanes: lanes.start}))
        if lanes
        else below(small, large)
    )


def _within(at: Shape, corner: Shape, shape: Shape, whole: Shape) -> Shape:
    """An index relative to a part that is known to hold it, in new symbols that carry this knowledge."""
    lanes = ramp_in(*at)
    result = list(at)
    for axis, (position, start, size) in enumerate(zip(at, corner, shape, strict=True)):
        if size == whole[axis]:
            continue
        if not lanes or lane_stride(position, lanes) == 0:
            result[axis] = let(position - start, size)
        elif sum(lanes in getattr(item, "symbols", ()) for item in at) == 1:
            aligned = lanes.aligned and is_multiple(position - lanes.dimension - start, lanes.lanes)
            result[axis] = ramp(let(position - start, size), lanes.lanes, lanes.count, size, aligned)
        else:
            result[axis] = position - start
    return tuple(result)


def _read_concatenate(fusion: Fusion, node: Node, at: Shape) -> Expression:
    parts, start = [], 0
    for part in node.inputs:
        if part.shape[axis := node.attributes["axis"]] != 0:
            parts.append(
                (
                    ops.assume_shape(part, shape=replaced(node.output.shape, axis, part.shape[axis])),
                    replaced((0,) * part.rank, axis, start),
                )
            )
        start += part.shape[axis]
    return _read_parts(fusion, node, at, parts, None)


def _read_pad(fusion: Fusion, node: Node, at: Shape) -> Expression:
    (x, fill), low, mode = node.inputs, node.attributes["low"], node.attributes["mode"]

    def outside(at: Shape) -> Expression:
        if mode == "constant":
            return fusion.read(fill, ()) if fill else conversions.literal(0, x.dtype)
        spans = zip(at, low, x.shape, node.output.shape, strict=True)
        return fusion.read(
            x, tuple(item if size == whole else _folded(item - start, size, mode) for item, start, size, whole in spans)
        )

    return _read_parts(fusion, node, at, [(x, low)], outside) if mode == "constant" else outside(at)


def _folded(position: Dimension, size: Dimension, mode: str) -> Dimension:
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


MOVERS: dict[Op, Callable[[Fusion, Node, Shape], Expression]] = {
    ops.iota: lambda fusion, node, at: index(at[0]),
    ops.dimensions: _read_dimensions,
    ops.checked_index: _read_checked_index,
    ops.gather: _read_gather,
    ops.gather_elements: _read_gather,
    ops.concatenate: _read_concatenate,
    ops.pad: _read_pad,
}
"""The fusible ops that are neither views nor in the scalar table."""
