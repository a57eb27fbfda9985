"""The gradient of a branch, which runs its body again next to the body's own backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from fusewright import ops
from fusewright.ir import Graph, Node, Value, inline
from fusewright.ir.node import serials
from fusewright.transforms.gradients.backward import Gradients, Rules, backpropagate, check_repeatable, zeros_like


def branch_gradients(node: Node, gradients: Sequence[Value | None], varying: list[Value], rules: Rules) -> Gradients:
    check_repeatable(node)
    condition, *captured = node.inputs

    def backward(body: Graph) -> list[Value]:
        found: Gradients = {}
        if all(inner.op is not ops.fail for inner in body.nodes):
            start = next(serials)
            found = backpropagate(zip(inline(body, captured), gradients, strict=True), varying, rules, start)
        return [found.get(value) or zeros_like(value) for value in varying]

    results = ops.if_else(condition, *(partial(backward, node.attributes[role]) for role in ("then", "otherwise")))
    return dict(zip(varying, results, strict=True))
