"""Quantised ops, restated as the ops that have kernels.

A lowering here may return None, which leaves the node to the general ones.
"""

from __future__ import annotations

from collections.abc import Sequence

from fusewright import ops
from fusewright.ir import Graph, Node, Op, Value, rebuild
from fusewright.lower.passes import Lowering
from fusewright.lower.quantised import blockwise, elements, products, windows
from fusewright.lower.ranges import find_ranges
from fusewright.machine import Machine

LOWERINGS: dict[Op, Lowering] = {
    ops.integer_matmul: products.lower_integer_matmul,
    ops.packed_matmul: products.lower_packed_matmul,
    ops.block_matmul: blockwise.lower_block_matmul,
    ops.gather: elements.lower_look_up,
    ops.integer_conv: windows.lower_integer_conv,
}


def lower_quantised(graph: Graph, machine: Machine) -> Graph:
    if machine.lanes == 1:
        return graph
    ranges = find_ranges(graph) if any(node.attributes.get("rounding") == "exact" for node in graph.nodes) else {}

    def lower(node: Node, inputs: list[Value]) -> Sequence[Value] | Value | None:
        if node.op is ops.cast:
            return elements.lower_requantize(machine, ranges, node, *inputs)
        if node.op is ops.max_pool:
            return elements.pool_before_rescaling(graph, node, *inputs)
        if node.op is ops.dynamic_quantize:
            return products.lower_dynamic_quantize(machine, graph, node, *inputs)
        return LOWERINGS[node.op](machine, node, *inputs) if node.op in LOWERINGS else None

    return rebuild(graph, lower)
