"""What a node costs: its arithmetic, and the bytes that it reads and writes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from fusewright import ops
from fusewright.ir import Dimension, Node, Symbol, TensorType, Value, subgraphs, topological_order
from fusewright.ir.dimensions import product, substitute, symbols_of
from fusewright.ops.reductions import COMBINERS


def evaluated(size: Dimension, sizes: Mapping[Symbol, int]) -> int:
    """A size as a number. What depends on data counts as 1."""
    return max(substitute(size, {symbol: sizes.get(symbol, 1) for symbol in symbols_of(size)}), 0)


def bytes_of(values: Iterable[Value], sizes: Mapping[Symbol, int]) -> int:
    return sum(evaluated(value.type.bytes, sizes) for value in values if isinstance(value.type, TensorType))


def operations(node: Node, sizes: Mapping[Symbol, int]) -> int:
    """A multiply-add counts as two, an elementwise op as one an element, and moving data as none."""
    op, attributes = node.op, node.attributes
    if bodies := subgraphs(node).values():
        once = max(sum(operations(inner, sizes) for inner in body.nodes) for body in bodies)
        return once * (_iterations(node, sizes) if op is ops.loop else 1)
    count: Dimension = 0
    if op.elementwise:
        count = node.output.size
    elif op is ops.matmul:
        count = 2 * node.output.size * node.inputs[0].shape[-1]
    elif op is ops.conv:
        count = 2 * node.output.size * product(node.inputs[1].shape[1:])
    elif op is ops.conv_transpose:
        count = 2 * node.inputs[0].size * product(node.inputs[1].shape[1:])
    elif op in (ops.max_pool, ops.sum_pool):
        count = node.output.size * product(attributes["window"])
    elif op in COMBINERS or op in (ops.argmax, ops.argmin, ops.cumulative):
        count = node.inputs[0].size
    elif op.definition:
        parameters = [value and Value(value.type) for value in node.inputs]
        # Unpacking or rearranging a weight is no part of a run.
        varying = {new for old, new in zip(node.inputs, parameters, strict=True) if old and old.constant is None}
        for inner in topological_order(op.expand(node, parameters)):
            if not varying.isdisjoint(inner.operands):
                varying.update(inner.outputs)
                count += operations(inner, sizes)
    return evaluated(count, sizes)


def _iterations(loop: Node, sizes: Mapping[Symbol, int]) -> int:
    """The loop's limit if the shapes decide it, else 1."""
    limit = loop.inputs[0]
    if limit.op is ops.dimensions:
        return evaluated(limit.node.attributes["values"][0], sizes)
    return int(limit.constant) if limit.constant is not None and 0 <= limit.constant < 2**31 else 1


def bytes_moved(nodes: Iterable[Node], sizes: Mapping[Symbol, int]) -> int:
    """The bytes that these nodes, taken as one, read from outside and leave as results."""
    nodes = list(nodes)
    made = {value for node in nodes for value in node.outputs}
    read = {value for node in nodes for value in node.operands}
    # A gather touches only the rows that it returns.
    tables = {node.inputs[0]: node.output for node in nodes if node.op is ops.gather}
    return bytes_of([*(tables.get(value, value) for value in read - made), *(made - read)], sizes)
