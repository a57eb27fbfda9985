"""Which values vary with those that a gradient is taken for."""

from __future__ import annotations

from collections.abc import Iterable

from fusewright import ops
from fusewright.ir import Node, TensorType, Value, is_float, is_integer
from fusewright.ops.elementwise import flat_gradient


def is_real(value: Value) -> bool:
    """Whether the value can have a gradient."""
    return isinstance(value.type, TensorType) and is_float(value.dtype)


class Paths:
    """What the nodes make of `sources`.

    `varying` holds the values that change smoothly with them, sequences included. `rounded` maps integers that were
    made of such values to the node that made them. As indices these are harmless, but once they are turned back into
    floats, as in a quantised model, the gradient is lost.
    """

    def __init__(self, nodes: Iterable[Node], sources: Iterable[Value]) -> None:
        self.varying = set(sources)
        self.rounded: dict[Value, Node] = {}
        for node in nodes:
            varies = node.op.gradient is not flat_gradient and not self.varying.isdisjoint(node.inputs)
            rounder = next((self.rounded[value] for value in node.inputs if value in self.rounded), None)
            for output in node.outputs:
                if is_real(output) or not isinstance(output.type, TensorType):
                    if varies or self.lost_at(node):
                        self.varying.add(output)
                elif is_integer(output.dtype) and (rounder or varies):
                    self.rounded[output] = rounder or node

    def lost_at(self, node: Node) -> Node | None:
        """If this node turns rounded values back into floats, the node that rounded them."""
        return self.rounded.get(node.inputs[0]) if node.op in (ops.cast, ops.bitcast, ops.dequantize) else None
