"""What small tensors hold, worked out while importing, so that arithmetic on shapes leaves no nodes behind."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError, InputError, UnsupportedError
from fusewright.evaluate import run_node
from fusewright.frontends.onnx_import.size_arithmetic import REDUCTIONS, SIZE_DTYPES, is_tame, on_sizes
from fusewright.ir import (
    STRING,
    Array,
    Dimension,
    Node,
    Polynomial,
    TensorType,
    Value,
    is_float,
    is_integer,
    topological_order,
)
from fusewright.ir.types import LARGEST_RANK

LARGEST_TRACKED = 256
MOVEMENTS = (ops.reshape, ops.assume_shape, ops.transpose, ops.broadcast_to, ops.slice, ops.concatenate)


@dataclass(frozen=True)
class Element:
    """An element that is known only at run time, by its place in the flattened `value`."""

    value: Value
    index: int


def _count(value: Value) -> int:
    return cast(int, value.size)


def _is_small(value: Value) -> bool:
    if not isinstance(value.type, TensorType) or value.dtype == STRING:
        return False
    return all(isinstance(size, int) for size in value.shape) and _count(value) <= LARGEST_TRACKED


def _array(items: Any, shape: Any, dtype: Any = object) -> Array:
    return np.array(list(items), dtype).reshape(shape)


def _is_plain(content: Array | None) -> bool:
    return content is not None and content.dtype != object


class Contents:
    """The content of a tensor is a plain array, or an object array of numbers, polynomials and `Element`s."""

    def __init__(self, parent: Contents | None = None) -> None:
        self._known: dict[Value, Array | None] = parent._known if parent else {}
        # A size that a subgraph takes from data must not be seen outside it.
        self._symbols: ChainMap[tuple[Element, bool], Dimension] = parent._symbols.new_child() if parent else ChainMap()

    def constant(self, value: Value) -> Array | None:
        if value.constant is not None:
            return value.constant
        content = self._content(value)
        return content if _is_plain(content) else None

    def dimensions(self, value: Value) -> list[Dimension] | None:
        """The elements of an integer tensor, if they follow from shapes alone."""
        content = self._content(value)
        if content is None or value.dtype not in SIZE_DTYPES or any(isinstance(item, Element) for item in content.flat):
            return None
        return [item if isinstance(item, Polynomial) else int(item) for item in content.flat]

    def elements(self, value: Value) -> list[Dimension | Element]:
        if not is_integer(value.dtype):
            raise GraphError(f"expected integers, got {value.type}")
        if (content := self._content(value)) is None:
            raise UnsupportedError(f"a list of sizes needs a fixed and small length, but this one is {value.type}")
        return content.ravel().tolist()

    def sizes(self, value: Value, signed: bool) -> list[Dimension]:
        return [self.size(item, signed) for item in self.elements(value)]

    def size(self, item: Dimension | Element, signed: bool) -> Dimension:
        if not isinstance(item, Element):
            return item
        if (item, signed) not in self._symbols:
            self._symbols[item, signed] = ops.as_size(scalar(item), signed=signed)
        return self._symbols[item, signed]

    def folded(self, value: Value) -> Value:
        """A tensor of sizes as one node, if its content is known. Anything else comes back unchanged."""
        if value.op in (ops.constant_op, ops.dimensions) or not _is_small(value) or value.dtype not in SIZE_DTYPES:
            return value
        if (array := self.constant(value)) is not None:
            return ops.constant(array)
        if value.dtype == np.int64 and (sizes := self.dimensions(value)) is not None:
            return ops.dimensions(values=sizes, shape=value.shape)
        return value

    def _content(self, value: Value) -> Array | None:
        def is_settled(item: Value) -> bool:
            return item in self._known or item.constant is not None or not _is_small(item)

        for node in topological_order([value], is_settled, lambda symbol: None):
            results = self._evaluate(node) or [None] * len(node.outputs)
            self._known.update(zip(node.outputs, map(_completed, node.outputs, results), strict=True))
        return self._settled(value)

    def _settled(self, value: Value) -> Array | None:
        if value.constant is not None:
            return None if value.dtype == STRING else value.constant
        return self._known[value] if value in self._known else _completed(value, None)

    def _evaluate(self, node: Node) -> list[Any] | None:
        if node.op is ops.dimensions:
            return [_array(node.attributes["values"], node.output.shape)]
        if node.symbols or not node.op.pure or "types" in node.attributes or not all(map(_is_small, node.outputs)):
            return None
        operands: list[Any] = [self._settled(value) for value in node.operands]
        if any(operand is None for operand in operands):
            return None
        try:
            if all(map(_is_plain, operands)):
                return run_node(node, [value and self._settled(value) for value in node.inputs])
            if len(node.outputs) == 1 and all(map(_is_small, node.operands)):
                return [_symbolically(node, *operands)]
            return None
        except InputError:  # The failure belongs to the run, which may never reach this node.
            return None


def _symbolically(node: Node, *operands: Array) -> Array | None:
    op = node.op
    if op in MOVEMENTS or (op in (ops.gather, ops.gather_elements) and _is_plain(operands[1])):
        assert op.meaning is not None
        return np.asarray(op.meaning(*operands, **node.attributes), object)
    if op is ops.where and _is_plain(operands[0]):
        return np.where(*operands).astype(object)
    if op is ops.cast and (node.inputs[0].dtype, node.output.dtype) == (np.int32, np.int64):
        return operands[0]
    if op in REDUCTIONS and node.output.size == 1 and node.output.dtype == np.int64:
        return _array([_applied(lambda *items: REDUCTIONS[op](items), operands[0].ravel().tolist())], node.output.shape)
    return _each_element(node, operands) if op.elementwise and len(operands) == len(node.inputs) else None


def _each_element(node: Node, operands: Sequence[Array]) -> Array:
    """Numbers go through the op's own meaning, so that a known size survives beside an unknown one."""
    columns = [array.ravel() for array in np.broadcast_arrays(*(operand.astype(object) for operand in operands))]
    function, rows = on_sizes(node), list(zip(*columns, strict=True))
    plain = np.array([all(map(_is_number, row)) for row in rows], np.bool_)
    results = _array((None if known else _applied(function, row) for known, row in zip(plain, rows, strict=True)), -1)
    if plain.any() and node.op.meaning:
        arrays = [column[plain].astype(value.dtype) for column, value in zip(columns, node.inputs, strict=True)]
        results[plain] = run_node(node, arrays)[0]
    return _array(results, node.output.shape)


