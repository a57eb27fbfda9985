"""Finding attention, whichever way its scale, mask and heads were written."""

from __future__ import annotations

import math

import numpy as np

from fusewright import ops
from fusewright.ir import Shape, Value
from fusewright.rewrite import ANY, Attributes, Match, Pattern, as_query, either, need, optional, rule
from fusewright.rewrite.patterns import Variable
from fusewright.rules.spellings import number, stretched


def _scaled(x: Pattern, factor: Pattern, divisor: Pattern) -> Pattern:
    return either(x * number(factor), x / number(divisor))


def _attention(
    query: Pattern, keys: Pattern, value: Pattern, product: Pattern, factor: Pattern, divisor: Pattern,
    bias: Pattern, seen: Pattern, unseen: Pattern, fill: Pattern, scores: Pattern, axis: Pattern, guarded: Pattern,
) -> Pattern:  # fmt: skip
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
    batch_shape = _batch_shape(match)
    (query, query_scale), (keys, key_scale) = _unscaled(query, match), _unscaled(keys, match)
    operands = [_in_four_axes(x, batch_shape, match) for x in (query, ops.move_axis(keys, -1, -2), value)]
    result = ops.attention(*operands, scale=_scale(match) * query_scale * key_scale, **_masking(match))
    if guarded:
        # A row of weights that the guard zeroes gives `0 @ value`. Any other NaN comes from `value`, and stays.
        result = ops.where(ops.equal(result, result), result, ops.reduce_sum(operands[2] * 0, axes=2, keepdims=True))
    return ops.reshaped(result, match.output.shape)


def _batch_shape(match: Match) -> Shape:
    """The sizes before the last two axes, for all operands alike."""
    query, keys, value, scores = (match[name] for name in ("query", "keys", "value", "scores"))
    need(min(query.rank, keys.rank, value.rank) >= 2, "the queries, keys or values have fewer than two axes")
    same_length = value.shape[-2] == keys.shape[-1]
    need(same_length, "the keys and the values may differ in length; give those two axes one name")
    same_rows = scores.shape[-2:-1] == match.output.shape[-2:-1] == query.shape[-2:-1]
    need(same_rows, "the mask may have more rows than there are queries; give those two axes one name")
    batch_shape = match.output.shape[:-2]
    for node in match.nodes:
        if node.op is ops.softmax:
            along_keys = match["axis"] == node.output.rank - 1
            need(along_keys, "the softmax does not run along the last axis, that of the keys")
        if node.op is ops.reshape:
            keeps_matrices = node.output.shape[-2:] == node.inputs[0].shape[-2:]
            need(keeps_matrices, "a reshape between the two products changes the last two axes")
            alike = all(x.shape[:-2] == match.output.shape[:-2] for x in (query, keys, value))
            regrouped_only = alike and scores.size == match["product"].size
            need(regrouped_only, "the batch and head axes are both reshaped and broadcast between the two products")
            batch_shape = scores.shape[:-2]
    need(len(batch_shape) <= 2, "the operands have more than four axes")
    return batch_shape


def _in_four_axes(x: Value, batch_shape: Shape, match: Match) -> Value:
    broadcast = stretched(x, (*match.output.shape[:-2], *x.shape[-2:]))
    return ops.reshaped(broadcast, (*(1, 1, *batch_shape)[-2:], *x.shape[-2:]))


def _masking(match: Match) -> dict[str, object]:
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


def _repeated_heads(
    query: Pattern, key: Pattern, value: Pattern, repeated: Pattern, settings: Variable, mask: Pattern | None = None
) -> Pattern:
    key, value = (ops.reshape(ops.broadcast_to(x, shape=repeated), shape=ANY) for x in (key, value))
    return ops.attention(query, key, value, mask, **settings)


@rule(_repeated_heads, shared=True)
def share_key_heads(
    query: Value, key: Value, value: Value, mask: Value | None, settings: Attributes, match: Match
) -> Value:
    """Lets attention share the heads of keys and values that were repeated for it."""
    need(len(match["repeated"]) == 5, "the keys and values are repeated along another axis than that of the heads")
    batch, heads, copies, *matrix = match["repeated"]
    repeats_heads = key.shape == value.shape == (batch, heads, 1, *matrix)
    need(repeats_heads, "the keys and values are repeated along another axis than that of the heads")
    merged = (batch, heads * copies, *matrix)
    into_heads = all(x.shape == merged for x in match.nodes[0].inputs[1:3])
    need(into_heads, "the reshape after the repetition does not give [batch, heads, length, size]")
    return ops.attention(query, ops.squeeze(key, 2), ops.squeeze(value, 2), mask, **settings)
