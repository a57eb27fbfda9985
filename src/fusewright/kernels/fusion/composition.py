"""A fused value is a function from an index to an expression, so fusing is composing."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.codegen.language import (
    Buffer,
    Expression,
    below,
    choose,
    flatten,
    join,
    lane_by_lane,
    lane_stride,
    let,
    lift,
    mark,
    ramp,
    ramp_in,
    unflatten,
)
from fusewright.errors import UnsupportedError
from fusewright.ir import Node, Shape, TensorType, Value
from fusewright.ir.dimensions import substitute
from fusewright.kernels.fusion.indexing import INDEXING_OPS, Reader
from fusewright.kernels.fusion.views import VIEWS, stretched
from fusewright.kernels.scalar import casts
from fusewright.kernels.scalar.casts import storage
from fusewright.kernels.scalar.table import SCALARS
from fusewright.machine.costs import size_hint
from fusewright.machine.variants import variant

WITHIN_A_ROW = variant("vector_within_a_row", "Reads a reshaped padding or slice by vectors, but where a row ends.")


def everywhere(element: Expression) -> Reader:
    return lambda at: element


def is_literal(value: Value) -> bool:
    """Whether the value is a constant that stands in the code instead of in memory."""
    return value.is_single_constant


class Fusion:
    """Reads values: from `buffers`, by the functions in `given`, or else by computing their nodes."""

    def __init__(self, buffers: Mapping[Value, Buffer], given: Mapping[Value, Reader] | None = None) -> None:
        self.buffers, self.given = buffers, given or {}
        self._known: dict[tuple[Value, Hashable], Expression] = {}

    def knowing(self, given: Mapping[Value, Reader]) -> Fusion:
        return Fusion(self.buffers, {**self.given, **given})

    def read(self, value: Value, at: Shape) -> Expression:
        known = self._known.get((value, at))
        if known is None or not known.block.open:
            known = self._known[value, at] = self._compute(value, at)
        return known

    def nodes_of(self, value: Value, *known: Value) -> set[Node]:
        """The nodes that reading a value computes, short of the `known` ones."""
        nodes: set[Node] = set()
        pending = [value]
        while pending:
            value = pending.pop()
            if value.node and value.node not in nodes and value not in self.buffers and value not in known:
                nodes.add(value.node)
                pending += value.node.operands
        return nodes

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
            return casts.literal(value.constant, value.dtype)
        if value.size == 0:  # Nothing that reads it can run.
            return lift(0, storage(value.dtype))
        if value in self.buffers:
            return self.buffers[value][flatten(at, value.shape)]
        node = value.node
        assert node is not None
        if node.op in VIEWS:
            inner = VIEWS[node.op](node, at)
            if node.op is ops.reshape and self._crosses_rows_seldom(node.inputs[0], inner):
                return self._read_along_row(node.inputs[0], inner)
            return self.read(node.inputs[0], inner)
        if node.op in INDEXING_OPS:
            return INDEXING_OPS[node.op](self, node, at)
        operands = [item and self.read(item, stretched(at, value.shape, item.shape)) for item in node.inputs]
        return scalar(node, operands)

    def _crosses_rows_seldom(self, value: Value, at: Shape) -> bool:
        """Whether a vector runs on from one long row into the next, of a value whose rows do not join in memory."""
        node, lanes = value.node, ramp_in(*at)
        if not lanes or not node or value in self.buffers or value in self.given:
            return False
        if node.op not in (ops.pad, ops.concatenate, ops.slice) or node.inputs[0].shape[-1:] == value.shape[-1:]:
            return False
        wraps = lane_stride(at[-1], lanes) is None and lane_stride(flatten(at, value.shape), lanes) == 1
        return wraps and bool(WITHIN_A_ROW.wanted(size_hint(value.shape[-1]) >= 4 * lanes.lanes))

    def _read_along_row(self, value: Value, at: Shape) -> Expression:
        lanes, length = ramp_in(*at), value.shape[-1]
        assert lanes is not None
        first = let(substitute(flatten(at, value.shape), {lanes: lanes.start}), value.size)
        *row, column = map(let, unflatten(first, value.shape), value.shape)

        def within_row() -> Expression:
            mark(WITHIN_A_ROW)
            return self.read(value, (*row, ramp(column, lanes.lanes, lanes.count, length, aligned=False)))

        fits, slowly = below(column + lanes.count - 1, length), partial(self.read_each_lane, value, at)
        return choose(fits, within_row, slowly, storage(value.dtype), lanes.lanes)

    def read_together(self, value: Value, places: tuple[Shape, ...], lanes: int) -> Expression:
        """The vectors at several places, joined. What is `given` must be joined already."""
        known = self._known.get((value, places))
        if known is None or not known.block.open:
            known = self._known[value, places] = self._compute_together(value, places, lanes)
        return known

    def _compute_together(self, value: Value, places: tuple[Shape, ...], lanes: int) -> Expression:
        node = value.node
        if value in self.given:
            return self.given[value](places[0])
        if node and value not in self.buffers and value.size != 0 and not is_literal(value):
            if node.op in VIEWS:
                return self.read_together(node.inputs[0], tuple(VIEWS[node.op](node, at) for at in places), lanes)
            if node.op.elementwise and node.op not in INDEXING_OPS:
                operands = [
                    item
                    and self.read_together(item, tuple(stretched(at, value.shape, item.shape) for at in places), lanes)
                    for item in node.inputs
                ]
                return scalar(node, operands)
        parts = [self.read(value, at) for at in places]
        repeated = all(part is parts[0] and part.lanes == 1 for part in parts)
        return parts[0] if repeated else join([lift(part, lanes=lanes) for part in parts])

    def read_each_lane(self, value: Value, at: Shape) -> Expression:
        """The slow way, for when lanes take different paths."""
        lanes = ramp_in(*at)
        assert lanes is not None
        return lane_by_lane(
            lanes, storage(value.dtype), lambda lane: self.read(value, tuple(substitute(item, lane) for item in at))
        )


def scalar(node: Node, operands: Sequence[Expression]) -> Expression:
    """An elementwise node on expressions."""
    op, result = node.op, node.output.dtype
    if op is ops.cast:
        return casts.cast(operands[0], node.inputs[0].dtype, result)
    if op is ops.bitcast:
        (x,) = operands
        return x.to(storage(result)) if np.bool_ in (result, x.dtype) else x.bits_as(storage(result))
    if op in SCALARS and (op is ops.where or all(storage(item.dtype) == item.dtype for item in node.operands)):
        if (spelled := SCALARS[op](*operands, **node.attributes)) is not None:
            return spelled
    elif op.definition is None and op in SCALARS:
        wide = [casts.widened(operand, item.dtype) for operand, item in zip(operands, node.inputs, strict=True)]
        computed = SCALARS[op](*wide, **node.attributes)
        return casts.cast(computed, computed.dtype, result)
    if op.definition is None:
        raise UnsupportedError(f"{node.label} has no kernel")
    return evaluate(lambda *values: op.expand(node, values), node.inputs, operands)[0]


def evaluate(
    function: Callable[..., Sequence[Value]], like: Sequence[Any], operands: Sequence[Any]
) -> list[Expression]:
    """Applies a function of graph values, built of elementwise ops, to expressions of the dtypes of `like`."""
    values = [item and Value(TensorType(item.dtype, ())) for item in like]
    fusion = Fusion({}, {value: everywhere(operand) for value, operand in zip(values, operands, strict=True) if value})
    return [fusion.read(result, (0,) * result.rank) for result in function(*values)]
