"""State that a loop passes on unchanged becomes a captured value, which no iteration copies."""

from __future__ import annotations

from fusewright import ops
from fusewright.ir import Node, Value


def _unwrapped(value: Value) -> Value:
    while value.node and value.op in (ops.assume_shape, ops.reshape) and value.node.inputs[0].type == value.type:
        value = value.node.inputs[0]
    return value


def capture_unchanged_state(node: Node, limit: Value, condition: Value, *operands: Value) -> list[Value] | None:
    body, carried, types = (node.attributes[name] for name in ("body", "carried", "types"))
    (iteration, *parameters), (first, *results) = body.inputs, body.outputs.items()
    unchanged = [
        place
        for place in range(carried)
        if _unwrapped(results[place][1]) is parameters[place]
        and parameters[place].type == operands[place].type == types[place]
    ]
    if len(unchanged) in (0, len(results)):
        return None
    order = [place for place in range(len(operands)) if place not in unchanged] + unchanged
    kept = [place for place in range(len(results)) if place not in unchanged]
    inputs, outputs = [iteration, *(parameters[place] for place in order)], [first, *(results[place] for place in kept)]
    shorter = node.op.build(
        (limit, condition, *(operands[place] for place in order)),
        {
            "body": body.replace(inputs=inputs, outputs=dict(outputs)),
            "carried": carried - len(unchanged),
            "types": tuple(types[place] for place in kept),
        },
    )
    remaining = iter(shorter.outputs)
    return [operands[place] if place in unchanged else next(remaining) for place in range(len(results))]
