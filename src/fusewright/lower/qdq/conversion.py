"""Turns the float ops between `dequantize` and `quantize` into integer ones.

The graph is walked once. Beside each float value goes what is known of it as integers: a `Scaled`, or a table
if it is a function of one 8-bit tensor. A `quantize` of such a value is built from the integers alone, and the
float nodes that it read then have no users. Whatever cannot be done faithfully stays in floats.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.evaluate import run_node
from fusewright.ir import Array, Graph, Node, Value, map_subgraphs, rebuild, subgraphs
from fusewright.lower.qdq.rules import CONVOLUTIONS, RULES
from fusewright.lower.qdq.scaled_integers import Grid, NeedsFloats, Scaled, compact, need, stored
from fusewright.ops.fixed_point import every_byte, look_up

STEP_DTYPES = (np.int8, np.uint8, np.int16, np.uint16)
VIEWS = (ops.reshape, ops.transpose, ops.broadcast_to)


def integer_arithmetic(graph: Graph) -> Graph:
    """The graph with its quantised layers in integers. Halves still round to even."""
    if not any(node.op is ops.dequantize or subgraphs(node) for node in graph.nodes):
        return graph
    tracker = _Tracker()
    return rebuild(graph, lambda node, inputs: tracker.visit(map_subgraphs(node, inputs, integer_arithmetic)))


class _Tracker:
    def __init__(self) -> None:
        self.arrays: dict[Any, Array] = {}
        self.scaled: dict[Any, Scaled] = {}
        self.tables: dict[Any, tuple[Value, Array]] = {}
        """For a function of one 8-bit tensor: that tensor, and the result for each of its values."""

    def visit(self, node: Node) -> Sequence[Value]:
        if node.op is ops.constant_op or (node.op in VIEWS and node.inputs[0] in self.arrays and not node.symbols):
            (self.arrays[node.output],) = run_node(node, [self.arrays[value] for value in node.inputs])
            return node.outputs
        with suppress(NeedsFloats):
            if node.op is ops.quantize:
                return [self._quantised(*node.inputs)]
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

    def _grid(self, scale: Value, zero_point: Value | None) -> Grid:
        need(scale in self.arrays and scale.dtype == np.float32 and (zero_point is None or zero_point in self.arrays))
        need(scale.size != 0 and np.all((self.arrays[scale] > 0) & np.isfinite(self.arrays[scale])))
        return Grid(compact(self.arrays[scale]), compact(self.arrays.get(zero_point, 0)))

    def _dequantised(self, node: Node) -> None:
        steps, grid = node.inputs[0], self._grid(*node.inputs[1:])
        need(steps.shape == node.output.shape and steps.dtype in (*STEP_DTYPES, np.int32))
        steps = ops.constant(self.arrays[steps]) if steps in self.arrays else steps
        x = self.scaled[node.output] = Scaled.on(grid, steps)
        if x.uniform and x.is_bytes and steps.constant is None:
            self.tables[node.output] = steps, (every_byte(steps.dtype) - x.zero).astype(np.float32) * grid.scale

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
        need(x.steps.shape == node.output.shape)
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
        column: Any = ops.along_axis(node.inputs[2], 1, total.rank)
        return self.visit((total + self.visit(column.node)[0]).node)

    def _position(self, node: Node) -> Sequence[Value]:
        x = self.scaled.get(node.inputs[0])
        return node.with_inputs([x.unclipped().steps]).outputs if x and x.uniform and x.is_bytes else node.outputs

    def _quantised(self, x: Value, scale: Value, zero_point: Value) -> Value:
        grid = self._grid(scale, zero_point)
        need(zero_point.dtype in STEP_DTYPES and not grid.scale.ndim and not grid.zero_point.ndim)
        need(max(scale.rank, zero_point.rank) <= x.rank and scale.size == zero_point.size == 1)
        if x.node and x.op is ops.concatenate:
            return x.node.with_inputs([self._stored(part, grid) for part in x.node.inputs]).output
        return self._stored(x, grid)

    def _stored(self, x: Value, grid: Grid) -> Value:
        with suppress(NeedsFloats):
            need(x in self.scaled)
            return stored(self.scaled[x], grid)
        if x not in self.tables:
            return ops.quantize(x, grid.scale, grid.zero_point)
        source, reals = self.tables[x]
        table = ops.quantize(reals, grid.scale, grid.zero_point).node
        return look_up(run_node(table, [reals, grid.scale, grid.zero_point])[0], source)
