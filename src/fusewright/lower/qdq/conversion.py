"""Turns the float ops between `dequantize` and `quantize` into integer ones.

The graph is walked once. Beside each float value goes what is known of it as integers: a `Scaled`, or a table
if it is a function of one 8-bit tensor. A `quantize` of such a value is built from the integers alone, and the
float nodes that it read then have no users. Whatever cannot be done faithfully stays in floats.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from fusewright import ops
from fusewright.evaluate import run_node
from fusewright.ir import Array, Graph, Node, Value, map_subgraphs, rebuild, subgraphs
from fusewright.lower.qdq.rules import CONVOLUTIONS, RULES
from fusewright.lower.qdq.scaled_integers import NeedsFloats, Scaled, need, requantized
from fusewright.lower.ranges import Range, find_ranges
from fusewright.ops.fixed_point import every_byte, look_up
from fusewright.ops.quantisation import Quantisation

CODE_DTYPES = (np.int8, np.uint8, np.int16, np.uint16)
VIEWS = (ops.reshape, ops.transpose, ops.broadcast_to)


def integer_arithmetic(graph: Graph) -> Graph:
    """The graph with its quantised layers in integers. Halves still round to even."""
    if not any(node.op is ops.dequantize or subgraphs(node) for node in graph.nodes):
        return graph
    tracker = _Tracker()
    reads_sums = any(node.op is ops.dequantize and _are_sums(node.inputs[0]) for node in graph.nodes)
    ranges = find_ranges(graph) if reads_sums else {}

    def convert(node: Node, inputs: list[Value]) -> Sequence[Value]:
        if node.op is ops.dequantize and node.inputs[0] in ranges:
            tracker.ranges[inputs[0]] = ranges[node.inputs[0]]
        return tracker.visit(map_subgraphs(node, inputs, integer_arithmetic))

    return rebuild(graph, convert)


def _are_sums(codes: Value) -> bool:
    return codes.dtype == np.int32 and codes.constant is None


class _Tracker:
    def __init__(self) -> None:
        self.arrays: dict[Value, Array] = {}
        self.scaled: dict[Value, Scaled] = {}
        self.tables: dict[Value, tuple[Value, Array]] = {}
        """For a function of one 8-bit tensor: that tensor, and the result for each of its values."""
        self.ranges: dict[Value, Range] = {}
        """For the int32 sums that the graph itself computes, as ONNX's QLinear ops do."""

    def visit(self, node: Node) -> Sequence[Value]:
        if node.op is ops.constant_op or (node.op in VIEWS and node.inputs[0] in self.arrays and not node.symbols):
            (self.arrays[node.output],) = run_node(node, [self.arrays[value] for value in node.inputs])
            return node.outputs
        with suppress(NeedsFloats):
            if node.op is ops.quantize:
                return [self._quantised(node)]
            if node.op is ops.dequantize:
                self._dequantised(node)
            elif node.op in CONVOLUTIONS and node.inputs[2] and all(value in self.scaled for value in node.inputs[:2]):
                return self._conv_then_bias(node)
            elif node.op in (ops.argmax, ops.argmin):
                return self._position(node)
            elif any(value in self.scaled or value in self.tables for value in node.inputs):
                self._tabulate(node)
                return [self._on_integers(node)]
        return node.outputs

    def _quantisation(self, node: Node) -> Quantisation:
        known = [ops.constant(self.arrays[value]) if value in self.arrays else value for value in node.inputs[1:]]
        found = Quantisation.of(node.with_inputs([node.inputs[0], *known]))
        if found is None or found.scale.dtype != np.float32 or not found.scale.size:
            raise NeedsFloats
        need(np.all((found.scale > 0) & np.isfinite(found.scale)))
        return found

    def _dequantised(self, node: Node) -> None:
        codes, quantisation = node.inputs[0], self._quantisation(node)
        need(codes.dtype == quantisation.dtype and codes.dtype in (*CODE_DTYPES, np.int32))
        codes = ops.constant(self.arrays[codes]) if codes in self.arrays else codes
        x = self.scaled[node.output] = Scaled.read(codes, quantisation, self.ranges.get(codes))
        if x.per_tensor and x.is_bytes and codes.constant is None:
            self.tables[node.output] = codes, quantisation.decode(every_byte(codes.dtype))

    def _tabulate(self, node: Node) -> None:
        sources = {self.tables[value][0] for value in node.inputs if value in self.tables}
        others = [value for value in node.operands if value not in self.tables]
        scalars = all(value in self.arrays and value.size == 1 for value in others)
        if node.op.elementwise and len(sources) == 1 and scalars and not node.symbols:
            (source,) = sources
            if source.shape == node.output.shape:
                columns = [
                    self.tables[item][1] if item in self.tables else self.arrays.get(item) for item in node.inputs
                ]
                flat = node.with_inputs([None if array is None else ops.constant(array.ravel()) for array in columns])
                self.tables[node.output] = source, run_node(flat, [item and item.constant for item in flat.inputs])[0]

    def _on_integers(self, node: Node) -> Value:
        need(node.op in RULES and any(value in self.scaled for value in node.inputs))
        x = RULES[node.op](node, *(self.scaled.get(value) or self.arrays.get(value) for value in node.inputs))
        need(x.codes.shape == node.output.shape)
        # Float users of a product read the integer sums, so that it is never computed in floats as well.
        is_product = node.op in (*CONVOLUTIONS, ops.matmul)
        is_bias = node.op is ops.add and not x.error and any(value.op is ops.dequantize for value in node.inputs)
        result = x.real() if is_product or is_bias else node.output
        self.scaled[result] = x
        if node.output in self.tables:
            self.tables[result] = self.tables[node.output]
        return result

    def _conv_then_bias(self, node: Node) -> Sequence[Value]:
        total = self._on_integers(node.with_inputs([*node.inputs[:2], None]))
        column = ops.along_axis(node.inputs[2], 1, total.rank)
        assert column.node
        return self.visit((total + self.visit(column.node)[0]).node)

    def _position(self, node: Node) -> Sequence[Value]:
        x = self.scaled.get(node.inputs[0])
        return node.with_inputs([x.unclipped().codes]).outputs if x and x.per_tensor and x.is_bytes else node.outputs

    def _quantised(self, node: Node) -> Value:
        x, target = node.inputs[0], self._quantisation(node)
        need(target.dtype in CODE_DTYPES and target.per_tensor)
        if x.node and x.op is ops.concatenate:
            return x.node.with_inputs([self._codes(part, target) for part in x.node.inputs]).output
        return self._codes(x, target)

    def _codes(self, x: Value, target: Quantisation) -> Value:
        with suppress(NeedsFloats):
            need(x in self.scaled)
            return requantized(self.scaled[x], target)
        if x not in self.tables:
            return target.quantize(x)
        source, reals = self.tables[x]
        table = ops.quantize(reals, target.scale, target.zero_point).node
        return look_up(run_node(table, [reals, target.scale, target.zero_point])[0], source)
