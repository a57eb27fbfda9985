"""Restates a graph's inputs and outputs as the plain arrays that a C caller passes."""

from __future__ import annotations

from fusewright import ops
from fusewright.ir import Graph, rebuild, specialise
from fusewright.ir.dimensions import as_symbol
from fusewright.ir.state import state_pairs


def with_defaults_fixed(graph: Graph) -> Graph:
    """C has no optional arguments, so an input that has a default becomes that constant. State keeps its start."""
    state = state_pairs(graph)
    fixed = {
        value: ops.constant(graph.defaults[value.name])
        for value in graph.inputs
        if value.name in graph.defaults and value.name not in state
    }
    if not fixed:
        return graph
    sizes = {
        symbol: size
        for value, constant in fixed.items()
        for declared, size in zip(value.shape, constant.shape, strict=True)
        if (symbol := as_symbol(declared))
    }
    if sizes:
        return with_defaults_fixed(specialise(graph, sizes))
    inputs = [value for value in graph.inputs if value not in fixed]
    defaults = {name: array for name, array in graph.defaults.items() if name in state}
    return rebuild(graph, lambda node, operands: None, fixed, inputs=inputs, defaults=defaults)
