"""A loop's weights that are not constants are packed once, before the loop, and not in each iteration."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright import ops
from fusewright.ir import Node, Value, rebuild
from fusewright.kernels.gemm.driver import gemm
from fusewright.lower.products import Lifetime, lower_matmul
from fusewright.machine import Machine
from fusewright.rules.hoisting import hoist_weights


def pack_before_loop(machine: Machine, node: Node, *inputs: Value) -> Sequence[Value]:
    node = hoist_weights(node, inputs, [ops.matmul])
    body = node.attributes["body"]
    captured = set(body.inputs[1 + node.attributes["carried"] :])

    def lower_product(inner: Node, operands: list[Value]) -> Value | None:
        if inner.op is not ops.matmul or operands[1] not in captured:
            return None
        return lower_matmul(machine, inner, operands[0], operands[1], Lifetime.OUTSIDE_LOOP)

    node = node.with_inputs(node.inputs, body=rebuild(body, lower_product))
    return hoist_weights(node, node.inputs, [gemm]).outputs
