"""Attention, rotary embeddings and key-value caches."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.ops.precision import widened
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import Dimension, Shape, Value
from fusewright.ir.dimensions import product
from fusewright.ops.movement import normal_axis, replaced


def split_heads(x: Value, heads: Dimension) -> Value:
    """[batch, positions, heads * width] as [batch, heads, positions, width]. A tensor of four axes is that already."""
    if x.rank == 4:
        return x
    if x.rank != 3 or heads == 0:
        raise GraphError(f"{x.type} cannot be split into {heads} heads")
    return ops.move_axis(ops.reshape(x, shape=(*x.shape[:2], heads, x.shape[2] // heads)), 2, 1)


def merge_heads(x: Value) -> Value:
    batch, heads, positions, width = x.shape
    return ops.reshape(ops.move_axis(x, 1, 2), shape=(batch, positions, heads * width))


def appended(past: Value | None, new: Value) -> Value:
    return new if past is None else ops.concatenate(past, new, axis=2)


def for_each_batch(vector: Value) -> Value:
    """One integer a batch entry, shaped to broadcast over scores."""
    return ops.along_axis(ops.as_dtype(vector, np.int64), 0, 4)


def masked(bias: Value | None, visible: Value, dtype: DTypeLike, penalty: float = -np.inf) -> Value:
    """What to add to the scores: `bias`, and `penalty` where a key is not visible."""
    added = ops.where(visible, np.zeros((), dtype), np.array(penalty, dtype))
    return added if bias is None else bias + added


def attend(
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None,
    *,
    scale: float,
    causal: Dimension | None = None,
    zero_masked_rows: bool = False,
    softcap: float = 0.0,
    sinks: Value | None = None,
    spell_out: bool = False,
) -> tuple[Value, list[Value]]:
    """`ops.attention`, or its steps where the options ask for more.

    A `scale` of 0 stands for the usual one. `sinks` are one further score a head, for a key of no value. With
    `spell_out`, the second result holds the scores: raw, capped, biased, and as weights.
    """
    batch, heads, queries, width = query.shape
    if not scale:
        known = isinstance(width, int)
        query = query if known else query / ops.sqrt(ops.as_value(width, query.dtype))
        scale = 1 / math.sqrt(max(width, 1)) if isinstance(width, int) else 1.0
    value = ops.as_dtype(value, query.dtype)
    if not softcap and sinks is None and not spell_out:
        return ops.attention(query, key, value, bias, scale=scale, causal=causal, zero_masked_rows=zero_masked_rows), []
    (shared, keys), dtype = key.shape[1:3], query.dtype
    query, key, value, bias, sinks = (
        widened(query),
        widened(key),
        widened(value),
        bias and widened(bias),
        sinks and widened(sinks),
    )

    def by_shared_head(rows: Value, matrix: Value) -> Value:
        grouped = ops.reshape(rows, shape=(batch, shared, heads // shared * queries, rows.shape[3]))
        return ops.reshape(grouped @ matrix, shape=(batch, heads, queries, matrix.shape[3]))

    raw = by_shared_head(query, ops.move_axis(key, 2, 3)) * scale
    capped = ops.tanh(raw / softcap) * softcap if softcap else raw
    if causal is not None:
        bias = masked(bias, ops.iota(size=keys) <= query_places(queries, causal), query.dtype)
    scores = capped if bias is None else capped + ops.broadcast_to(bias, shape=capped.shape)
    if sinks is None:
        weights = ops.softmax(scores)
    else:
        column = ops.broadcast_to(ops.along_axis(sinks, 1, 4), shape=(batch, heads, queries, 1))
        weights = ops.slice_axis(ops.softmax(ops.concatenate(scores, column, axis=3)), 3, 0, keys)
    if zero_masked_rows:
        weights = ops.where(ops.equal(ops.reduce_max(scores, axes=3, keepdims=True), -np.inf), 0, weights)
    result, *stages = (ops.as_dtype(x, dtype) for x in (by_shared_head(weights, value), raw, capped, scores, weights))
    return result, stages


def query_places(queries: Dimension, offset: Value | Dimension) -> Value:
    """A column that says where among the keys each query stands."""
    return ops.unsqueeze(ops.iota(size=queries), 1) + offset


@converts("Attention")
def _(
    node: OnnxNode,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
) -> Sequence[Value]:
    node.ignore("softmax_precision")  # It is computed in float32 at least.
    packed, dtype = query.rank == 3, query.dtype
    query = split_heads(query, node.integer("q_num_heads", 0))
    key, value = (
        appended(past, split_heads(new, node.integer("kv_num_heads", 0)))
        for past, new in ((past_key, key), (past_value, value))
    )
    queries, keys = query.shape[2], key.shape[2]
    bias = None if mask is None else _mask_as_bias(mask, keys, dtype)
    offset: Value | Dimension = 0 if past_key is None else past_key.shape[2]
    if lengths is not None:
        bias = masked(bias, ops.iota(size=keys) < for_each_batch(lengths), dtype)
        offset = for_each_batch(lengths) - queries if past_key is None else offset
    ahead = ops.iota(size=keys) - query_places(queries, offset)
    left, right = node.integer("left_window_size", -1), node.integer("right_window_size", -1)
    right = 0 if node.flag("is_causal") else right
    causal = None
    if left >= 0:
        bias = masked(bias, ahead >= -left, dtype)
    if right >= 0 and isinstance(offset, Value):
        bias = masked(bias, ahead <= right, dtype)
    elif right >= 0:
        causal = offset + right
    result, scores = attend(
        query,
        key,
        value,
        bias,
        scale=node.number("scale", 0.0),
        causal=causal,
        zero_masked_rows=bias is not None,
        softcap=node.number("softcap", 0.0),
        spell_out=node.wants(3),
    )
    stage = node.integer("qk_matmul_output_mode", 0)
    return merge_heads(result) if packed else result, key, value, *scores[stage : stage + 1]


def _mask_as_bias(mask: Value, keys: Dimension, dtype: DTypeLike) -> Value:
    """The keys past the end of a short mask are hidden."""
    bias = masked(None, mask, dtype) if mask.dtype == np.bool_ else ops.as_dtype(mask, dtype)
    if not bias.rank or bias.shape[-1] == keys:
        return bias
    none: Shape = (0,) * bias.rank
    return ops.pad(bias, np.array(-np.inf, dtype), low=none, high=(*none[1:], keys - bias.shape[-1]))


def rotated(x: Value, cosines: Value, sines: Value, interleaved: bool, width: Dimension = 0) -> Value:
    """Turns pairs among the first `width` features of [batch, heads, positions, features], or among all.

    The tables are [batch, positions, width / 2], and may lack the batch.
    """
    half = (width or x.shape[3]) // 2
    cosines, sines = (ops.unsqueeze(ops.slice_axis(table, -1, 0, half), -3) for table in (cosines, sines))
    if interleaved:
        first, second = ops.slice_axis(x, 3, 0, 2 * half, 2), ops.slice_axis(x, 3, 1, 2 * half, 2)
    else:
        first, second = ops.slice_axis(x, 3, 0, half), ops.slice_axis(x, 3, half, 2 * half)
    parts = [first * cosines - second * sines, first * sines + second * cosines]
    if interleaved:
        parts = [ops.reshape(ops.stack(parts, 4), shape=(*x.shape[:3], 2 * half))]
    if 2 * half != x.shape[3]:
        parts.append(ops.slice_axis(x, 3, 2 * half, x.shape[3]))
    return ops.assume_shape(ops.concatenate(*parts, axis=3), shape=x.shape)


@converts("RotaryEmbedding")
def rotary_embedding(
    node: OnnxNode, x: Value, cosines: Value, sines: Value, positions: Value | None = None, *, heads: Dimension = 0
) -> Value:
    if positions is not None:
        cosines, sines = ops.gather(cosines, positions), ops.gather(sines, positions)
    split = split_heads(x, node.integer("num_heads", 0) or heads)
    result = rotated(split, cosines, sines, node.flag("interleaved"), node.integer("rotary_embedding_dim", 0))
    return merge_heads(result) if x.rank == 3 else result


@converts("TensorScatter")
def _(node: OnnxNode, cache: Value, update: Value, starts: Value | None = None) -> Value:
    axis = normal_axis(node.integer("axis", -2), cache.rank)
    if axis == 0:
        raise GraphError("the axis cannot be that of the batch")
    capacity, count = cache.shape[axis], update.shape[axis]
    update = ops.assume_shape(update, shape=replaced(cache.shape, axis, count))
    places = ops.iota(size=count) if starts is None else ops.along_axis(starts, 0, axis + 1) + ops.iota(size=count)
    circular = node.choice("mode", "linear", "circular") == "circular"
    places = ops.modulo(places, capacity) if circular else ops.checked_index(places, size=capacity)
    lanes, rest = product(cache.shape[:axis]), cache.shape[axis + 1 :]
    rows = ops.reshape(ops.iota(size=lanes) * capacity, shape=(*cache.shape[:axis], 1)) + places
    table, new = (ops.reshape(x, shape=(lanes * x.shape[axis], *rest)) for x in (cache, update))
    return ops.reshape(ops.scatter(table, ops.flattened(rows), new), shape=cache.shape)
