"""Places where a tensor is stored around a transpose, because reading through it would gather single elements."""

from __future__ import annotations

from functools import cache

from fusewright import ops
from fusewright.ir import Graph, Node, Value, rebuild
from fusewright.ir.dimensions import at_most
from fusewright.kernels.conv.winograd.kernel import winograd_conv
from fusewright.kernels.elementwise import stored
from fusewright.kernels.fusion.views import keeps_order, moves_last_axis
from fusewright.lower.layouts import lies_channels_last
from fusewright.lower.passes import by_op
from fusewright.machine.costs import SHORT_ROW, size_hint
from fusewright.machine.variants import variant

STORED_LAYOUT = variant("stored_layout", "Stores a tensor around a transpose, where a fused read would gather.")


def store_before_last_upsampling(graph: Graph) -> Graph:
    """A segmentation model ends by enlarging an image. That goes back to NCHW first, while it is small."""
    transposed_later: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.op is ops.transpose or any(transposed_later.intersection(graph.users.get(x, ())) for x in node.outputs):
            transposed_later.add(node)
    store = cache(stored)

    def lower(node: Node, inputs: list[Value]) -> Value | None:
        if node.op is not ops.gather or node in transposed_later or node.attributes["axis"] < 2:
            return None
        x, indices = inputs
        grows = not at_most(indices.size, x.shape[node.attributes["axis"]])
        is_worth = grows and indices.rank == 1 and lies_channels_last(x) and STORED_LAYOUT.chosen()
        return node.with_inputs([store(x), indices]).output if is_worth else None

    return rebuild(graph, lower)


def _before_transpose(node: Node, x: Value) -> Value | None:
    """A concatenation is slow to read across its parts, as one of an image's phases or a channel shuffle would be."""
    joined = x.node.inputs[0] if x.node and x.op is ops.reshape else x
    if joined.node is None or joined.op is not ops.concatenate or not moves_last_axis(node):
        return None
    axis, last = joined.node.attributes["axis"], node.attributes["permutation"][-1]
    splits_parts = axis == joined.rank - 1 and last == x.rank - 2 and x.shape[-1] == joined.node.inputs[0].shape[-1]
    is_across = last == axis if joined is x else splits_parts
    if not is_across or size_hint(x.shape[-1]) < SHORT_ROW // 4 or not STORED_LAYOUT.chosen():
        return None
    return node.with_inputs([ops.reshape(stored(joined), shape=x.shape)]).output


def _for_winograd(node: Node, x: Value, *others: Value | None) -> Value | None:
    """Patches overlap, and each would gather its own channels from an NCHW image."""
    is_planar = x.node is not None and moves_last_axis(x.node) and not keeps_order(x.node)
    return node.with_inputs([stored(x), *others]).output if is_planar and STORED_LAYOUT.chosen() else None


def store_around_transposes(graph: Graph) -> Graph:
    """For a graph whose transposes have sunk as far as they go."""
    return by_op({ops.transpose: _before_transpose, winograd_conv: _for_winograd})(graph)
