"""A composite as the nodes of its definition, with what follows from small constants worked out."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.evaluate.folding import folded, is_foldable
from fusewright.ir import HALF_FLOATS, Node, TensorType, Value, topological_order
from fusewright.ir.node import serials

LARGEST_FOLDED = 4096


def expanded(node: Node) -> list[Value]:
    start = next(serials)
    outputs = node.op.expand(node)
    mapping: dict[Value, Value] = {}
    for inner in topological_order(outputs, lambda value: value.serial < start, lambda symbol: None):
        rebuilt = inner.with_inputs([mapping.get(value, value) for value in inner.inputs])
        mapping.update(zip(inner.outputs, _folded(rebuilt), strict=True))
    return [mapping.get(value, value) for value in outputs]


def _folded(node: Node) -> Sequence[Value]:
    worthwhile = is_foldable(node) and all(map(_is_small, (*node.operands, *node.outputs)))
    return (folded(node) if worthwhile else None) or node.outputs


def _is_small(value: Value) -> bool:
    """Half floats do not count, since they are computed in float32."""
    if not isinstance(value.type, TensorType) or value.dtype in HALF_FLOATS:
        return False
    return isinstance(value.size, int) and value.size <= LARGEST_FOLDED
