"""A composite as the nodes of its definition, with what follows from small constants worked out."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from fusewright import ops
from fusewright.errors import InputError
from fusewright.evaluate import run_node
from fusewright.ir import HALF_FLOATS, Node, TensorType, Value, topological_order
from fusewright.ir.node import serials

LARGEST_FOLDED = 4096


def expanded(node: Node) -> list[Value]:
    start = next(serials)
    outputs = node.op.expand(node)
    mapping: dict[Any, Any] = {}
    for inner in topological_order(outputs, lambda value: value.serial < start, lambda symbol: None):
        rebuilt = inner.with_inputs([mapping.get(value, value) for value in inner.inputs])
        mapping.update(zip(inner.outputs, _folded(rebuilt), strict=True))
    return [mapping.get(value, value) for value in outputs]


def _folded(node: Node) -> Sequence[Value]:
    known = node.op.pure and not node.symbols and all(value.constant is not None for value in node.operands)
    if known and node.op is not ops.constant_op and all(map(_is_small, (*node.operands, *node.outputs))):
        with suppress(InputError):  # It must fail when it runs, which may be never.
            return [
                ops.constant(array) for array in run_node(node, [value and value.constant for value in node.inputs])
            ]
    return node.outputs


def _is_small(value: Value) -> bool:
    """Half floats do not count, since they are computed in float32."""
    if not isinstance(value.type, TensorType) or value.dtype in HALF_FLOATS:
        return False
    return isinstance(value.size, int) and value.size <= LARGEST_FOLDED
