"""Restates a graph's inputs and outputs as the plain arrays that a C caller passes."""

from __future__ import annotations

from fusewright import ops
from fusewright.ir import Graph, rebuild, specialise
from fusewright.ir.dimensions import as_symbol
from fusewright.ir.state import state_pairs
from fusewright.targets.cpu.export.header import Labels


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


def without_labels(graph: Graph) -> tuple[Graph, dict[str, Labels]]:
    """An output that only attaches a classifier's labels to numbers becomes those numbers, and a table of labels."""
    outputs = dict(graph.outputs)
    labels: dict[str, Labels] = {}
    for name, value in graph.outputs.items():
        node = value.node
        is_simple = node and node.op is ops.opaque and len(node.operands) == len(node.outputs) == 1
        if node and is_simple and (classes := getattr(node.attributes["run"], "labels", None)) is not None:
            outputs[name], labels[name] = node.operands[0], list(classes)
    return graph.replace(outputs=outputs), labels
