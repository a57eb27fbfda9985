"""What small tensors hold, worked out while importing, so that arithmetic on shapes leaves no nodes behind."""

from __future__ import annotations

import operator
from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError, InputError, UnsupportedError
from fusewright.evaluate import run_node
from fusewright.ir import (
    STRING,
    Array,
    Dimension,
    Node,
    Op,
    Polynomial,
    TensorType,
    Value,
    is_integer,
    topological_order,
)
from fusewright.ir.dimensions import at_most, bounds, maximum, minimum, product

LARGEST_TRACKED = 256
SIZE_DTYPES = (np.dtype(np.int64), np.dtype(np.int32), np.dtype(np.bool_))


@dataclass(frozen=True)
class Element:
    """An element that is known only at run time, by its place in the flattened `value`."""

    value: Value
    index: int


def is_less(a: Dimension, b: Dimension) -> Dimension:
    """1 or 0."""
    return 1 if at_most(a + 1, b) else 0 if at_most(b, a) else minimum(maximum(b - a, 0), 1)


def is_equal(a: Dimension, b: Dimension) -> Dimension:
    """1 or 0."""
    return 1 - is_less(a, b) - is_less(b, a)


def _divide(a: Dimension, b: Dimension) -> Dimension | None:
    if not isinstance(b, int):
        quotient = a // b
        return quotient if quotient * b == a else None
    if b <= 0:
        return None
    return a // b if at_most(0, a) else maximum(a, 0) // b - maximum(-a, 0) // b


def _remainder(a: Dimension, b: Dimension) -> Dimension | None:
    quotient = _divide(a, b)
    return None if quotient is None else a - quotient * b


ARITHMETIC: dict[Op, Callable[..., Any]] = {
    ops.add: operator.add,
    ops.subtract: operator.sub,
    ops.multiply: operator.mul,
    ops.divide: _divide,
    ops.remainder: _remainder,
    ops.modulo: lambda a, b: a % b if at_most(1, b) else None,
    ops.negative: operator.neg,
    ops.absolute: lambda a: maximum(a, -a),
    ops.minimum: minimum,
    ops.maximum: maximum,
    ops.equal: is_equal,
    ops.less: is_less,
    ops.less_equal: lambda a, b: 1 - is_less(b, a),
    ops.where: lambda flag, a, b: b + flag * (a - b),
}
LOGIC: dict[Op, Callable[..., Any]] = {
    ops.bitwise_not: lambda a: 1 - a,
    ops.bitwise_and: minimum,
    ops.bitwise_or: maximum,
}
REDUCTIONS: dict[Op, Callable[..., Any]] = {ops.reduce_sum: sum, ops.reduce_product: product}
MOVEMENTS = (ops.reshape, ops.assume_shape, ops.transpose, ops.broadcast_to, ops.slice, ops.concatenate)


def _is_small(value: Value) -> bool:
    if not isinstance(value.type, TensorType) or value.dtype == STRING:
        return False
    return all(isinstance(size, int) for size in value.shape) and value.size <= LARGEST_TRACKED  # type: ignore[operator]


def _objects(items: Any, shape: Any) -> Array:
    return np.array(list(items), object).reshape(shape)


def _is_plain(content: Array | None) -> bool:
    return content is not None and content.dtype != object


def _is_tame(size: Any) -> bool:
    """Whether a size is simple, and so far from overflow that the machine's integers would agree with Python's."""
    if not isinstance(size, Polynomial):
        return size is not None and abs(size) < 2**63
    return len(size.terms) <= 32 and all(len(term) <= 8 and abs(factor) < 2**32 for term, factor in size.terms.items())


class Contents:
    """The content of a tensor is a plain array, or an object array of integers, polynomials and `Element`s."""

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
            return [_objects(node.attributes["values"], node.output.shape)]
        if node.symbols or not node.op.pure or "types" in node.attributes or not all(map(_is_small, node.outputs)):
            return None
        operands = [self._settled(value) for value in node.operands]
        if any(operand is None for operand in operands):
            return None
        try:
            if all(map(_is_plain, operands)):
                return run_node(node, [value and self._settled(value) for value in node.inputs])
            return [_symbolically(node, *operands)] if all(map(_is_small, node.operands)) else None  # type: ignore[arg-type]
        except InputError:  # The failure belongs to the run, which may never reach this node.
            return None


def _symbolically(node: Node, *operands: Array) -> Array | None:
    op, shape = node.op, node.output.shape
    if any(value.dtype not in SIZE_DTYPES for value in (*node.operands, node.output)):
        return None
    if op in MOVEMENTS or (op in (ops.gather, ops.gather_elements) and _is_plain(operands[1])):
        assert op.meaning is not None
        return np.asarray(op.meaning(*operands, **node.attributes), object)
    if op is ops.where and _is_plain(operands[0]):
        return np.where(*operands).astype(object)
    if op is ops.cast and node.output.dtype == np.int64:
        return operands[0]
    if op in REDUCTIONS and node.output.size == 1:
        items = operands[0].ravel().tolist()
        total = None if any(isinstance(item, Element) for item in items) else REDUCTIONS[op](items)
        return _objects([total if _is_tame(total) else None], shape)
    function = ARITHMETIC.get(op) or (LOGIC.get(op) if node.output.dtype == np.bool_ else None)
    if op is ops.cast:
        function = _as_flag if node.output.dtype == np.bool_ else _as_int32
    if function is None:
        return None
    results = []
    for items in np.broadcast(*(operand.astype(object) for operand in operands)):
        result = None if any(isinstance(item, Element) for item in items) else function(*items)
        results.append(result if _is_tame(result) else None)
    return _objects(results, shape)


def _as_flag(size: Dimension) -> Dimension:
    return 1 - is_equal(size, 0)


def _as_int32(size: Dimension) -> Dimension | None:
    """A polynomial is taken to fit, since the exporter that narrowed it relied on that."""
    return size if isinstance(size, Polynomial) or max(map(abs, bounds(size))) < 2**31 else None


def _completed(value: Value, content: Array | None) -> Array | None:
    """The content with an `Element` in each gap, or as a plain array if it holds nothing but integers."""
    if _is_plain(content):
        return content
    if not _is_small(value) or not (is_integer(value.dtype) or value.dtype == np.bool_):
        return None
    items = [None] * value.size if content is None else content.ravel().tolist()  # type: ignore[operator]
    if all(isinstance(item, (int, np.integer)) for item in items):
        return np.array(items, np.int64).astype(value.dtype).reshape(value.shape)  # type: ignore[arg-type]
    return _objects((Element(value, index) if item is None else item for index, item in enumerate(items)), value.shape)


def scalar(item: Dimension | Element) -> Value:
    """An int64 scalar that holds the item."""
    if not isinstance(item, Element):
        return ops.as_value(item, np.int64)
    value = item.value
    if value.size != 1:
        value = ops.slice_axis(ops.reshape(value, shape=[value.size]), 0, item.index, item.index + 1)
    return ops.as_dtype(ops.reshape(value, shape=()) if value.rank else value, np.int64)
