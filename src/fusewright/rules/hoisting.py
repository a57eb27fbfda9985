"""Moves the rearranging of weights out of loops, whose iterations would each repeat it."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence

from fusewright import ops
from fusewright.ir import Graph, Node, Op, Value, rebuild

REARRANGEMENTS = (ops.assume_shape, ops.cast, ops.pad, ops.reshape, ops.slice, ops.transpose)


def hoist_weights(node: Node, inputs: Sequence[Value], readers: Collection[Op]) -> Node:
    """The loop on `inputs`. Where one of `readers` takes a rearranged outer value second, the loop captures that."""
    body: Graph = node.attributes["body"]
    first = 1 + node.attributes["carried"]
    outer = dict(zip(body.inputs[first:], inputs[1 + first :], strict=True))
    own = {*body.metadata.get("own_symbols", ()), *(symbol for symbol, source in body.sizes.items() if source)}
    for inner in body.nodes:
        # A node with a requirement could fail a loop that never runs.
        movable = inner.op in REARRANGEMENTS and not inner.requirements and own.isdisjoint(inner.symbols)
        if movable and inner.inputs[0] in outer and all(value in outer for value in inner.operands):
            outer[inner.output] = inner.with_inputs([value and outer[value] for value in inner.inputs]).output
    weights = (inner.inputs[1] for inner in body.nodes if inner.op in readers)
    hoisted = dict.fromkeys(value for value in weights if value in outer and value.node)
    if not hoisted:
        return node.with_inputs(inputs)
    taken = {value.name for value in body.inputs}
    numbers = (number for number in itertools.count() if f"hoisted_{number}" not in taken)
    captured = {value: Value(value.type, f"hoisted_{next(numbers)}") for value in hoisted}
    body = rebuild(body, lambda inner, _: captured.get(inner.output), inputs=[*body.inputs, *captured.values()])
    outer |= {captured[value]: outer[value] for value in hoisted}
    used = [value for value in body.inputs[first:] if value in body.users or value in body.roots]
    body = body.replace(inputs=[*body.inputs[:first], *used])
    return node.with_inputs([*inputs[: 1 + first], *(outer[value] for value in used)], body=body)
