"""Which nodes work on integers, and which values are stored as int8."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from fusewright import ops
from fusewright.ir import Graph, Node, Value
from fusewright.lower.qdq.rules import SELECTIONS, copies_elements
from fusewright.transforms.quantize.calibration import Statistics
from fusewright.transforms.quantize.products import (
    PRODUCTS,
    activations,
    bias_adder,
    find_products,
    is_activation,
)

AFFINE = (ops.add, ops.subtract, ops.multiply)
LIMITS = (ops.relu, ops.clip)
SUMS = (ops.average_pool, ops.reduce_mean, ops.reduce_sum)
POSITIONS = (ops.argmax, ops.argmin)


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
    return node.op.elementwise and all(value.is_single_constant for value in others)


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
    """Products with constant weights work on integers. Other nodes do if that spares a return to floats.

    `in_float` gives nodes to leave out, each with the reason. With `only_products`, all but those are left out too.
    """

    def __init__(self, graph: Graph, statistics: Statistics, in_float: Mapping[Node, str], only_products: bool) -> None:
        self.graph, self.statistics = graph, statistics
        self.integer: set[Node] = set()
        self.reasons = dict(in_float)
        """Why each of the other nodes is left in floats."""
        self.stored: set[Value] = set()
        """The values that are rounded to int8."""
        self.last_products: set[Node] = set()
        """Those whose sums are outputs of the graph."""
        products = find_products(graph)
        candidates = self._candidates(products)
        if only_products:
            others = {node for node in candidates if not self._ends_product(node, candidates)}
            self.reasons |= dict.fromkeys(others, "with all layers in integers the error would pass max_error")
            candidates -= others
        self._mark_needed(candidates, set() if only_products else set(graph.outputs.values()))
        self.products = {node: product for node, product in products.items() if node in self.integer}
        adders = {node: bias_adder(graph, node) for node in self.products}
        self.biases = {node: place for node, place in adders.items() if place and place[0] in self.integer}
        self.range_sources: dict[Value, Value] = {}
        """For each stored value, the value whose range decides its scale."""
        self._share_ranges()

    def layers(self) -> list[list[Node]]:
        """Each node that computes something, followed by those that are applied to it with no rounding between."""
        groups: dict[Node | None, list[Node]] = {}
        for node in self.graph.nodes:
            if self._continues(node, self.integer):
                groups[node] = groups[activations(node)[0].node]
                groups[node].append(node)
            elif activations(node) and not moves_elements(node) and node.op not in (ops.concatenate, ops.dequantize):
                groups[node] = [node]
        return [group for node, group in groups.items() if group[0] is node]

    def _candidates(self, products: Collection[Node]) -> set[Node]:
        layer_inputs = {value for node in products if node not in self.reasons for value in activations(node)}
        found: set[Node] = set()
        for node in self.graph.nodes:
            operands = activations(node)
            if node in self.reasons:
                continue
            if node not in products and not _has_integer_form(node):
                has_weights = node.op in (ops.conv, ops.matmul)
                self.reasons[node] = "it has no constant float32 weights" if has_weights else "it has no int8 form"
            elif not all(map(self.statistics.is_finite, (*operands, node.output))):
                self.reasons[node] = "its values are not finite on the samples"
            elif node in products or (
                any(value.node in found for value in operands)
                and all(value.node in found or value in layer_inputs for value in operands)
            ):
                found.add(node)
            else:
                self.reasons[node] = "its input is in float"
        return found

    def _mark_needed(self, candidates: set[Node], outputs: set[Value]) -> None:
        wanted: set[Value] = set()
        for node in reversed(self.graph.nodes):
            if node not in candidates:
                continue
            if node.output in outputs and (layer := self._product_shown_by(node, candidates)):
                self.last_products.add(layer)
            elif node.output in outputs:
                self.stored.update(filter(is_activation, node.outputs))
                wanted.add(node.output)
            if node.output in wanted or self._ends_product(node, candidates):
                self.integer.add(node)
                wanted.update(activations(node))
                if not self._continues(node, candidates):
                    self.stored.update(activations(node))
            else:
                self.reasons[node] = "only float layers read it"

    def _product_shown_by(self, node: Node, among: set[Node]) -> Node | None:
        """The product whose sums, with their bias, the node only rearranges or rectifies."""
        while node.op in (ops.reshape, ops.transpose, ops.relu) and node.inputs[0].node:
            node = node.inputs[0].node
        source = activations(node)[0].node if node.op is ops.add and node in among else None
        if source and source.op is ops.matmul and (bias_adder(self.graph, source) or [None])[0] is node:
            node = source
        return node if node.op in PRODUCTS else None

    def _continues(self, node: Node, among: set[Node]) -> bool:
        """Whether the node is applied to the one before it with no rounding between: to its sums, or in its table."""
        if self._continues_sums(node, among):
            return True
        before = activations(node)[0].node if node in among and _is_function(node) else None
        if before is None or before not in among or self.graph.only_user(before.output) is not node:
            return False
        return _is_function(before) and not self._continues_sums(before, among)

    def _continues_sums(self, node: Node, among: set[Node]) -> bool:
        if node not in among or not (node.op in LIMITS or _scales_or_shifts(node)):
            return False
        before = activations(node)[0]
        return (
            before.node in among and before.op in (*PRODUCTS, *AFFINE, *SUMS) and self.graph.only_user(before) is node
        )

    def _ends_product(self, node: Node, among: set[Node]) -> bool:
        """Whether it is a product, its bias or its activation. Floats are best made straight from such sums."""
        for allowed in (LIMITS, (ops.add,)):
            if node.op in allowed and self._continues(node, among):
                node = activations(node)[0].node or node
        return node.op in PRODUCTS

    def _share_ranges(self) -> None:
        """Moving elements keeps their scale, and steps are not spent on values that a later node drops."""
        sources = self.range_sources
        for node in reversed(self.graph.nodes):
            for value in filter(self.stored.__contains__, node.operands):
                only_drops = node.op in (*LIMITS, ops.concatenate) or moves_elements(node)
                follows = only_drops and node in self.integer and self.graph.only_user(value) is node
                sources[value] = sources.get(node.output, node.output) if follows else value
        for node in self.graph.nodes:
            if node in self.integer and node.output in self.stored:
                sources.setdefault(node.output, node.output)
                if moves_elements(node):
                    sources[node.output] = sources[node.inputs[0]]
