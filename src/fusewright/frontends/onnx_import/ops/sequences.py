"""Sequences.

Each is built by a host node. Where that node lists the elements, or cuts them from one tensor, readers go to those
and it dies unused.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError, InputError
from fusewright.frontends.onnx_import.conversion import call_subgraph
from fusewright.frontends.onnx_import.functions import expand_schema_function
from fusewright.frontends.onnx_import.host import host_node, run_on_host
from fusewright.frontends.onnx_import.node import Converted, OnnxNode
from fusewright.frontends.onnx_import.ops.slicing import pieces
from fusewright.frontends.onnx_import.registry import converts
from fusewright.frontends.onnx_import.structure import check_count
from fusewright.frontends.onnx_import.tensors import ONNX_TYPES
from fusewright.ir import Array, DType, SequenceType, TensorType, Type, Value, unknown
from fusewright.ops.movement import normal_axis, replaced

Item = TypeVar("Item")
Result = TypeVar("Result")

ANY_SIZE = unknown("any")
"""The types of the sequences that we build state only the rank of their elements."""


@dataclass(frozen=True)
class EmptySequenceType(SequenceType):
    """A sequence that takes its rank from the first element to be inserted."""


def _holding(types: Sequence[Type | None], dtype: DType) -> SequenceType:
    ranks = {len(type.shape) if isinstance(type, TensorType) else None for type in types}
    rank = ranks.pop() if len(ranks) == 1 else None
    return SequenceType(None if rank is None else TensorType(dtype, [ANY_SIZE] * rank), dtype)


def _sequence(elements: Sequence[Value], dtype: DType) -> Value:
    if any(element.dtype != dtype for element in elements):
        raise GraphError(f"a sequence of {dtype} cannot hold {[element.type for element in elements]}")
    if not elements:
        return host_node("SequenceEmpty", 11, [], EmptySequenceType(None, dtype), _as_list, dtype=ONNX_TYPES[dtype])
    return host_node("SequenceConstruct", 11, elements, _holding([item.type for item in elements], dtype), _as_list)


def _as_list(*elements: Array) -> list[list[Array]]:
    return [list(elements)]


def as_itself(content: object = None) -> list[object]:
    return [content]


def listed_elements(sequence: Value) -> list[Value] | None:
    if not isinstance(sequence.type, SequenceType):
        raise GraphError(f"expected a sequence, got {sequence.type}")
    return sequence.node.operands if sequence.node and sequence.node.attributes.get("run") is _as_list else None


def _dtype(sequence: Value) -> DType:
    assert isinstance(sequence.type, SequenceType) and sequence.type.dtype is not None
    return sequence.type.dtype


def retyped(value: Value, type: Type) -> Value:
    return value if value.type == type else host_node("Identity", 14, [value], type, as_itself)


def _place(items: Sequence[object], position: Array | int, beyond: int = 0) -> int:
    """A position counted from the start. Inserting may go one `beyond` the last."""
    if not -len(items) <= (place := np.asarray(position).item()) < len(items) + beyond:
        raise InputError(f"the position {place} is out of range for a sequence of {len(items)}")
    return place + len(items) if place < 0 else place


def _inserted(items: Sequence[Item], item: Item, position: Array | None = None) -> list[list[Item]]:
    place = len(items) if position is None else _place(items, position, beyond=1)
    return [[*items[:place], item, *items[place:]]]


def _erased(items: Sequence[Item], position: Array | None = None) -> list[list[Item]]:
    return [list(replaced(items, _place(items, -1 if position is None else position)))]


def _picked(items: Sequence[Item], position: Array) -> list[Item]:
    return [items[_place(items, position)]]


def _at_import(
    node: OnnxNode, function: Callable[..., list[Result]], sequence: Value, position: Value | None, *item: Value
) -> Result | None:
    """What the function gives for the elements, or None if they or the position are not known yet."""
    if (elements := listed_elements(sequence)) is None or (position is not None and node.known(position) is None):
        return None
    try:
        return function(elements, *item, node.known(position))[0]
    except InputError as problem:
        raise GraphError(str(problem)) from None


@converts("SequenceEmpty", runs="either")
def sequence_empty(node: OnnxNode) -> Value:
    return _sequence([], node.dtype("dtype", np.dtype(np.float32)))


@converts("SequenceConstruct", runs="either")
def sequence_construct(node: OnnxNode, *elements: Value) -> Value:
    return _sequence(elements, elements[0].dtype)


@converts("SequenceLength", runs="either")
def sequence_length(node: OnnxNode, sequence: Value) -> Converted:
    if (cut := _cut(sequence)) and (cut[2] is None or cut[2].rank == 1):
        split, x, lengths = cut
        return ops.as_value(lengths.size if lengths else x.shape[split.axis], np.int64)
    elements = listed_elements(sequence)
    return run_on_host(node) if elements is None else ops.constant(len(elements), np.int64)


@converts("SequenceInsert", runs="either")
def sequence_insert(node: OnnxNode, sequence: Value, item: Value, position: Value | None = None) -> Converted:
    if (elements := _at_import(node, _inserted, sequence, position, item)) is not None:
        return _sequence(elements, _dtype(sequence))
    assert isinstance(sequence.type, SequenceType)
    held = [] if isinstance(sequence.type, EmptySequenceType) else [sequence.type.element]
    return run_on_host(node, types=[_holding([*held, item.type], item.dtype)], run=_inserted)


@converts("SequenceErase", runs="either")
def sequence_erase(node: OnnxNode, sequence: Value, position: Value | None = None) -> Converted:
    if (elements := _at_import(node, _erased, sequence, position)) is not None:
        return _sequence(elements, _dtype(sequence))
    return run_on_host(node, types=[sequence.type], run=_erased)


@converts("SequenceAt", runs="either")
def sequence_at(node: OnnxNode, sequence: Value, position: Value) -> Converted:
    if element := _at_import(node, _picked, sequence, position):
        return element
    if (elements := listed_elements(sequence)) and len({element.type for element in elements}) == 1:
        stacked = ops.concatenate(*(ops.unsqueeze(element, 0) for element in elements), axis=0)
        return ops.gather(stacked, ops.reshape(position, shape=()))
    if (cut := _cut(sequence)) and (element := _piece(*cut, ops.reshaped(position, ()))):
        return element
    return run_on_host(node, run=_picked)


def _piece(split: Split, x: Value, lengths: Value | None, position: Value) -> Value | None:
    """One element of a split tensor. Its length is fixed if all are known to have the same."""
    if lengths is None:
        row = ops.gather(x, position, axis=split.axis)
        return ops.unsqueeze(row, split.axis) if split.keeps_axis else row
    if lengths.rank != 1:
        return None
    source = lengths.node.inputs[0] if lengths.node and lengths.op is ops.broadcast_to else lengths
    if source.constant is not None and source.size == 1:
        shape = replaced(x.shape, split.axis, lengths.size, source.constant.item())
        return ops.gather(ops.reshape(x, shape=shape), position, axis=split.axis)
    lengths = ops.as_dtype(lengths, np.int64)
    length, end = (ops.as_size(ops.gather(table, position)) for table in (lengths, ops.cumulative(lengths, axis=0)))
    return ops.slice_axis(x, split.axis, end - length, end)


@converts("ConcatFromSequence", runs="either")
def concatenate_sequence(node: OnnxNode, sequence: Value) -> Converted:
    axis, stack = node.integer("axis"), node.flag("new_axis")
    if cut := _cut(sequence):
        split, x, lengths = cut
        if stack and lengths is None and not split.keeps_axis:
            return ops.move_axis(x, split.axis, axis)
        if not stack and not split.keeps_axis:
            x = ops.move_axis(x, split.axis, axis := normal_axis(axis, x.rank - 1))
            return ops.reshape(x, shape=(*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))
        if not stack and normal_axis(axis, x.rank) == split.axis:
            return x
    if not (elements := listed_elements(sequence)):
        return run_on_host(node, run=partial(_concatenated, axis, stack))
    return ops.concatenate(*(ops.unsqueeze(item, axis) if stack else item for item in elements), axis=axis)


def _concatenated(axis: int, stack: bool, items: list[Array]) -> list[Array]:
    try:
        return [np.stack(items, axis) if stack else np.concatenate(items, axis)]
    except ValueError as problem:
        raise InputError(str(problem)) from None


@dataclass(frozen=True)
class Split:
    """Cuts an array into slices of the given lengths, or of one given length, or else of length one."""

    axis: int
    keeps_axis: bool

    def __call__(self, x: Array, lengths: Array | None = None) -> list[list[Array]]:
        if lengths is None:
            return [
                [np.take(x, [place] if self.keeps_axis else place, self.axis) for place in range(x.shape[self.axis])]
            ]
        total = x.shape[self.axis]
        if (lengths < 1 - lengths.ndim).any() or (lengths.ndim and lengths.sum() != total):
            raise InputError(f"an axis of {total} cannot be split into the lengths {lengths.tolist()}")
        ends = lengths.cumsum() if lengths.ndim else np.arange(0, total, int(lengths)) + lengths
        return [np.split(x, ends, self.axis)[:-1]]


def split_on_host(x: Value, lengths: Value | None, axis: int, keeps_axis: bool) -> Value:
    """The sequence of the slices of `x`, for where their number is not known."""
    type = _holding([TensorType(x.dtype, [0] * (x.rank - (not keeps_axis)))], x.dtype)
    operands = [x] if lengths is None else [x, lengths]
    return host_node(
        "SplitToSequence", 11, operands, type, Split(axis, keeps_axis), axis=axis, keepdims=int(keeps_axis)
    )


def _cut(sequence: Value) -> tuple[Split, Value, Value | None] | None:
    """What `split_on_host` made the sequence from, if it did."""
    if sequence.node is None or not isinstance(split := sequence.node.attributes.get("run"), Split):
        return None
    return split, sequence.node.inputs[0], sequence.node.inputs[1] if len(sequence.node.inputs) > 1 else None


@converts("SplitToSequence", runs="either")
def split_to_sequence(node: OnnxNode, x: Value, split: Value | None = None) -> Converted:
    axis = normal_axis(node.integer("axis", 0), x.rank)
    squeezed, length = not node.flag("keepdims", True) and split is None, x.shape[axis]
    step = np.array(1) if split is None else node.known(split)
    if split is not None and split.rank == 1 and isinstance(split.size, int):
        parts = pieces(x, axis, node.sizes(split))
    elif step is not None and isinstance(length, int):
        if (longest := step.item()) < 1:
            raise GraphError(f"the parts cannot have the length {longest}")
        check_count(length // longest)
        parts = pieces(x, axis, [min(longest, length - start) for start in range(0, length, longest)])
    else:
        return split_on_host(x, split, axis, not squeezed)
    return _sequence([ops.squeeze(part, axis) if squeezed else part for part in parts], x.dtype)


@converts("SequenceMap", runs="either")
def sequence_map(node: OnnxNode, first: Value, *others: Value) -> Converted:
    if not (elements := listed_elements(first)):
        return expand_schema_function(node)
    listed = (listed_elements(x) if isinstance(x.type, SequenceType) else [x] * len(elements) for x in others)
    if len(columns := [column for column in listed if column is not None]) < len(others):
        return expand_schema_function(node)
    rows = [call_subgraph(node.scope, node.graph("body"), row) for row in zip(elements, *columns, strict=True)]
    return [_sequence(column, column[0].dtype) for column in zip(*rows, strict=True)]
