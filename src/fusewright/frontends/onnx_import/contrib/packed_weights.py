"""Contrib ops whose weights are codes of a few bits, with a scale for each block."""

from __future__ import annotations

import numpy as np

from fusewright import ops
from fusewright.frontends.onnx_import.contrib import DOMAIN
from fusewright.frontends.onnx_import.contrib.block_operands import block_operands
from fusewright.frontends.onnx_import.contrib.fused import plus
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import Value
from fusewright.ir.dimensions import LARGEST_SIZE, ceil_divide
from fusewright.ops.movement import normal_axis, replaced
from fusewright.ops.packed import packed_matmul, unpack_bits
from fusewright.ops.quantised import spread_blocks

INT8_ACCURACY = 4
"""The `accuracy_level` that allows activations to be rounded to bytes."""
FLOAT4_LEVELS = np.array([0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4])
# fmt: off
NORMAL_FLOAT4_LEVELS = np.array([
    -1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1,
])
# fmt: on
BITSANDBYTES_LEVELS = (np.concatenate([FLOAT4_LEVELS, -FLOAT4_LEVELS]), NORMAL_FLOAT4_LEVELS)


@converts("MatMulNBits", domain=DOMAIN)
def _(
    node: OnnxNode,
    x: Value,
    weights: Value,
    scales: Value,
    zero_points: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
) -> Value:
    inner, outputs, block, bits = (*map(node.integer, ("K", "N", "block_size")), node.integer("bits", 4))
    node.refuse(weight_prepacked=node.flag("weight_prepacked"))
    may_round = node.integer("accuracy_level", 0) == INT8_ACCURACY and groups is None and x.dtype == np.float32
    x, blocks = ops.assume_shape(x, shape=(*x.shape[:-1], inner)), ceil_divide(inner, block)
    if weights.size == 0:
        return plus(ops.full((*x.shape[:-1], outputs), 0, x.dtype), bias)
    if may_round and (operands := block_operands(weights, scales, zero_points, inner, outputs, bits, block)):
        # Pairs of full bytes times full bytes could saturate on x86 without VNNI.
        return plus(ops.block_matmul(x, *operands, block_size=block, activation_bits=8 if bits == 4 else 7), bias)
    weights, scales = (
        ops.reshape(weights, shape=(outputs, blocks, block * bits // 8)),
        ops.reshape(scales, shape=(outputs, blocks)),
    )
    if zero_points is not None:
        zero_points = ops.reshape(zero_points, shape=(outputs, -1))
        if zero_points.dtype == np.uint8:
            zero_points = ops.as_dtype(unpack_bits(zero_points, bits, blocks), x.dtype)
    if groups is None:
        return plus(packed_matmul(x, weights, scales, zero_points, bits=bits), bias)
    groups = ops.slice_axis(groups, 0, 0, inner)
    codes = ops.as_dtype(unpack_bits(ops.reshape(weights, shape=(outputs, -1)), bits, inner), x.dtype)
    centred = codes - (2 ** (bits - 1) if zero_points is None else ops.gather(zero_points, groups, axis=1))
    return plus(x @ ops.move_axis(centred * ops.gather(scales, groups, axis=1), 0, 1), bias)


@converts("GatherBlockQuantized", domain=DOMAIN)
def _(node: OnnxNode, table: Value, indices: Value, scales: Value, zero_points: Value | None = None) -> Value:
    """Picks the rows before it dequantises them. An index out of range gives zeros."""
    axis = normal_axis(node.integer("gather_axis", 0), table.rank)
    blocked = normal_axis(node.integer("quantize_axis", 1), table.rank)
    length, bits = table.shape[axis], node.integer("bits", 4)
    block = node.integer("block_size", 128) or LARGEST_SIZE
    indices = ops.as_dtype(indices, np.int64)
    indices = ops.where(indices < 0, indices + length, indices)
    rows = ops.clip(ops.flattened(indices), 0, length - 1)
    codes = ops.gather(table, rows, axis=axis)
    codes = unpack_bits(codes, bits) if table.dtype == np.uint8 else codes

    def spread(parameter: Value) -> Value:
        if parameter.shape[axis] != 1:
            parameter = ops.gather(parameter, rows / block if axis == blocked else rows, axis=axis)
        if parameter.dtype == np.uint8:
            parameter = unpack_bits(parameter, bits, scales.shape[-1])
        return parameter if axis == blocked else spread_blocks(parameter, codes, blocked, block)

    middle = np.uint8(2 ** (bits - 1)) if table.dtype == np.uint8 else None
    result = ops.dequantize(codes, spread(scales), middle if zero_points is None else spread(zero_points))
    result = ops.where(ops.along_axis(ops.equal(rows, ops.flattened(indices)), axis, table.rank), result, 0)
    return ops.reshape(result, shape=replaced(result.shape, axis, *indices.shape))


@converts("MatMulBnb4", domain=DOMAIN)
def _(node: OnnxNode, x: Value, weights: Value, scales: Value) -> Value:
    """The blocks run over the flattened matrix, and a byte's first code is its high half."""
    node.ignore("training_mode")  # It only keeps ONNX Runtime from caching its table of levels.
    rows, columns, levels = node.integer("N"), node.integer("K"), BITSANDBYTES_LEVELS[node.integer("quant_type")]
    codes = ops.flattened(ops.stack([ops.shift_right(weights, 4), weights & 15], -1))
    real = ops.gather(levels.astype(x.dtype), ops.as_dtype(ops.slice_axis(codes, 0, 0, rows * columns), np.int32))
    real = real * spread_blocks(ops.flattened(scales), real, 0, node.integer("block_size"))
    matrix = ops.reshape(real, shape=(rows, columns))
    return x @ (ops.move_axis(matrix, 0, 1) if node.flag("transB", True) else matrix)
