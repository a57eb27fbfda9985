"""Contrib ops that end in a norm."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusewright import ops
from fusewright.frontends.onnx_import.contrib import DOMAIN
from fusewright.frontends.onnx_import.contrib.fused import plus
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.ops.normalisation import group_norm
from fusewright.frontends.onnx_import.ops.precision import in_full_precision
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import Value
from fusewright.ops.movement import normal_axis
from fusewright.ops.normalisation import inverse_root_mean_square


@converts("SimplifiedLayerNormalization")
@converts("SimplifiedLayerNormalization", domain=DOMAIN)
def _(node: OnnxNode, x: Value, scale: Value) -> Sequence[Value]:
    axes, epsilon = range(normal_axis(node.integer("axis", -1), x.rank), x.rank), node.number("epsilon", 1e-5)
    result = ops.rms_norm(ops.as_dtype(x, scale.dtype), scale, axes=axes, epsilon=epsilon)
    return result, inverse_root_mean_square(ops.as_dtype(x, node.dtype("stash_type", np.float32)), axes, epsilon)


@converts("SkipLayerNormalization", domain=DOMAIN)
def _(
    node: OnnxNode, x: Value, skip: Value, scale: Value, shift: Value | None = None, bias: Value | None = None
) -> Sequence[Value]:
    total, epsilon = plus(x, bias) + skip, node.number("epsilon", 1e-12)
    wide = ops.as_dtype(total, np.float32)
    mean = ops.reduce_mean(wide, axes=-1, keepdims=True)
    return (
        ops.layer_norm(total, scale, shift, epsilon=epsilon),
        mean,
        inverse_root_mean_square(wide - mean, -1, epsilon),
        total,
    )


@converts("SkipSimplifiedLayerNormalization", domain=DOMAIN)
def _(node: OnnxNode, x: Value, skip: Value, scale: Value, bias: Value | None = None) -> Sequence[Value]:
    total, epsilon = plus(x, bias) + skip, node.number("epsilon", 1e-12)
    inverse = inverse_root_mean_square(ops.as_dtype(total, np.float32), -1, epsilon)
    return ops.rms_norm(total, scale, epsilon=epsilon), ops.full(inverse.shape, 0, np.float32), inverse, total


@converts("EmbedLayerNormalization", domain=DOMAIN)
def embedding_norm(
    node: OnnxNode,
    tokens: Value,
    segments: Value | None,
    token_table: Value,
    position_table: Value,
    segment_table: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    positions: Value | None = None,
) -> Sequence[Value]:
    node.ignore("mask_index_type")  # It only tells a GPU kernel whether it may skip the lengths.
    total = ops.gather(token_table, tokens) + ops.gather(position_table, positions or ops.iota(size=tokens.shape[1]))
    total = plus(total, segments and ops.gather(segment_table, segments))
    if mask is None:
        lengths = ops.full(tokens.shape[:1], 0, np.int32)
    else:
        lengths = ops.reduce_sum(ops.as_dtype(ops.equal(mask, 1), np.int32), axes=1)
    return ops.layer_norm(total, scale, shift, epsilon=node.number("epsilon", 1e-12)), lengths, total


@converts("QEmbedLayerNormalization", domain=DOMAIN)
def _(node: OnnxNode, tokens: Value, segments: Value | None, *others: Value | None) -> Sequence[Value]:
    """The three tables, the scale and the shift are quantised. The mask stands between them and their parameters."""
    codes, mask, scales, zero_points = others[:5], others[5], others[6:11], others[11:]
    triples = zip(codes, scales, zero_points, strict=True)
    real = [table and ops.dequantize(table, scale, zero_point) for table, scale, zero_point in triples]
    words, positions, segment_table, scale, shift = real
    assert words and positions and scale and shift
    return embedding_norm(node, tokens, segments, words, positions, segment_table, scale, shift, mask)[:2]


@converts("GatedRMSNorm", domain=DOMAIN)
@in_full_precision
def _(node: OnnxNode, x: Value, scale: Value, gate: Value) -> Value:
    heads = ops.reshape(x, shape=(*x.shape[:-1], x.shape[-1] // scale.size, scale.size))
    result = ops.reshape(ops.rms_norm(heads, scale, epsilon=node.number("epsilon", 1e-5)), shape=x.shape)
    return result * (ops.sigmoid if node.choice("activation", "silu", "swish", "sigmoid") == "sigmoid" else ops.silu)(
        gate
    )


@converts("GroupNorm", "SkipGroupNorm", domain=DOMAIN)
def _(
    node: OnnxNode, x: Value, scale: Value, shift: Value, skip: Value | None = None, bias: Value | None = None
) -> Sequence[Value]:
    channels_last = node.flag("channels_last", True)
    image = ops.move_axis(x, -1, 1) if channels_last else x
    if skip is not None and skip.rank == 2:
        image = image + ops.reshape(skip, shape=(*skip.shape, *[1] * (x.rank - 2)))
    elif skip is not None:
        image = image + (ops.move_axis(skip, -1, 1) if channels_last else skip)
    total = plus(image, bias and ops.along_axis(bias, 1, x.rank))
    scale, shift = ops.as_dtype(scale, x.dtype), ops.as_dtype(shift, x.dtype)
    result = group_norm(total, scale, shift, node.integer("groups"), node.number("epsilon", 1e-5))
    result = ops.silu(result) if node.flag("activation") else result
    return [ops.move_axis(value, 1, -1) if channels_last else value for value in (result, total)]
