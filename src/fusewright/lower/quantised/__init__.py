"""Quantised ops, restated as the ops that have kernels.

A lowering here may return None, which leaves the node to the general ones.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fusewright import ops
from fusewright.ir import Graph, Op, rebuild
from fusewright.kernels.machine import Machine
from fusewright.lower.quantised import products, windows

LOWERINGS: dict[Op, Callable[..., Any]] = {
    ops.dynamic_quantize: products.lower_dynamic_quantize,
    ops.integer_matmul: products.lower_integer_matmul,
    ops.packed_matmul: products.lower_packed_matmul,
    ops.integer_conv: windows.lower_integer_conv,
}


def lower_quantised(graph: Graph, machine: Machine) -> Graph:
    if machine.lanes == 1 or not any(node.op in LOWERINGS for node in graph.nodes):
        return graph
    return rebuild(
        graph, lambda node, inputs: LOWERINGS[node.op](machine, node, *inputs) if node.op in LOWERINGS else None
    )
