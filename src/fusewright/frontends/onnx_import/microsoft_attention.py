"""The attention ops of com.microsoft."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError, UnsupportedError
from fusewright.frontends.onnx_import.attention import (
    appended,
    attend,
    for_each_batch,
    masked,
    merge_heads,
    query_places,
    rotary_embedding,
    rotated,
    split_heads,
)
from fusewright.frontends.onnx_import.microsoft import DOMAIN, plus
from fusewright.frontends.onnx_import.microsoft_quantised import scaled_matmul
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import Dimension, Value
from fusewright.ir.dimensions import maximum
from fusewright.ops.movement import replaced
from fusewright.ops.selection import stack


def _refuse(node: OnnxNode, *attributes: str, **inputs: Value | None) -> None:
    used = [name for name in attributes if node.attribute(name, 0)] + [name for name in inputs if inputs[name]]
    if used:
        raise UnsupportedError(f"{used[0]} is not supported")


def _split(x: Value, sizes: Sequence[Dimension]) -> list[Value]:
    x = ops.assume_shape(x, shape=(*x.shape[:-1], sum(sizes)))
    return [ops.slice_axis(x, -1, sum(sizes[:place]), sum(sizes[: place + 1])) for place in range(len(sizes))]


def _unpadded(mask: Value, batch: Dimension, queries: Dimension, keys: Dimension) -> Value:
    """Which keys a padding mask leaves visible. A vector holds each entry's end, and then perhaps its start."""
    if mask.rank == 1:
        places = ops.iota(size=keys)
        visible = places < for_each_batch(ops.slice_axis(mask, 0, 0, batch))
        if mask.size == batch:
            return visible
        starts = ops.slice_axis(ops.pad(mask, low=(0,), high=(batch,)), 0, batch, 2 * batch)
        return visible & (places >= for_each_batch(ops.where(ops.equal(ops.as_value(mask.size), 2 * batch), starts, 0)))
    if mask.rank == 4:
        return ops.slice(mask, starts=(0, 0, keys - queries, 0), sizes=(*mask.shape[:2], queries, keys)) > 0
    return ops.unsqueeze(ops.unsqueeze(mask, 1) if mask.rank == 2 else mask, 1) > 0


def _padded_attention(
    node: OnnxNode, query: Value, key: Value, value: Value, mask: Value | None, bias: Value | None, past: Dimension
) -> list[Value]:
    """The result, and the scores if the node asks for them."""
    if mask is not None:
        visible = _unpadded(mask, query.shape[0], query.shape[2], key.shape[2])
        bias = masked(bias, visible, query.dtype, node.attribute("mask_filter_value", -10000.0))
    causal = past if node.attribute("unidirectional", 0) else None
    result, scores = attend(
        query, key, value, bias, scale=node.attribute("scale", None), causal=causal, spell_out=node.wants(3)
    )
    return [merge_heads(result), *scores[2:3]]


