"""Partial evaluation of small tensors, whose elements may be numbers, symbolic sizes or unknown until run time."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeGuard, cast

import numpy as np
from numpy.typing import DTypeLike

from fusewright import ops
from fusewright.errors import GraphError, InputError, UnsupportedError
from fusewright.evaluate import run_node
from fusewright.frontends.shape_arithmetic.scalar_ops import REDUCTIONS, SIZE_DTYPES, SizeFunction, is_simple, on_sizes
from fusewright.ir import (
    STRING,
    Array,
    Dimension,
    Node,
    Polynomial,
    Shape,
    TensorType,
    Value,
    is_float,
    is_integer,
    topological_order,
)
from fusewright.ir.types import LARGEST_RANK

LARGEST_NUMERIC = 1024
LARGEST_SYMBOLIC = 256
"""A symbolic tensor is worked out element by element in Python, so its limit is lower."""
MOVEMENTS = (ops.reshape, ops.assume_shape, ops.transpose, ops.broadcast_to, ops.slice, ops.concatenate)


@dataclass(frozen=True)
class Element:
    """An element that is known only at run time, by its place in the flattened `value`."""

    value: Value
    index: int


Entry: TypeAlias = Dimension | Element


class ShapeEvaluator:
    """A tensor evaluates to a numeric array, or to an object array of numbers, polynomials and `Element`s."""

    def __init__(self, parent: ShapeEvaluator | None = None) -> None:
        self._arrays: dict[Value, Array | None] = parent._arrays if parent else {}
        # A size that a subgraph takes from data must not be seen outside it.
        self._symbols: ChainMap[tuple[Element, bool], Dimension] = parent._symbols.new_child() if parent else ChainMap()

    def constant(self, value: Value) -> Array | None:
        """The array of a constant, or of a small tensor that follows from constants."""
        if value.constant is not None:
            return value.constant
        return array if _is_numeric(array := self._evaluate(value)) else None

    def dimensions(self, value: Value) -> list[Dimension] | None:
        """The elements of an integer tensor, if they follow from shapes alone."""
        array = self._evaluate(value)
        if array is None or value.dtype not in SIZE_DTYPES or any(isinstance(item, Element) for item in array.flat):
            return None
        return [item if isinstance(item, Polynomial) else int(item) for item in array.flat]

    def entries(self, value: Value) -> list[Entry]:
        if not is_integer(value.dtype):
            raise GraphError(f"expected integers, got {value.type}")
        if (array := self._evaluate(value)) is None:
            raise UnsupportedError(f"a list of sizes needs a fixed and small length, but this one is {value.type}")
        return array.ravel().tolist()

    def sizes(self, value: Value, signed: bool) -> list[Dimension]:
        """The elements of an integer tensor as sizes. Those that depend on data go through `ops.as_size`."""
        return [self.size(entry, signed) for entry in self.entries(value)]

    def size(self, entry: Entry, signed: bool) -> Dimension:
        if not isinstance(entry, Element):
            return entry
        if (entry, signed) not in self._symbols:
            self._symbols[entry, signed] = ops.as_size(scalar(entry), signed=signed)
        return self._symbols[entry, signed]

    def folded(self, value: Value) -> Value:
        """A tensor of sizes as one node, if its elements are known. Anything else comes back unchanged."""
        if value.op in (ops.constant_op, ops.dimensions) or not _is_small(value, LARGEST_SYMBOLIC):
            return value
        if value.dtype in SIZE_DTYPES and (array := self.constant(value)) is not None:
            return ops.constant(array)
        if value.dtype == np.int64 and (sizes := self.dimensions(value)) is not None:
            return ops.dimensions(values=sizes, shape=value.shape)
        return value

    def _evaluate(self, value: Value) -> Array | None:
        def is_leaf(item: Value) -> bool:
            return item in self._arrays or item.constant is not None or not _is_small(item)

        for node in topological_order([value], is_leaf, lambda symbol: None):
            results = self._run(node) or [None] * len(node.outputs)
            self._arrays.update(zip(node.outputs, map(_completed, node.outputs, results), strict=True))
        return self._looked_up(value)

    def _looked_up(self, value: Value) -> Array | None:
        if value.constant is not None:
            return None if value.dtype == STRING else value.constant
        return self._arrays[value] if value in self._arrays else _completed(value, None)

    def _run(self, node: Node) -> Sequence[Array | None] | None:
        if node.op is ops.dimensions:
            return [_array(node.attributes["values"], node.output.shape)]
        if node.symbols or not node.op.pure or "types" in node.attributes or not all(map(_is_small, node.outputs)):
            return None
        operands = [array for array in map(self._looked_up, node.operands) if array is not None]
        if len(operands) < len(node.operands):
            return None
        try:
            if all(map(_is_numeric, operands)):
                return run_node(node, [value and self._looked_up(value) for value in node.inputs])
            if len(node.outputs) == 1 and all(_is_small(x, LARGEST_SYMBOLIC) for x in (*node.operands, node.output)):
                return [_run_symbolically(node, *operands)]
            return None
        except InputError:  # The failure belongs to the run, which may never reach this node.
            return None


def scalar(entry: Entry) -> Value:
    """An int64 scalar that holds the entry."""
    if not isinstance(entry, Element):
        return ops.as_value(entry, np.int64)
    value = entry.value
    if value.size != 1:
        value = ops.slice_axis(ops.reshape(value, shape=[value.size]), 0, entry.index, entry.index + 1)
    return ops.as_dtype(ops.reshape(value, shape=()) if value.rank else value, np.int64)


def _is_small(value: Value, largest: int = LARGEST_NUMERIC) -> bool:
    if not isinstance(value.type, TensorType) or value.dtype == STRING:
        return False
    return all(isinstance(size, int) for size in value.shape) and cast(int, value.size) <= largest


def _array(items: Iterable[object], shape: Shape, dtype: DTypeLike = object) -> Array:
    return np.array(list(items), dtype).reshape(cast(tuple[int, ...], shape))


def _is_numeric(array: Array | None) -> TypeGuard[Array]:
    return array is not None and array.dtype != object


def _is_number(item: object) -> bool:
    return item is not None and not isinstance(item, (Element, Polynomial))


def _run_symbolically(node: Node, *operands: Array) -> Array | None:
    op = node.op
    if op in MOVEMENTS or (op in (ops.gather, ops.gather_elements) and _is_numeric(operands[1])):
        assert op.meaning is not None
        return np.asarray(op.meaning(*operands, **node.attributes), object)
    if op is ops.where and _is_numeric(operands[0]):
        return np.where(*operands).astype(object)
    if op is ops.cast and (node.inputs[0].dtype, node.output.dtype) == (np.int32, np.int64):
        return operands[0]
    if op in REDUCTIONS and node.output.size == 1 and node.output.dtype in (np.int32, np.int64):
        return _array([_applied(REDUCTIONS[op], operands[0].ravel().tolist())], node.output.shape)
    return _each_element(node, operands) if op.elementwise and len(operands) == len(node.inputs) else None


def _each_element(node: Node, operands: Sequence[Array]) -> Array:
    """Numbers go through the op's own meaning, so that a known size survives beside an unknown one."""
    columns = [array.ravel() for array in np.broadcast_arrays(*(operand.astype(object) for operand in operands))]
    function, rows = on_sizes(node), list(zip(*columns, strict=True))
    numeric = np.array([all(map(_is_number, row)) for row in rows], np.bool_)
    pairs = zip(numeric, rows, strict=True)
    results = _array((None if is_numeric else _applied(function, row) for is_numeric, row in pairs), (-1,))
    if numeric.any() and node.op.meaning:
        arrays = [column[numeric].astype(value.dtype) for column, value in zip(columns, node.inputs, strict=True)]
        results[numeric] = run_node(node, arrays)[0]
    return _array(results, node.output.shape)


def _applied(function: SizeFunction | None, entries: Sequence[Entry]) -> Dimension | None:
    if function is None or any(isinstance(entry, Element) for entry in entries):
        return None
    result = function(*entries)
    return result if result is not None and is_simple(result) else None


def _completed(value: Value, array: Array | None) -> Array | None:
    """The array with an `Element` in each gap, or as a numeric array if it holds nothing but numbers."""
    if _is_numeric(array):
        return array
    if not _is_small(value, LARGEST_SYMBOLIC) or (is_float(value.dtype) and not _is_small(value, LARGEST_RANK)):
        return None
    items = [None] * cast(int, value.size) if array is None else array.ravel().tolist()
    if all(map(_is_number, items)):
        return _array(items, value.shape, value.dtype)
    return _array((Element(value, index) if item is None else item for index, item in enumerate(items)), value.shape)
