"""Sequences and optionals.

Each is built by a host node. Where that node lists the elements, readers take them from it, and it dies unused.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError, InputError
from fusewright.frontends.onnx_import.functions import expand_schema_function
from fusewright.frontends.onnx_import.host import host_node, run_on_host
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.frontends.onnx_import.slicing import pieces
from fusewright.frontends.onnx_import.structure import check_count
from fusewright.frontends.onnx_import.tensors import ONNX_TYPES
from fusewright.ir import Array, DType, OptionalType, SequenceType, TensorType, Type, Value, unknown
from fusewright.ops.movement import normal_axis, replaced

ANY_SIZE = unknown("any")
"""The types of the sequences that we build state only the rank of their elements."""


@dataclass(frozen=True)
class EmptySequenceType(SequenceType):
    """A sequence that takes its rank from the first element to be inserted."""


def _holding(types: Sequence[Any], dtype: DType) -> SequenceType:
    ranks = {len(type.shape) if isinstance(type, TensorType) else None for type in types}
    rank = ranks.pop() if len(ranks) == 1 else None
    return SequenceType(None if rank is None else TensorType(dtype, [ANY_SIZE] * rank), dtype)


def _sequence(elements: Sequence[Value], dtype: Any) -> Value:
    if any(element.dtype != dtype for element in elements):
        raise GraphError(f"a sequence of {dtype} cannot hold {[element.type for element in elements]}")
    if not elements:
        return host_node("SequenceEmpty", 11, [], EmptySequenceType(None, dtype), _as_list, dtype=ONNX_TYPES[dtype])
    return host_node("SequenceConstruct", 11, elements, _holding([item.type for item in elements], dtype), _as_list)


def _as_list(*elements: Any) -> list[Any]:
    return [list(elements)]


def _as_itself(content: Any = None) -> list[Any]:
    return [content]


def _elements(sequence: Value) -> list[Value] | None:
    if not isinstance(sequence.type, SequenceType):
        raise GraphError(f"expected a sequence, got {sequence.type}")
    return sequence.node.operands if sequence.node and sequence.node.attributes.get("run") is _as_list else None


def _dtype(sequence: Value) -> Any:
    assert isinstance(sequence.type, SequenceType)
    return sequence.type.dtype


def retyped(value: Value, type: Type) -> Value:
    return value if value.type == type else host_node("Identity", 14, [value], type, _as_itself)


def _place(items: Sequence[Any], position: Any, beyond: int = 0) -> int:
    """A position counted from the start. Inserting may go one `beyond` the last."""
    if not -len(items) <= (place := np.asarray(position).item()) < len(items) + beyond:
        raise InputError(f"the position {place} is out of range for a sequence of {len(items)}")
    return place + len(items) if place < 0 else place


def _inserted(items: Sequence[Any], item: Any, position: Any = None) -> list[Any]:
    place = len(items) if position is None else _place(items, position, beyond=1)
    return [[*items[:place], item, *items[place:]]]


def _erased(items: Sequence[Any], position: Any = None) -> list[Any]:
    return [list(replaced(items, _place(items, -1 if position is None else position)))]


def _picked(items: Sequence[Any], position: Any) -> list[Any]:
    return [items[_place(items, position)]]


def _at_import(node: OnnxNode, function: Any, sequence: Value, position: Value | None, *item: Value) -> Any:
    """What the function gives for the elements, or None if they or the position are not known yet."""
    if (elements := _elements(sequence)) is None or (position is not None and node.known(position) is None):
        return None
    try:
        return function(elements, *item, node.known(position))[0]
    except InputError as problem:
        raise GraphError(str(problem)) from None


@converts("SequenceEmpty")
def sequence_empty(node: OnnxNode) -> Value:
    return _sequence([], node.dtype("dtype", np.dtype(np.float32)))


@converts("SequenceConstruct")
def sequence_construct(node: OnnxNode, *elements: Value) -> Value:
    return _sequence(elements, elements[0].dtype)


@converts("SequenceLength")
def sequence_length(node: OnnxNode, sequence: Value) -> Any:
    elements = _elements(sequence)
    return run_on_host(node) if elements is None else ops.constant(len(elements), np.int64)


@converts("SequenceInsert")
def sequence_insert(node: OnnxNode, sequence: Value, item: Value, position: Value | None = None) -> Any:
    if (elements := _at_import(node, _inserted, sequence, position, item)) is not None:
        return _sequence(elements, _dtype(sequence))
    assert isinstance(sequence.type, SequenceType)
    held = [] if isinstance(sequence.type, EmptySequenceType) else [sequence.type.element]
    return run_on_host(node, types=[_holding([*held, item.type], item.dtype)], run=_inserted)


@converts("SequenceErase")
def sequence_erase(node: OnnxNode, sequence: Value, position: Value | None = None) -> Any:
    if (elements := _at_import(node, _erased, sequence, position)) is not None:
        return _sequence(elements, _dtype(sequence))
    return run_on_host(node, types=[sequence.type], run=_erased)


@converts("SequenceAt")
def sequence_at(node: OnnxNode, sequence: Value, position: Value) -> Any:
    if element := _at_import(node, _picked, sequence, position):
        return element
    if (elements := _elements(sequence)) and len({element.type for element in elements}) == 1:
        stacked = ops.concatenate(*(ops.unsqueeze(element, 0) for element in elements), axis=0)
        return ops.gather(stacked, ops.reshape(position, shape=()))
    return run_on_host(node, run=_picked)


@converts("ConcatFromSequence")
def concatenate_sequence(node: OnnxNode, sequence: Value) -> Any:
    axis, stack = node.attribute("axis"), node.attribute("new_axis", 0)
    if not (elements := _elements(sequence)):
        return run_on_host(node, run=partial(_concatenated, axis, stack))
    return ops.concatenate(*(ops.unsqueeze(item, axis) if stack else item for item in elements), axis=axis)


def _concatenated(axis: int, stack: bool, items: list[Array]) -> list[Array]:
    try:
        return [np.stack(items, axis) if stack else np.concatenate(items, axis)]
    except ValueError as problem:
        raise InputError(str(problem)) from None


@converts("SplitToSequence")
def split_to_sequence(node: OnnxNode, x: Value, split: Value | None = None) -> Any:
    axis = normal_axis(node.attribute("axis", 0), x.rank)
    squeezed, length = split is None and not node.attribute("keepdims", 1), x.shape[axis]
    step = np.array(1) if split is None else node.known(split)
    if split is not None and split.rank == 1 and isinstance(split.size, int):
        parts = pieces(x, axis, node.sizes(split))
    elif step is not None and isinstance(length, int):
        if (longest := step.item()) < 1:
            raise GraphError(f"the parts cannot have the length {longest}")
        check_count(length // longest)
        parts = pieces(x, axis, [min(longest, length - start) for start in range(0, length, longest)])
    else:
        return run_on_host(node, types=[_holding([TensorType(x.dtype, [0] * (x.rank - squeezed))], x.dtype)])
    return _sequence([ops.squeeze(part, axis) if squeezed else part for part in parts], x.dtype)


@converts("SequenceMap")
def sequence_map(node: OnnxNode, first: Value, *others: Value) -> Any:
    if not (elements := _elements(first)):
        return expand_schema_function(node)
    columns: list[Any] = [_elements(x) if isinstance(x.type, SequenceType) else [x] * len(elements) for x in others]
    if None in columns:
        return expand_schema_function(node)
    rows = [node.scope.call(node.attribute("body"), row) for row in zip(elements, *columns, strict=True)]
    return [_sequence(column, column[0].dtype) for column in zip(*rows, strict=True)]


@converts("Optional")
def optional(node: OnnxNode, content: Value | None = None) -> Any:
    return run_on_host(node, types=[OptionalType(content.type)] if content else None, run=_as_itself)


def _contents(optional: Value | None) -> list[Value] | None:
    """A list of the one value that is there or of none, or None if that is not known yet."""
    if optional is None or not isinstance(optional.type, OptionalType):
        return [optional] if optional else []
    return optional.node.operands if optional.node and optional.node.attributes.get("kind") == "Optional" else None


@converts("OptionalHasElement")
def has_element(node: OnnxNode, optional: Value | None = None) -> Any:
    if (contents := _contents(optional)) is not None:
        return ops.constant(bool(contents))
    return run_on_host(node, types=[TensorType(np.bool_, ())], run=_is_present)


@converts("OptionalGetElement")
def get_element(node: OnnxNode, optional: Value) -> Any:
    return _contents(optional) or run_on_host(node, run=_required)


def _is_present(content: Any) -> list[Any]:
    return [np.array(content is not None)]


def _required(content: Any) -> list[Any]:
    if content is None:
        raise InputError("the optional value is absent")
    return [content]
