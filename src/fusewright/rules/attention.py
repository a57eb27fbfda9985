"""Finding attention, whichever way its scale, mask and heads were written."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.ir import Shape, Value
from fusewright.rewrite import ANY, Match, as_query, constant, either, need, optional, rule
from fusewright.rules.spellings import number, reshaped, stretched

NEVER_SEEN = -1e30
"""A score this low gets the weight 0, as minus infinity does."""


def _scaled(pattern: Any, factor: Any, divisor: Any) -> Any:
    return either(pattern * number(factor), pattern / number(divisor))


SCALED = as_query(lambda x, factor, divisor: _scaled(x, factor, divisor))
TRANSPOSED = as_query(lambda x, permutation: ops.transpose(x, permutation=permutation))


def _scale(match: Match) -> float:
    if match["divisor"]:
        return 1 / (float(match["divisor"].constant) or math.nan)
    return float(match["factor"].constant) if match["factor"] else 1.0


def _unscaled(x: Value, match: Match) -> tuple[Value, float]:
    """`x` as a value and a positive factor, which may have been applied before a transpose."""
    transposed = next(TRANSPOSED.at(x), None)
    scaled = next(SCALED.at(transposed["x"] if transposed else x), None)
    if not scaled or not 0 < _scale(scaled) < math.inf or not match.only_user(scaled.output):
        return x, 1.0
    return transposed.nodes[0].with_inputs([scaled["x"]]).output if transposed else scaled["x"], _scale(scaled)


def _attention(
    query: Any, keys: Any, value: Any, factor: Any, divisor: Any, mask: Any, seen: Any, unseen: Any, fill: Any,
    product: Any, scores: Any, axis: Any, guarded: Any,
) -> Any:  # fmt: skip
    plain = optional(ops.reshape, (query @ keys).named(product))
    scaled = either(_scaled(plain, factor, divisor), plain)
    causal = either(ops.where(constant(seen), scaled, number(fill)), ops.where(constant(unseen), number(fill), scaled))
    masked = either(scaled + mask, causal, scaled).named(scores)
    weights = ops.softmax(optional(ops.reshape, masked), axis=axis)
    without_nan = ops.where(ops.equal(weights, weights), weights, 0).named(guarded)
    return optional(ops.reshape, either(weights, without_nan)) @ value


@rule(_attention)
def recognise_attention(
    query: Value, keys: Value, value: Value, mask: Value | None, scores: Value, axis: int, match: Match
) -> Value:
    """Finds `softmax(query @ keys * scale + mask) @ value`, with or without a guard for fully masked rows."""
    need(min(query.rank, keys.rank, value.rank) >= 2 and scores.rank <= 4, "the operands are not stacks of matrices")
    scale = _scale(match)
    need(0 < scale < math.inf, "the scale is not a positive number")
    matrix = (query.shape[-2], keys.shape[-1])
    need(value.shape[-2] == matrix[1], "keys and values may differ in number")
    for node in match.nodes:
        if node.op is ops.reshape:
            need(node.output.shape[-2:] == node.inputs[0].shape[-2:], "a reshape mixes queries and keys")
        if node.op is ops.softmax:
            need(axis == node.output.rank - 1, "the softmax does not run over the keys")
    need(scores.shape[-2:-1] == match.output.shape[-2:-1] == matrix[:1], "the mask may add queries")
    (query, query_scale), (keys, key_scale) = _unscaled(query, match), _unscaled(keys, match)
    if any(node.op is ops.reshape for node in match.nodes):
        stacks = (query.shape[:-2], keys.shape[:-2], value.shape[:-2], match.output.shape[:-2])
        regrouped = len(set(stacks)) == 1 and scores.size == match["product"].size
        need(regrouped and scores.shape[-1] == matrix[1], "the stacks of matrices are both reshaped and broadcast")
        stack = scores.shape[:-2]
        query, keys, value = (reshaped(item, (*stack, *item.shape[-2:])) for item in (query, keys, value))
    else:
        stack = match.output.shape[:-2]
    need(len(stack) <= 2, "the operands have more than four axes")
    result = ops.attention(
        _in_four_axes(query, stack),
        _in_four_axes(ops.move_axis(keys, -1, -2), stack),
        _in_four_axes(value, stack),
        mask,
        scale=scale * query_scale * key_scale,
        causal=_causal_offset(match, matrix) if match["fill"] else None,
        zero_masked_rows=match["guarded"] is not None,
    )
    return reshaped(result, match.output.shape) if len(stack) < 2 or stack != match.output.shape[:-2] else result


def _in_four_axes(x: Value, stack: Shape) -> Value:
    return reshaped(stretched(x, (*stack, *x.shape[-2:])), (*(1, 1, *stack)[-2:], *x.shape[-2:]))


def _causal_offset(match: Match, matrix: Shape) -> int:
    """How many keys past its own position a query sees, if the constant condition is a triangle."""
    seen = match["seen"].constant if match["seen"] else ~match["unseen"].constant
    need(float(match["fill"].constant) <= NEVER_SEEN, "the keys that are masked keep some weight")
    need(seen.shape[-2:] == matrix and seen.size == math.prod(matrix) > 0, "the condition is not one matrix")
    offset = int(seen.reshape(matrix)[0].sum()) - 1
    need(offset >= 0 and (seen == np.tri(*seen.shape[-2:], offset, bool)).all(), "the condition is not causal")
    return offset


def _repeated_heads(query: Any, key: Any, value: Any, repeated: Any, settings: Any, mask: Any = None) -> Any:
    key, value = (ops.reshape(ops.broadcast_to(x, shape=repeated), shape=ANY) for x in (key, value))
    return ops.attention(query, key, value, mask, **settings)


@rule(_repeated_heads)
def share_key_heads(
    query: Value, key: Value, value: Value, mask: Any, repeated: Shape, settings: Any, match: Match
) -> Value:
    """Lets attention share the heads of keys and values that were repeated for it."""
    need(len(repeated) == 5, "what is repeated is not the heads")
    batch, heads, copies, *matrix = repeated
    need(key.shape == value.shape == (batch, heads, 1, *matrix), "what is repeated is not the heads")
    merged = (batch, heads * copies, *matrix)
    need(all(item.shape == merged for item in match.nodes[0].inputs[1:3]), "the copies are not merged with the heads")
    key, value = (ops.squeeze(x, 2) for x in (key, value))
    return ops.attention(query, key, value, mask, **settings)
