"""Constants that a loop or a branch captures go into its bodies, where weights can be packed at compile time.

Tracing leaves a constant inside the body that reads it. These are the values that folding has made constant since.
"""

from __future__ import annotations

from collections.abc import Sequence

from fusewright import ops
from fusewright.ir import Graph, Node, Value, rebuild, subgraphs


def inline_captured_constants(node: Node, *inputs: Value) -> Sequence[Value] | None:
    bodies = subgraphs(node)
    count = len(inputs) - (2 + node.attributes["carried"] if node.op is ops.loop else 1)
    places = [  # Counted from the end, where both the node and its bodies list what is captured.
        place
        for place in range(-count, 0)
        if inputs[place].constant is not None
        and not any(body.sizes_from(body.inputs[place]) for body in bodies.values())
    ]
    if not places:
        return None

    def others(values: Sequence[Value]) -> list[Value]:
        return [value for place, value in enumerate(values, -len(values)) if place not in places]

    def with_constants(body: Graph) -> Graph:
        given = {body.inputs[place]: inputs[place] for place in places}
        return rebuild(body, lambda *_: None, given, inputs=others(body.inputs))

    return node.with_inputs(others(inputs), **{name: with_constants(body) for name, body in bodies.items()}).outputs
