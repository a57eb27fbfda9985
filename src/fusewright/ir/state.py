"""State: inputs that are fed, in each call, with an output of the call before.

Both ends of a pair are ordinary, so passes need not know of them. The pairs are in `metadata["state"]`, and the
input's default, if it has one, is the initial value.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Literal, TypeAlias

import numpy as np

from fusewright.errors import GraphError
from fusewright.ir.graph import Graph
from fusewright.ir.node import Value, topological_order
from fusewright.ir.types import STRING, Array, TensorType, Type

StateOption: TypeAlias = Mapping[str, str] | Literal["auto", False] | None


def state_pairs(graph: Graph) -> dict[str, str]:
    """For each input that is state, the output that feeds it. A pair that has lost an end is no longer one."""
    inputs = {value.name for value in graph.inputs}
    listed = graph.metadata.get("state", {})
    return {name: output for name, output in listed.items() if name in inputs and output in graph.outputs}


def can_feed(output: Type, input: Type) -> bool:
    """Whether a tensor of the first type may be one of the second."""
    if not isinstance(output, TensorType) or not isinstance(input, TensorType) or input.dtype == STRING:
        return False
    if (output.dtype, len(output.shape)) != (input.dtype, len(input.shape)):
        return False
    differences = (new - old for new, old in zip(output.shape, input.shape, strict=True) if isinstance(old, int))
    return not any(isinstance(difference, int) and difference for difference in differences)


def with_state(graph: Graph, pairs: Mapping[str, str]) -> Graph:
    """The graph with exactly these pairs of an input and the output that feeds it."""
    inputs = {value.name: value for value in graph.inputs}
    for name, output in pairs.items():
        if name not in inputs:
            raise GraphError(f"the state {name!r} is not among the model's inputs, which are {list(inputs)}")
        if not isinstance(output, str) or output not in graph.outputs:
            raise GraphError(f"the state {name!r} is fed by {output!r}, but the outputs are {list(graph.outputs)}")
        if not can_feed(given := graph.outputs[output].type, inputs[name].type):
            raise GraphError(f"the output {output!r} ({given}) cannot feed the state {name!r} ({inputs[name].type})")
    metadata = {key: item for key, item in graph.metadata.items() if key != "state"}
    return graph.replace(metadata={**metadata, "state": dict(pairs)} if pairs else metadata)


def state_updates(graph: Graph, wanted: Iterable[Value], cut: Iterable[Value] = ()) -> dict[str, Value]:
    """The outputs that feed the state on which `wanted` depend, in this call or a later one, short of `cut`."""
    pairs, updates, stops = state_pairs(graph), dict[str, Value](), set(cut)
    roots = list(wanted) if pairs else []
    while roots:
        nodes = topological_order(roots, stops.__contains__, graph.sizes.get)
        read = {*roots, *(value for node in nodes for value in node.operands)}
        sizes = {symbol.dimension for node in nodes for symbol in node.symbols}
        needed = [
            pairs[value.name]
            for value in graph.inputs
            if value.name in pairs and (value in read or not sizes.isdisjoint(_lengthened_sizes(graph, value)))
        ]
        roots = [graph.outputs[name] for name in needed if name not in updates]
        updates |= {name: graph.outputs[name] for name in needed}
    return updates


def _lengthened_sizes(graph: Graph, state: Value) -> list[object]:
    update = graph.outputs[graph.metadata["state"][state.name]]
    return [old for old, new in zip(state.shape, update.shape, strict=True) if old != new]


def initial_value(graph: Graph, state: Value) -> Array:
    """Where state of a fixed shape starts."""
    if state.name in graph.defaults:
        return np.asarray(graph.defaults[state.name])
    sizes = [size for size in state.shape if isinstance(size, int)]
    if len(sizes) < state.rank:
        raise GraphError(f"the state {state.name!r} ({state.type}) has open sizes; fix them with shapes=")
    return np.zeros(sizes, state.dtype)
