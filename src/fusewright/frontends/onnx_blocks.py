"""ONNX has no op that rounds activations by blocks. A file has plain products, and its metadata states the rounding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.ir import Graph, Node, Value, map_subgraphs, rebuild, with_bodies

KEY = "fusewright.activation_bits"


def with_activation_bits_listed(entries: Mapping[str, str], graph: Graph) -> dict[str, str]:
    """The entries to save. If the graph's products by blockwise weights disagree, all load back with no rounding."""
    products = (node for node in with_bodies(graph.nodes) if node.op is ops.block_matmul or _blockwise_weights(node))
    found = {node.attributes.get("activation_bits") for node in products}
    kept = {key: text for key, text in entries.items() if key != KEY}
    return {**kept, KEY: str(*found)} if len(found) == 1 and None not in found else kept


def with_activations_rounded(graph: Graph, entries: Mapping[str, str]) -> Graph:
    """The graph of a file, with each product by blockwise weights as the `block_matmul` that its metadata asks for."""
    if KEY not in entries:
        return graph
    if entries[KEY] not in map(str, range(2, 9)):
        raise GraphError(f"the model's metadata entry {KEY!r} is not a number of bits from 2 to 8")

    def transform(node: Node, inputs: list[Value]) -> Value | Sequence[Value]:
        if weights := _blockwise_weights(node.with_inputs(inputs)):
            size = weights.attributes["block_size"]
            return ops.block_matmul(inputs[0], *weights.inputs, block_size=size, activation_bits=int(entries[KEY]))
        return map_subgraphs(node, inputs, lambda body: with_activations_rounded(body, entries)).outputs

    return rebuild(graph, transform)


def _blockwise_weights(node: Node) -> Node | None:
    weights = node.inputs[1].node if node.op is ops.matmul and node.output.dtype == "float32" else None
    if weights is None or weights.op is not ops.dequantize_blocks:
        return None
    return weights if weights.output.rank == 2 and weights.attributes["axis"] == 0 else None
