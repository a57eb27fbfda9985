"""Which nodes work on integers, and which values are stored as int8."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from fusewright import ops
from fusewright.ir import Graph, Node, Value
from fusewright.lower.qdq.rules import CONVOLUTIONS, SELECTIONS, copies_elements
from fusewright.transforms.quantize.calibration import Statistics, is_activation

PRODUCTS = (*CONVOLUTIONS, ops.matmul)
AFFINE = (ops.add, ops.subtract, ops.multiply)
LIMITS = (ops.relu, ops.clip)
SUMS = (ops.average_pool, ops.reduce_mean, ops.reduce_sum)
POSITIONS = (ops.argmax, ops.argmin)


def activations(node: Node) -> list[Value]:
    return [value for value in node.operands if is_activation(value)]


def weights_position(node: Node) -> int | None:
    """Which input of a convolution or matrix product is its weights, if it has any that can be quantised."""
    if node.op is ops.conv_transpose and max(node.attributes["groups"], *node.attributes["dilations"]) > 1:
        return None
    if node.op in PRODUCTS and len(activations(node)) == 1:
        for position in (1,) if node.op in CONVOLUTIONS else (1, 0):
            array = node.inputs[position].constant
            if array is not None and array.size and array.ndim > 1 and np.isfinite(array).all():
                return position if is_activation(node.inputs[1 - position]) else None
    return None


def moves_elements(node: Node) -> bool:
    if node.op is ops.pad:
        return node.inputs[1] is None or node.inputs[1].constant == 0
    return node.op in (*SELECTIONS, ops.reshape, ops.transpose) or (node.op is ops.resize and copies_elements(node))


def _scales_or_shifts(node: Node) -> bool:
    by_constant = node.op in AFFINE or (node.op is ops.divide and node.inputs[1].constant is not None)
    return by_constant and len(activations(node)) == 1 and activations(node)[0].shape == node.output.shape


def _is_function(node: Node) -> bool:
    """Whether a table can stand for it."""
    others = [value for value in node.operands if value is not activations(node)[0]]
    return node.op.elementwise and all(value.constant is not None and value.size == 1 for value in others)


def _has_integer_form(node: Node) -> bool:
    if not activations(node) or not (node.op in POSITIONS or all(map(is_activation, node.outputs))):
        return False
    if node.op in (*SUMS, ops.softmax):
        axes = node.attributes.get("axes", [node.attributes["axis"]] if node.op is ops.softmax else [])
        return all(isinstance(node.inputs[0].shape[axis], int) for axis in axes)
    if node.op in (*AFFINE, *POSITIONS, ops.concatenate) or moves_elements(node) or _scales_or_shifts(node):
        return True
    return _is_function(node) or (node.op is ops.leaky_relu and activations(node) == [node.inputs[0]])


class Plan:
    """Products with constant weights always work on integers. Other nodes do if that spares a return to floats."""

    def __init__(self, graph: Graph, statistics: Mapping[Value, Statistics]) -> None:
        self.graph = graph
        self.reasons: dict[Node, str] = {}
        """Why each of the other nodes is left in floats."""
        self.integer: set[Node] = set()
        self.stored: set[Value] = set()
        self.last_layers: set[Node] = set()
        """The products whose sums are outputs of the graph."""
        self._mark_needed(self._candidates(statistics))
        self.range_sources: dict[Value, Value] = {}
        """For each stored value, the value whose range decides its scale."""
        self._share_ranges()

    def _candidates(self, statistics: Mapping[Value, Statistics]) -> set[Node]:
        layers = {node for node in self.graph.nodes if weights_position(node) is not None}
        layer_inputs = {value for node in layers for value in activations(node)}
        found: set[Node] = set()
        for node in self.graph.nodes:
            operands = activations(node)
            if node not in layers and not _has_integer_form(node):
                self.reasons[node] = (
                    "it has no constant float32 weights" if node.op in (ops.conv, ops.matmul) else "it has no int8 form"
                )
            elif not all(statistics[value].finite for value in (*operands, node.output)):
                self.reasons[node] = "its values are not finite on the samples"
            elif node in layers or (
                any(value.node in found for value in operands)
                and all(value.node in found or value in layer_inputs for value in operands)
            ):
                found.add(node)
            else:
                self.reasons[node] = "its input is in float"
        return found

    def _mark_needed(self, candidates: set[Node]) -> None:
        outputs = set(self.graph.outputs.values())
        wanted: set[Value] = set()
        for node in reversed(self.graph.nodes):
            if node not in candidates:
                continue
            if node.output in outputs and (layer := self._layer_shown_by(node, candidates)):
                self.last_layers.add(layer)
            elif node.output in outputs:
                self.stored.update(filter(is_activation, node.outputs))
                wanted.add(node.output)
            if node.output in wanted or self.ends_layer(node, candidates):
                self.integer.add(node)
                wanted.update(activations(node))
                if not self.continues(node, candidates):
                    self.stored.update(activations(node))
            else:
                self.reasons[node] = "only float layers read it"

    def _layer_shown_by(self, node: Node, among: set[Node]) -> Node | None:
        """The product whose sums, with their bias, the node only rearranges or rectifies."""
        while node.op in (ops.reshape, ops.transpose, ops.relu) and node.inputs[0].node:
            node = node.inputs[0].node
        if node.op is ops.add and (source := activations(node)[0].node) and self.bias_adder(source, among) is node:
            node = source
        return node if node.op in PRODUCTS else None

    def bias_adder(self, node: Node, among: set[Node]) -> Node | None:
        """The node that adds a constant with one entry for each of a layer's channels."""
        if node.op in CONVOLUTIONS:
            return node if node.inputs[2] else None
        user, weights = self.only_user(node.output), node.inputs[1].constant if node.op is ops.matmul else None
        if user and user.op is ops.add and self.continues(user, among) and weights is not None and weights.ndim == 2:
            (bias,) = (value for value in user.inputs if value is not node.output)
            return user if bias.size == weights.shape[1] and bias.shape[-1:] == weights.shape[1:] else None
        return None

    def only_user(self, value: Value) -> Node | None:
        users = self.graph.users.get(value, [])
        return users[0] if len(users) == 1 and value not in self.graph.roots else None

    def continues(self, node: Node, among: set[Node]) -> bool:
        """Whether the node is applied to the one before it with no rounding between: to its sums, or in its table."""
        if self._continues_sums(node, among):
            return True
        before = activations(node)[0].node if node in among and _is_function(node) else None
        if before is None or before not in among or self.only_user(before.output) is not node:
            return False
        return _is_function(before) and not self._continues_sums(before, among)

    def _continues_sums(self, node: Node, among: set[Node]) -> bool:
        if node not in among or not (node.op in LIMITS or _scales_or_shifts(node)):
            return False
        before = activations(node)[0]
        return before.node in among and before.op in (*PRODUCTS, *AFFINE, *SUMS) and self.only_user(before) is node

    def ends_layer(self, node: Node, among: set[Node]) -> bool:
        """Whether it is a product, its bias or its activation. Floats are best made straight from such sums."""
        for allowed in (LIMITS, (ops.add,)):
            if node.op in allowed and self.continues(node, among):
                node = activations(node)[0].node or node
        return node.op in PRODUCTS

    def _share_ranges(self) -> None:
        """Moving elements keeps their scale, and steps are not spent on values that a later node drops."""
        sources = self.range_sources
        for node in reversed(self.graph.nodes):
            for value in filter(self.stored.__contains__, node.operands):
                narrows = node.op in (*LIMITS, ops.concatenate) or moves_elements(node)
                follows = narrows and node in self.integer and self.only_user(value) is node
                sources[value] = sources.get(node.output, node.output) if follows else value
        for node in self.graph.nodes:
            if node in self.integer and node.output in self.stored:
                sources.setdefault(node.output, node.output)
                if moves_elements(node):
                    sources[node.output] = sources[node.inputs[0]]