def _applied(function: Callable[..., Any] | None, items: Sequence[Any]) -> Dimension | None:
    if function is None or any(isinstance(item, Element) for item in items):
        return None
    return result if is_tame(result := function(*items)) else None


def _is_number(item: Any) -> bool:
    return item is not None and not isinstance(item, (Element, Polynomial))


def _completed(value: Value, content: Array | None) -> Array | None:
    """The content with an `Element` in each gap, or as a plain array if it holds nothing but numbers."""
    if _is_plain(content):
        return content
    if not _is_small(value) or (is_float(value.dtype) and _count(value) > LARGEST_RANK):
        return None
    items = [None] * _count(value) if content is None else content.ravel().tolist()
    if all(map(_is_number, items)):
        return _array(items, value.shape, value.dtype)
    return _array((Element(value, index) if item is None else item for index, item in enumerate(items)), value.shape)


def scalar(item: Dimension | Element) -> Value:
    """An int64 scalar that holds the item."""
    if not isinstance(item, Element):
        return ops.as_value(item, np.int64)
    value = item.value
    if value.size != 1:
        value = ops.slice_axis(ops.reshape(value, shape=[value.size]), 0, item.index, item.index + 1)
    return ops.as_dtype(ops.reshape(value, shape=()) if value.rank else value, np.int64)
