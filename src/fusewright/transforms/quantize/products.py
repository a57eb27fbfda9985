"""Convolutions and matrix products with constant weights, seen alike."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fusewright import ops
from fusewright.ir import Array, Graph, Node, TensorType, Value
from fusewright.lower.qdq.rules import CONVOLUTIONS

PRODUCTS = (*CONVOLUTIONS, ops.matmul)


def is_activation(value: Value) -> bool:
    return isinstance(value.type, TensorType) and value.dtype == np.float32 and value.constant is None


def activations(node: Node) -> list[Value]:
    return [value for value in node.operands if is_activation(value)]


@dataclass(frozen=True, eq=False)
class Product:
    node: Node
    position: int
    """Of the weights among the node's inputs."""
    weights: Array

    @property
    def x(self) -> Value:
        return self.node.inputs[1 - self.position]

    @property
    def output_axis(self) -> int:
        """The axis of the weights that has an entry for each output channel."""
        return {ops.conv: 0, ops.conv_transpose: 1}.get(self.node.op, self.weights.ndim - 2 + self.position)

    @property
    def channel_axis(self) -> int | None:
        """The axis of channels in `x` and in the result, unless the weights are on the left or a stack of matrices."""
        if self.node.op in CONVOLUTIONS:
            return 1
        return self.x.rank - 1 if self.position == 1 and self.weights.ndim == 2 else None

    def by_channel(self, weights: Array) -> Array:
        """An array like the weights as [groups, inputs, outputs, taps], given a `channel_axis`."""
        if self.node.op is not ops.conv:
            return weights.reshape(1, *weights.shape[:2], -1)
        groups = self.node.attributes["groups"]
        return weights.reshape(groups, len(weights) // groups, weights.shape[1], -1).swapaxes(1, 2)

    def response(self, weights: Array, offsets: Array) -> Array:
        """What such weights give, away from any padding, for an input that is constant in each channel."""
        taps = self.by_channel(weights).sum(3)
        return (offsets.reshape(len(taps), 1, -1) @ taps).ravel()


def find_products(graph: Graph) -> dict[Node, Product]:
    """Those whose weights can be quantised."""
    return {node: product for node in graph.nodes if node.op in PRODUCTS and (product := _as_product(node))}


def _as_product(node: Node) -> Product | None:
    if node.op is ops.conv_transpose and max(node.attributes["groups"], *node.attributes["dilations"]) > 1:
        return None
    for position in (1,) if node.op in CONVOLUTIONS else (1, 0):
        array, others = node.inputs[position].constant, (*node.inputs[:position], *node.inputs[position + 1 :])
        if array is not None and array.size and array.ndim > 1 and is_activation(others[0]):
            constants = [array, *(value.constant for value in others[1:] if value)]
            finite = all(item is not None and np.isfinite(item).all() for item in constants)
            return Product(node, position, array) if finite else None
    return None


def bias_adder(graph: Graph, node: Node) -> tuple[Node, int] | None:
    """The node that adds a finite constant for each of a product's channels, and which of its inputs that is."""
    if node.op in CONVOLUTIONS:
        return (node, 2) if node.inputs[2] else None
    user, weights = graph.only_user(node.output), node.inputs[1]
    if user is None or user.op is not ops.add or weights.constant is None or weights.rank != 2:
        return None
    bias = user.inputs[position := int(user.inputs[0] is node.output)]
    fits = bias.shape[-1:] == (bias.size,) == weights.shape[1:] and user.output.shape == node.output.shape
    return (user, position) if fits and bias.constant is not None and np.isfinite(bias.constant).all() else None
