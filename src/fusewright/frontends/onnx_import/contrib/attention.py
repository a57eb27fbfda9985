"""The attention ops of com.microsoft."""

from __future__ import annotations

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.contrib import DOMAIN
from fusewright.frontends.onnx_import.contrib.fused import plus
from fusewright.frontends.onnx_import.contrib.quantised import scaled_matmul
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.ops.attention import (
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
from fusewright.frontends.onnx_import.registry import converts
from fusewright.frontends.shape_arithmetic import is_equal
from fusewright.ir import Dimension, Value
from fusewright.ir.dimensions import maximum
from fusewright.ops.kv_cache import write_cache
from fusewright.ops.movement import pad_axis, replaced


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
    queries, keys, penalty = query.shape[2], key.shape[2], node.number("mask_filter_value", -10000.0)
    if mask is not None:
        bias = masked(bias, _unpadded(mask, query.shape[0], queries, keys), query.dtype, penalty)
    causal = past if node.flag("unidirectional") else None
    if causal is not None and keys != past + queries:  # The last query sees every key, even those that come after it.
        places = query_places(queries, past)
        visible = (ops.iota(size=keys) <= places) | ops.equal(places, past + queries - 1)
        bias, causal = masked(bias, visible, query.dtype), None
    result, scores = attend(
        query, key, value, bias, scale=node.number("scale", 0.0), causal=causal, spell_out=node.wants(3)
    )
    lowest = float(ml_dtypes.finfo(query.dtype).min)  # What ONNX Runtime gives for the keys after a query.
    return [merge_heads(result), *(ops.maximum(biased, lowest) for biased in scores[2:3])]


def _self_attention(
    node: OnnxNode, projected: Value, mask: Value | None, past: Value | None, bias: Value | None
) -> Sequence[Value]:
    node.refuse(past_present_share_buffer=node.flag("past_present_share_buffer"), do_rotary=node.flag("do_rotary"))
    node.ignore("rotary_embedding_dim")
    parts = _split(projected, node.integers("qkv_hidden_sizes", ()) or [projected.shape[-1] // 3] * 3)
    query, key, value = (split_heads(part, node.integer("num_heads")) for part in parts)
    if past is not None:
        key, value = appended(ops.gather(past, np.int64(0)), key), appended(ops.gather(past, np.int64(1)), value)
    results = _padded_attention(node, query, key, value, mask, bias, 0 if past is None else past.shape[3])
    return [*results, ops.stack([key, value], 0)] if node.wants(1) else results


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
    node.refuse(past_sequence_length=past_length)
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
    node.refuse(cache_indirection=beams)
    parts = [part for given in (query, key, value) if given is not None for part in _unstacked(given)]
    if len(parts) != 3:
        raise GraphError("it needs a query, a key and a value")
    if bias is not None:  # Keys and values that come split into heads are cached ones, and have had their bias.
        width = parts[0].shape[2]
        biases = _split(bias, [width, width, bias.size - 2 * width])
        parts = [part + addend if part.rank == 3 else part for part, addend in zip(parts, biases, strict=True)]
    query, key, value = (split_heads(part, node.integer("num_heads")) for part in parts)
    past: Dimension = past_key.shape[2] if past_key else 0
    if past_length is None:
        caches = key, value = appended(past_key, key), appended(past_value, value)
    else:  # The caches are buffers, of which only the start is in use.
        capacity, past = past, node.size(past_length)
        total, start = past + key.shape[2], ops.as_value(past, np.int64)
        caches = _written(past_key, key, start, capacity), _written(past_value, value, start, capacity)
        key, value = (ops.slice_axis(cache, 2, 0, total) for cache in caches)
    result, *scores = _padded_attention(node, query, key, value, mask, attention_bias, past)
    return result, *caches, *scores


def _unstacked(x: Value) -> list[Value]:
    """The tensors that are packed in one of [batch, positions, heads, 2 or 3, width], or else `x` alone."""
    if x.rank != 5 or not isinstance(count := x.shape[3], int):
        return [x]
    shape = (*x.shape[:2], x.shape[2] * x.shape[4])
    return [ops.reshape(ops.gather(x, np.int64(place), axis=3), shape=shape) for place in range(count)]


@converts("RotaryEmbedding", domain=DOMAIN)
def _(node: OnnxNode, x: Value, positions: Value, cosines: Value, sines: Value) -> Value:
    node.refuse(is_packed_batching=node.flag("is_packed_batching"))
    node.ignore("scale")  # ONNX Runtime does, too.
    if positions.rank < 2:
        positions = ops.reshape(positions, shape=()) + ops.iota(size=x.shape[-2])
    return rotary_embedding(node, x, cosines, sines, positions, heads=x.shape[-1] // (2 * cosines.shape[1]))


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
    node.refuse(
        sliding_window_cache=node.flag("sliding_window_cache"),
        kv_cache_bit_width=node.integer("kv_cache_bit_width", 0),
        k_quant_type=node.text("k_quant_type", "NONE") != "NONE",
        v_quant_type=node.text("v_quant_type", "NONE") != "NONE",
        k_scale=key_scale,
        v_scale=value_scale,
    )
    heads = [node.integer(name) for name in ("num_heads", "kv_num_heads", "kv_num_heads")]
    if key is None or value is None:
        query, key, value = _split(query, [query.shape[2] // sum(heads) * count for count in heads])
    query, key, value = map(split_heads, (query, key, value), heads)
    queries, total, dtype = query.shape[2], node.size(total_input), query.dtype
    ends = for_each_batch(last_places) + 1
    # A first prompt is padded on the right, so that an entry may end before the queries do.
    cached = ops.maximum(ends - (queries if query_lengths is None else for_each_batch(query_lengths)), 0)
    places = query_places(queries, cached)
    epsilon = node.number("qk_norm_epsilon", 1e-6)
    query = _normalised(query, query_norm, node.number("q_norm_epsilon", epsilon))
    key = _normalised(key, key_norm, node.number("k_norm_epsilon", epsilon))
    interleaved = node.flag("rotary_interleaved")
    if node.flag("do_rotary"):
        if positions is None:
            positions = ops.reshape(places, shape=(places.shape[0], queries))
        else:
            positions = _stated_positions(positions, queries, 0 if query_lengths else is_equal(queries, total))
        query, key = (_turned(x, cosines, sines, positions, interleaved) for x in (query, key))
    if (new := key.shape[2]) != queries and query_lengths is None:
        # A layer that shares another's cache brings no keys, and finds those of its own positions there.
        cached = ops.maximum(ends - new, 0)
        key, value = (pad_axis(x, 2, 0, queries - new) for x in (key, value))
    capacity = total if past_key is None else maximum(total, past_key.shape[2])
    key, value = _written(past_key, key, cached, capacity), _written(past_value, value, cached, capacity)
    keys = ops.iota(size=total)
    visible = (keys < ends) & (keys <= places) if node.flag("causal", True) else keys < ends
    if (window := node.integer("local_window_size", -1)) >= 0:
        visible = visible & (keys > ops.minimum(places, ends - 1) - window)
    # The mask says this too, but a size lets the kernel skip the keys that no query of a block sees.
    skips = node.flag("causal", True) and query_lengths is None and not node.wants(3)
    if node.integer("smooth_softmax", -1) == 1 and sinks is None:
        sinks = ops.full([heads[0]], 0, dtype)
    result, scores = attend(
        query,
        ops.slice_axis(key, 2, 0, total),
        ops.slice_axis(value, 2, 0, total),
        masked(bias and ops.slice_axis(bias, 3, 0, total), visible, dtype),
        scale=node.number("scale", 0.0),
        causal=total - queries if skips else None,
        zero_masked_rows=window == 0,
        softcap=max(node.number("softcap", 0.0), 0.0),
        sinks=sinks,
        spell_out=node.wants(3),
    )
    stage = node.integer("qk_output", 0)  # 1 is before the softmax, and 2 after it.
    reported = [ops.where(visible, scores[stage + 1], 0)] if scores and stage in (1, 2) else []
    return merge_heads(result), key, value, *reported


def _normalised(x: Value, scale: Value | None, epsilon: float) -> Value:
    return x if scale is None else ops.rms_norm(x, scale, epsilon=epsilon)


def _stated_positions(positions: Value, queries: Dimension, is_first_prompt: Dimension) -> Value:
    """For a first prompt, the whole batch counts on from the first element of `position_ids`."""
    counted = ops.slice(positions, starts=(0, 0), sizes=(1, 1)) + ops.iota(size=queries)
    return ops.where(ops.as_value(is_first_prompt, np.bool_), counted, ops.slice_axis(positions, 1, 0, queries))


def _turned(x: Value, cosines: Value | None, sines: Value | None, positions: Value, interleaved: bool) -> Value:
    if cosines is None or sines is None:
        raise GraphError("do_rotary needs cos_cache and sin_cache")
    positions = positions if positions.shape[1] == x.shape[2] else ops.slice_axis(positions, 1, 0, x.shape[2])
    return rotated(x, ops.gather(cosines, positions), ops.gather(sines, positions), interleaved, 2 * cosines.shape[-1])


def _written(past: Value | None, new: Value, cached: Value, capacity: Dimension) -> Value:
    past = past or ops.full(replaced(new.shape, 2, 0), 0, new.dtype)
    return write_cache(past, new, ops.flattened(cached), length=capacity)
