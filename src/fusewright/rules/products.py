"""Fewer and larger matrix products."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusewright import ops
from fusewright.ir import Node, Value
from fusewright.rewrite import ANY, Match, constant, need, rule
from fusewright.rules.affine import dense
from fusewright.rules.spellings import is_expendable

LARGEST_MERGED_BYTES = 2**24
"""Past this a product is long enough by itself, and merging would only copy its weights."""


@rule(lambda x, weights, bias: ops.reshape(dense(ops.reshape(x, shape=ANY).shared(), weights, bias), shape=ANY))
def multiply_without_flattening(x: Value, weights: Value, bias: Value | None, match: Match) -> Value | None:
    """Removes the reshapes that flatten the rows for a dense layer and restore them after it."""
    if (x.shape[-1:], match.output.shape) != (weights.shape[:1], (*x.shape[:-1], weights.shape[1])):
        return None
    if bias is None:
        return x @ weights
    need(bias.size == 1 or bias.shape[-1] == bias.size == weights.shape[1], "the bias varies by row")
    return x @ weights + ops.reshape(bias, shape=[-1])


@rule(lambda x, weights: x @ constant(weights).where(rank=2))
def merge_sibling_matmuls(x: Value, match: Match) -> dict[Value, Value] | None:
    """Multiplies once, by the weights side by side, where several dense layers read one value."""
    own = _layer(match.nodes[0], x, match)
    if own is None:
        return None
    layers = [layer for user in match.users(x) if (layer := _layer(user, x, match))]
    results, weights, biases = zip(*(layer for layer in layers if (layer[2] is None) == (own[2] is None)), strict=True)
    if len(results) < 2:
        return None
    need(sum(part.nbytes for part in weights) <= LARGEST_MERGED_BYTES, "the weights are too large to be worth copying")
    merged = x @ ops.constant(np.concatenate(weights, axis=1))
    if own[2] is not None:
        merged += ops.constant(np.concatenate(biases))
    edges = np.cumsum([0, *(part.shape[1] for part in weights)]).tolist()
    return {old: ops.slice_axis(merged, -1, *edges[place : place + 2]) for place, old in enumerate(results)}


def _layer(node: Node, x: Value, match: Match) -> tuple[Value, Any, Any] | None:
    """The result, weights and bias of the dense layer that starts at `node`."""
    if node.op is not ops.matmul or node.inputs[0] is not x:
        return None
    weights = node.inputs[1]
    if weights.constant is None or weights.rank != 2 or not weights.size or not is_expendable(weights, match):
        return None
    user = match.only_user(node.output)
    if user and user.op is ops.add and user.output.type == node.output.type:
        for bias in user.inputs:
            if bias.constant is not None and bias.shape[-1:] == (bias.size,) == weights.shape[1:]:
                return user.output, weights.constant, bias.constant.ravel()
    return node.output, weights.constant, None
