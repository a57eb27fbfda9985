"""Finding attention, whichever way its scale, mask and heads were written."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.ir import Shape, Value
from fusewright.rewrite import ANY, Match, as_query, either, need, optional, rule
from fusewright.rules.spellings import number, reshaped, stretched


def _scaled(x: Any, factor: Any, divisor: Any) -> Any:
    return either(x * number(factor), x / number(divisor))


def _attention(
    query: Any, keys: Any, value: Any, product: Any, factor: Any, divisor: Any,
    bias: Any, seen: Any, unseen: Any, fill: Any, scores: Any, axis: Any, guarded: Any,
) -> Any:  # fmt: skip
    plain = optional(ops.reshape, (query @ keys).named(product))
    scaled = either(_scaled(plain, factor, divisor), plain)
    filled = either(ops.where(seen, scaled, number(fill)), ops.where(unseen, number(fill), scaled))
    weights = ops.softmax(optional(ops.reshape, either(scaled + bias, filled, scaled).named(scores)), axis=axis)
    without_nan = ops.where(ops.equal(weights, weights), weights, 0).named(guarded)
    return optional(ops.reshape, either(weights, without_nan)) @ value


@rule(_attention)
def recognise_attention(query: Value, keys: Value, value: Value, guarded: Value | None, match: Match) -> Value:
    """Finds `softmax(query @ keys * scale + mask) @ value`, with a mask of either kind and a guard against NaN."""
    need(0 < _scale(match) < math.inf, "the scale is not a positive number")
    stack = _common_stack(match)
    (query, query_scale), (keys, key_scale) = _unscaled(query, match), _unscaled(keys, match)
    operands = [_in_four_axes(x, stack, match) for x in (query, ops.move_axis(keys, -1, -2), value)]
    result = ops.attention(*operands, scale=_scale(match) * query_scale * key_scale, **_masking(match))
    if guarded:
        # A row of weights that the guard zeroes gives `0 @ value`. Any other NaN comes from `value`, and stays.
        result = ops.where(ops.equal(result, result), result, ops.reduce_sum(operands[2] * 0, axes=2, keepdims=True))
    return reshaped(result, match.output.shape)


def _common_stack(match: Match) -> Shape:
    """The sizes before the last two axes, for all operands alike."""
    query, keys, value, scores = (match[name] for name in ("query", "keys", "value", "scores"))
    need(min(query.rank, keys.rank, value.rank) >= 2, "an operand is a vector")
    need(value.shape[-2] == keys.shape[-1], "keys and values may differ in number")
    need(scores.shape[-2:-1] == match.output.shape[-2:-1] == query.shape[-2:-1], "the mask may add queries")
    stack = match.output.shape[:-2]
    for node in match.nodes:
        if node.op is ops.softmax:
            need(match["axis"] == node.output.rank - 1, "the softmax does not run over the keys")
        if node.op is ops.reshape:
            need(node.output.shape[-2:] == node.inputs[0].shape[-2:], "a reshape mixes queries and keys")
            alike = all(x.shape[:-2] == match.output.shape[:-2] for x in (query, keys, value))
            need(alike and scores.size == match["product"].size, "the matrices are both regrouped and broadcast")
            stack = scores.shape[:-2]
    need(len(stack) <= 2, "the operands have more than four axes")
    return stack


def _in_four_axes(x: Value, stack: Shape, match: Match) -> Value:
    whole = stretched(x, (*match.output.shape[:-2], *x.shape[-2:]))
    return reshaped(whole, (*(1, 1, *stack)[-2:], *x.shape[-2:]))


def _masking(match: Match) -> dict[str, Any]:
    """The operand and attributes of attention that hide keys as the match does."""
    if match["fill"] is None:
        return {"mask": match["bias"]}
    seen, unseen, fill = match["seen"], match["unseen"], float(match["fill"].constant)
    array = (seen or unseen).constant
    if fill == -math.inf and array is not None and array.shape[-2:] == match["product"].shape[-2:] and array.size:
        array = array if seen else ~array
        offset = int(array[(0,) * (array.ndim - 1)].sum()) - 1
        if (array == np.tri(array.shape[-2], array.shape[-1], offset, bool)).all():
            return {"causal": offset}
    return {"mask": seen or ~unseen, "fill": fill}


SCALED = as_query(_scaled)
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


def _repeated_heads(query: Any, key: Any, value: Any, repeated: Any, settings: Any, mask: Any = None) -> Any:
    key, value = (ops.reshape(ops.broadcast_to(x, shape=repeated), shape=ANY) for x in (key, value))
    return ops.attention(query, key, value, mask, **settings)


@rule(_repeated_heads, shared=True)
def share_key_heads(query: Value, key: Value, value: Value, mask: Any, settings: Any, match: Match) -> Value:
    """Lets attention share the heads of keys and values that were repeated for it."""
    need(len(match["repeated"]) == 5, "what is repeated is not the heads")
    batch, heads, copies, *matrix = match["repeated"]
    need(key.shape == value.shape == (batch, heads, 1, *matrix), "what is repeated is not the heads")
    merged = (batch, heads * copies, *matrix)
    need(all(x.shape == merged for x in match.nodes[0].inputs[1:3]), "the copies are not merged with the heads")
    return ops.attention(query, ops.squeeze(key, 2), ops.squeeze(value, 2), mask, **settings)