def _self_attention(
    node: OnnxNode, projected: Value, mask: Value | None, past: Value | None, bias: Value | None
) -> Sequence[Value]:
    _refuse(node, "past_present_share_buffer", "do_rotary")
    parts = _split(projected, node.attribute("qkv_hidden_sizes", ()) or [projected.shape[-1] // 3] * 3)
    query, key, value = (split_heads(part, node.attribute("num_heads")) for part in parts)
    if past is not None:
        key, value = appended(ops.gather(past, np.int64(0)), key), appended(ops.gather(past, np.int64(1)), value)
    results = _padded_attention(node, query, key, value, mask, bias, 0 if past is None else past.shape[3])
    return [*results, stack([key, value], 0)] if node.wants(1) else results


@converts("Attention", domain=DOMAIN)
def _(
    node: OnnxNode,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_length: Value | None = None,
) -> Sequence[Value]:
    return _self_attention(node, plus(x @ weights, bias), mask, past, attention_bias)


@converts("QAttention", domain=DOMAIN)
def _(
    node: OnnxNode,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weights_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weights_zero: Value | None = None,
    past: Value | None = None,
) -> Sequence[Value]:
    projected = scaled_matmul(node, x, weights, x_scale, weights_scale, x_zero, weights_zero, bias)
    return _self_attention(node, projected, mask, past, None)


@converts("MultiHeadAttention", domain=DOMAIN)
def _(
    node: OnnxNode,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_length: Value | None = None,
    beams: Value | None = None,
) -> Sequence[Value]:
    _refuse(node, past_sequence_length=past_length, cache_indirection=beams)
    parts = [part for given in (query, key, value) if given is not None for part in _unstacked(given)]
    if len(parts) != 3:
        raise GraphError("it needs a query, a key and a value")
    if bias is not None:  # Keys and values that come split into heads are cached ones, and have had their bias.
        width = parts[0].shape[2]
        biases = _split(bias, [width, width, bias.size - 2 * width])
        parts = [part + addend if part.rank == 3 else part for part, addend in zip(parts, biases, strict=True)]
    query, key, value = (split_heads(part, node.attribute("num_heads")) for part in parts)
    key, value = appended(past_key, key), appended(past_value, value)
    result, *scores = _padded_attention(
        node, query, key, value, mask, attention_bias, past_key.shape[2] if past_key else 0
    )
    return result, key, value, *scores


def _unstacked(x: Value) -> list[Value]:
    """The tensors that are packed in one of [batch, positions, heads, 2 or 3, width], or else `x` alone."""
    if x.rank != 5 or not isinstance(count := x.shape[3], int):
        return [x]
    shape = (*x.shape[:2], x.shape[2] * x.shape[4])
    return [ops.reshape(ops.gather(x, np.int64(place), axis=3), shape=shape) for place in range(count)]


@converts("RotaryEmbedding", domain=DOMAIN)
def _(node: OnnxNode, x: Value, positions: Value, cosines: Value, sines: Value) -> Value:
    _refuse(node, "is_packed_batching")
    if positions.rank < 2:
        positions = ops.reshape(positions, shape=()) + ops.iota(size=x.shape[-2])
    return rotary_embedding(node, x, cosines, sines, positions, x.shape[-1] // (2 * cosines.shape[1]))


@converts("GroupQueryAttention", domain=DOMAIN)
def _(
    node: OnnxNode,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_places: Value,
    total_input: Value,
    cosines: Value | None = None,
    sines: Value | None = None,
    positions: Value | None = None,
    bias: Value | None = None,
    sinks: Value | None = None,
    key_scale: Value | None = None,
    value_scale: Value | None = None,
    query_norm: Value | None = None,
    key_norm: Value | None = None,
    query_lengths: Value | None = None,
) -> Sequence[Value]:
    """Each batch entry has its own number of cached keys. The cache is a buffer that grows only when it must."""
    _refuse(node, "sliding_window_cache", "kv_cache_bit_width", k_scale=key_scale, v_scale=value_scale)
    heads = [node.attribute(name) for name in ("num_heads", "kv_num_heads", "kv_num_heads")]
    packed = key is None or value is None
    parts: Any = (
        _split(query, [query.shape[2] // sum(heads) * count for count in heads]) if packed else (query, key, value)
    )
    query, key, value = map(split_heads, parts, heads)
    queries, total, dtype = query.shape[2], node.size(total_input), query.dtype
    ends = for_each_batch(last_places) + 1
    # A first prompt is padded on the right, so that an entry may end before the queries do.
    cached = ops.maximum(ends - (queries if query_lengths is None else for_each_batch(query_lengths)), 0)
    places = query_places(queries, cached)
    query, key = _normalised(node, query, query_norm, "q"), _normalised(node, key, key_norm, "k")
    if node.attribute("do_rotary", 0):
        positions = positions or ops.reshape(places, shape=(places.shape[0], queries))
        cosines, sines = ops.gather(cosines, positions), ops.gather(sines, positions)
        interleaved = node.attribute("rotary_interleaved", 0)
        query, key = (rotated(x, cosines, sines, interleaved, 2 * cosines.shape[-1]) for x in (query, key))
    capacity = total if past_key is None else maximum(total, past_key.shape[2])
    key, value = _written(past_key, key, cached, capacity), _written(past_value, value, cached, capacity)
    keys = ops.iota(size=total)
    visible = (keys < ends) & (keys <= places) if node.attribute("causal", 1) else keys < ends
    if (window := node.attribute("local_window_size", -1)) >= 0:
        visible = visible & (keys > places - window)
    if sinks is None and node.attribute("smooth_softmax", -1) == 1:
        sinks = ops.full([heads[0]], 0, dtype)
    result, scores = attend(
        query,
        ops.slice_axis(key, 2, 0, total),
        ops.slice_axis(value, 2, 0, total),
        masked(bias and ops.slice_axis(bias, 3, 0, total), visible, dtype),
        scale=node.attribute("scale", None),
        zero_masked_rows=window >= 0,
        softcap=node.attribute("softcap", 0.0),
        sinks=sinks,
        spell_out=node.wants(3),
    )
    return merge_heads(result), key, value, *(scores[3:] if node.attribute("qk_output", 0) == 2 else scores[:1])


def _normalised(node: OnnxNode, x: Value, scale: Value | None, letter: str) -> Value:
    epsilon = node.attribute(f"{letter}_norm_epsilon", node.attribute("qk_norm_epsilon", 1e-6))
    return x if scale is None else ops.rms_norm(x, scale, epsilon=epsilon)


def _written(past: Value | None, new: Value, cached: Value, capacity: Dimension) -> Value:
    """A cache of this capacity: the `cached` rows of `past`, then those of `new`, then zeros."""
    count, shape = new.shape[2], replaced(new.shape, 2, capacity)
    rows = ops.unsqueeze(ops.iota(size=capacity), 1) - cached
    fresh = ops.gather_elements(new, ops.broadcast_to(ops.clip(rows, 0, count - 1), shape=shape), axis=2)
    old = 0 if past is None else ops.pad(past, low=(0, 0, 0, 0), high=(0, 0, capacity - past.shape[2], 0))
    return ops.where(rows < 0, old, ops.where(rows < count, fresh, 0))
