"""Arranges a graph's inputs and outputs as a session passes them."""

from __future__ import annotations

import numpy as np

from fusewright.ir import Graph, TensorType, Value
from fusewright.ir.state import state_pairs
from fusewright.targets.state.appending import Appending
from fusewright.targets.state.growth import describe_states
from fusewright.targets.state.plan import CACHE_FLAG, Cache, StatePlan


def _is_flag(value: Value) -> bool:
    return value.name == CACHE_FLAG and value.type in (TensorType(np.bool_, ()), TensorType(np.bool_, (1,)))


def plan_state(graph: Graph, in_place: bool) -> Graph:
    """The graph to compile, with a `StatePlan` in its metadata. Without `in_place`, all state is just fed back."""
    pairs = state_pairs(graph)
    if not pairs:
        return graph
    updates = {value: graph.outputs[pairs[value.name]] for value in graph.inputs if value.name in pairs}
    flags = [value for value in graph.inputs if _is_flag(value) and value not in updates]
    inputs = [value for value in graph.inputs if value not in updates and value not in flags]
    states = describe_states(graph, updates, inputs, merged=bool(flags))
    outputs = {name: value.type for name, value in graph.outputs.items() if name not in pairs.values()}
    # An output may feed several states, so each update gets a name of its own.
    labels = {state.name: f"{state.name} (update)" for state in states}
    results = {name: graph.outputs[name] for name in outputs}
    results |= {labels[state.name]: update for state, update in updates.items()}
    compiled, caches = graph.replace(inputs=[*inputs, *flags, *updates], outputs=results), []
    if in_place and (appending := Appending(compiled, labels, states)).groups:
        compiled, placements = appending.restated()
        results, places = dict(compiled.outputs), {name: place for place, name in enumerate(labels)}
        for ((axis, *_), names), placement in zip(appending.groups.items(), placements, strict=True):
            caches.append(
                Cache(tuple(places[name] for name in names), axis, len(results) - len(outputs) if placement else None)
            )
            results |= {f"{names[0]} (placement)": placement} if placement else {}
    plan = StatePlan(
        {value.name: value.type for value in inputs},
        outputs,
        graph.defaults,
        tuple(states),
        tuple(caches),
        flags[0].shape if flags else None,
    )
    return compiled.replace(outputs=results, defaults={}, metadata={**graph.metadata, "state_plan": plan})
