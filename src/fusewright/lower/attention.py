"""Attention as the op that has a kernel, which reads a KV cache where it lies instead of a lengthened copy."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from fusewright import ops
from fusewright.ir import Dimension, Graph, Node, Value, rebuild
from fusewright.ir.dimensions import at_most, ceil_divide
from fusewright.kernels.attention.flash import MASK_BLOCKS, SHOWN, tiled_attention
from fusewright.machine.costs import KEY_BLOCK, LONGEST_HEAD, size_hint
from fusewright.ops.kv_cache import write_cache
from fusewright.ops.movement import pad_axis


class Cached(NamedTuple):
    new: Value
    past: Value | None = None
    starts: Value | None = None


def _taken_apart(x: Value) -> Cached:
    """The parts of keys or values that are the first positions of a cache after an update."""
    node = x.node
    if node and node.op is ops.slice and set(node.attributes["starts"]) == {0} and set(node.attributes["steps"]) == {1}:
        source = node.inputs[0]
        node = source.node if (*source.shape[:2], source.shape[3]) == (*x.shape[:2], x.shape[3]) else None
    if node and node.op is write_cache:
        past, new, starts = node.inputs
        return Cached(new, past, ops.broadcast_to(starts, shape=x.shape[:1]))
    if node and node.op is ops.concatenate and node.attributes["axis"] == 2 and len(node.inputs) == 2:
        return Cached(node.inputs[1], node.inputs[0])
    return Cached(x)


def _layout(cached: Cached) -> tuple[object, ...]:
    starts = cached.starts and cached.starts.node and cached.starts.node.inputs[0]
    return cached.new.shape[2], cached.past and cached.past.shape[2], starts


def _summary(mask: Value, fill: float) -> Value:
    """For each query and block of keys, how many scores the mask changes and how many it leaves visible."""
    if mask.dtype == np.bool_:
        counts = ops.where(mask, np.int32(SHOWN), np.int32(1 + SHOWN * (fill != -np.inf)))
    else:
        counts = ops.where(
            ops.equal(mask, 0), np.int32(SHOWN), ops.where(ops.equal(mask, -np.inf), np.int32(1), np.int32(1 + SHOWN))
        )
    blocks = ceil_divide(mask.shape[-1], KEY_BLOCK)
    padded = pad_axis(counts, -1, 0, blocks * KEY_BLOCK - mask.shape[-1])
    return ops.reduce_sum(ops.reshape(padded, shape=(*mask.shape[:-1], blocks, KEY_BLOCK)), axes=-1)


def _pays_to_summarise(mask: Value, keys: Dimension) -> bool:
    """A mask with a row for each query is dear to read in every head and layer, and often hides whole blocks."""
    applies = mask.rank > 1 and mask.shape[-1] == keys and mask.shape[-2] != 1
    return applies and bool(MASK_BLOCKS.wanted(not at_most(keys, 2 * KEY_BLOCK)))


def _lowered(
    node: Node, query: Value, key: Value, value: Value, mask: Value | None, summary: Value | None, guarded: bool
) -> Value:
    count, keys, values = key.shape[2], _taken_apart(key), _taken_apart(value)
    if _layout(keys) != _layout(values):
        keys, values = Cached(key), Cached(value)
    if mask is not None:
        mask = ops.reshape(mask, shape=(1,) * (4 - mask.rank) + mask.shape)
        mask = ops.broadcast_to(ops.move_axis(mask, 2, 3), shape=(*query.shape[:2], count, query.shape[2]))
    if summary is not None:
        summary = ops.broadcast_to(summary, shape=(*query.shape[:3], summary.shape[-1]))
    operands = query, keys.new, values.new, mask, keys.past, values.past, keys.starts, summary
    result = ops.move_axis(tiled_attention(*operands, keys=count, zero_nan_rows=guarded, **node.attributes), 1, 2)
    return result if result.shape == node.output.shape else ops.assume_shape(result, shape=node.output.shape)


def _without_repeated_heads(x: Value) -> Value:
    while x.node and x.op in (ops.reshape, ops.broadcast_to):
        source = x.node.inputs[0]
        repeats = x.op is ops.reshape or (source.rank == x.rank == 5 and source.shape[1] == x.shape[1])
        if not repeats or (source.shape[:1], source.shape[-2:]) != (x.shape[:1], x.shape[-2:]):
            break
        x = source
    return x


def _guarded_attention(node: Node) -> Value | None:
    """The attention whose rows of NaN weights a node replaces by `0 @ value`, which reads the whole cache again."""
    if node.op is not ops.where or node.inputs[1].op is not ops.attention:
        return None
    test, result, fallback = node.inputs
    if test.op is not ops.equal or test.node.inputs != (result, result) or fallback.op is not ops.reduce_sum:
        return None
    product = _without_repeated_heads(fallback.node.inputs[0]).node
    if (
        fallback.node.attributes != {"axes": (2,), "keepdims": True}
        or product is None
        or product.op is not ops.multiply
    ):
        return None
    value, zero = product.inputs
    is_zero = zero.constant is not None and not zero.constant.any() and node.output.shape == result.shape
    return (
        result if is_zero and _without_repeated_heads(value) is _without_repeated_heads(result.node.inputs[2]) else None
    )


def _has_short_heads(node: Node) -> bool:
    """Attention among an image's channels has a few very long rows, and small scores. Plain products suit that."""
    queries, depth = node.inputs[0].shape[2:]
    return size_hint(depth, 0) <= max(LONGEST_HEAD, size_hint(queries, 0))


def lower_attention(graph: Graph) -> Graph:
    lowerings: dict[Value, Callable[..., Value]] = {}
    summarise = cache(_summary)

    def transform(node: Node, inputs: list[Value]) -> Value | None:
        if node.op is ops.attention and node.output.dtype == np.float32 and _has_short_heads(node):
            query, key, value, mask = inputs
            summary = (
                summarise(mask, node.attributes["fill"]) if mask and _pays_to_summarise(mask, key.shape[2]) else None
            )
            lowerings[node.output] = partial(_lowered, node, query, key, value, mask, summary)
            return lowerings[node.output](guarded=False)
        if (result := _guarded_attention(node)) in lowerings:
            return lowerings[result](guarded=True)
        return None

    return rebuild(graph, transform) if any(node.op is ops.attention for node in graph.nodes) else graph
