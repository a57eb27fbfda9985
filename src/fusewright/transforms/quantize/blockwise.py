"""Quantisation without samples: a scale for each block of weights, and for each block of activations at run time."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusewright import ops
from fusewright.ir import Array, Graph, Node, Value, map_subgraphs, rebuild
from fusewright.transforms.quantize.block_weights import encode_blocks
from fusewright.transforms.quantize.exclusion import EXCLUDED, is_excluded
from fusewright.transforms.quantize.report import Layer, Report, constant_bytes

FEWEST_CHANNELS = 32
"""Of a product's inputs and of its outputs. With fewer, rounding the activations costs what it saves."""
TABLE_BITS = 8
"""ONNX cannot gather codes of 4 bits."""


def quantize_blockwise(graph: Graph, excluded: set[str], bits: int, block_size: int) -> tuple[Graph, Report]:
    quantiser = _Quantiser(excluded, bits, block_size)
    result = quantiser.rewrite(graph)
    return result, Report(quantiser.layers, constant_bytes(graph), constant_bytes(result))


class _Quantiser:
    def __init__(self, excluded: set[str], bits: int, block_size: int) -> None:
        self.excluded, self.bits, self.block_size = excluded, bits, block_size
        self.layers: list[Layer] = []
        self._encoded: dict[tuple[int, bool, int], list[Value]] = {}
        """So that an embedding table and the last layer, or the branches of a model, go on sharing their weights."""

    def rewrite(self, graph: Graph) -> Graph:
        return rebuild(graph, self._transform)

    def _transform(self, node: Node, inputs: list[Value]) -> Value | Sequence[Value]:
        if node.op in (ops.matmul, ops.conv, ops.conv_transpose) or _is_embedding(node):
            weights, by_rows = _weights_of(node)
            bits = TABLE_BITS if node.op is ops.gather else self.bits
            reason = self._objection(node, weights)
            self.layers.append(Layer.of(node, None if reason else f"{bits} bits, blocks of {self.block_size}", reason))
            if weights is not None and not reason:
                return self._quantised(node, inputs, self._encode(weights, by_rows, bits, _gains(node)), by_rows)
        return map_subgraphs(node, inputs, self.rewrite).outputs

    def _objection(self, node: Node, weights: Array | None) -> str:
        if is_excluded(node, self.excluded):
            return EXCLUDED
        if node.op is not ops.matmul and node.op is not ops.gather and not _is_pointwise(node):
            return "without samples, only pointwise convolutions are quantised"
        if weights is None or weights.dtype != np.float32:
            return "it has no constant float32 matrix of weights"
        if min(weights.shape[:2]) < FEWEST_CHANNELS:
            return f"it has fewer than {FEWEST_CHANNELS} channels"
        return "" if np.isfinite(weights).all() else "its weights are not finite"

    def _encode(self, weights: Array, by_rows: bool, bits: int, gains: Array | None) -> list[Value]:
        """The codes, the scales and any zero points, laid out like the weights. Blocks lie `by_rows` or by columns."""
        if (key := (id(weights), by_rows, bits)) not in self._encoded:
            matrix = weights.reshape(weights.shape[:2])
            codes, form = encode_blocks(matrix.T if by_rows else matrix, bits, self.block_size, gains)
            arrays = [codes, form.scale] if bits == 8 else [codes, form.scale, form.zero_point]
            self._encoded[key] = [ops.constant(array.T if by_rows else array) for array in arrays]
        return self._encoded[key]

    def _quantised(self, node: Node, inputs: list[Value], operands: list[Value], by_rows: bool) -> Value:
        if node.op is ops.gather:
            rows = (ops.gather(operand, inputs[1], axis=0) for operand in operands)
            return ops.dequantize_blocks(*rows, axis=-1, block_size=self.block_size)
        if by_rows:  # An 8-bit table is shared with its gathers. ONNX Runtime could not transpose 4 bits.
            is_shared = self.bits == TABLE_BITS and node.op is ops.matmul
            operands = [
                ops.move_axis(x, 0, 1) if is_shared else ops.constant(np.asarray(x.constant).T) for x in operands
            ]
        if node.op is ops.matmul:
            return ops.block_matmul(inputs[0], *operands, block_size=self.block_size)
        result = ops.block_matmul(ops.move_axis(inputs[0], 1, -1), *operands, block_size=self.block_size)
        return ops.move_axis(result + inputs[2] if inputs[2] else result, -1, 1)


def _gains(node: Node) -> Array | None:
    """The scales of a norm that makes a product's input. They show which of its channels are large."""
    norm = node.inputs[0].node
    if node.op is not ops.matmul or norm is None or norm.op not in (ops.layer_norm, ops.rms_norm) or not norm.inputs[1]:
        return None
    gains = norm.inputs[1].constant
    fits = gains is not None and gains.shape[-1:] == (gains.size,) == node.inputs[1].shape[:1]
    return gains.ravel() if fits and np.isfinite(gains).all() else None


def _is_embedding(node: Node) -> bool:
    if node.op is not ops.gather or node.attributes["axis"] != 0:
        return False
    table = node.inputs[0]
    return table.constant is not None and table.rank == 2 and table.dtype == np.float32


def _is_pointwise(node: Node) -> bool:
    if node.op is not ops.conv or node.attributes["groups"] != 1:
        return False
    sizes, margins = (
        {*node.inputs[1].shape[2:], *node.attributes["strides"]},
        {*node.attributes["low"], *node.attributes["high"]},
    )
    return sizes == {1} and margins == {0}


def _weights_of(node: Node) -> tuple[Array | None, bool]:
    """The constant weights as they are stored, and whether each of their rows belongs to one output."""
    weights = node.inputs[0 if node.op is ops.gather else 1]
    if node.op is not ops.matmul:
        return weights.constant, True
    if weights.rank == 2 and weights.node and weights.op is ops.transpose:  # They are shared, so it was not folded.
        return weights.node.inputs[0].constant, True
    return weights.constant if weights.rank == 2 else None, False
