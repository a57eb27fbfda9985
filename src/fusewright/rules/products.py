"""Fewer and larger matrix products."""

from __future__ import annotations

import numpy as np

from fusewright import ops
from fusewright.ir import Array, Node, Shape, Value
from fusewright.ir.dimensions import product
from fusewright.rewrite import ANY, Match, constant, need, rule
from fusewright.rules.affine import dense
from fusewright.rules.spellings import is_expendable

LARGEST_MERGED_BYTES = 2**24
"""Past this a product is long enough by itself, and merging would only copy its weights."""


@rule(
    lambda x, weights, bias, shape: ops.reshape(dense(ops.reshape(x, shape=ANY).shared(), weights, bias), shape=shape)
)
def multiply_without_flattening(x: Value, weights: Value, bias: Value | None, shape: Shape) -> Value | None:
    """Gives a dense layer its rows in their final shape, instead of flattening them and restoring them after it."""
    rows = (*shape[:-1], weights.shape[0])
    if shape[-1:] != weights.shape[1:] or product(rows) != x.size or not weights.size:
        return None
    if bias is None:
        return ops.reshaped(x, rows) @ weights
    by_column = bias.size == 1 or bias.shape[-1] == bias.size == weights.shape[1]
    need(by_column, "the bias has more than one number for each column")
    return ops.reshaped(x, rows) @ weights + ops.reshape(bias, shape=[-1])


@rule(lambda x, weights: x @ constant(weights).where(rank=2))
def merge_sibling_matmuls(x: Value, match: Match) -> dict[Value, Value] | None:
    """Multiplies once, by the weights side by side, where several dense layers read one value."""
    if _layer(match.nodes[0], x, match) is None:
        return None
    layers = [layer for user in match.users(x) if (layer := _layer(user, x, match))]
    if len(layers) < 2:
        return None
    results, weights, biases = zip(*layers, strict=True)
    is_small = sum(part.nbytes for part in weights) <= LARGEST_MERGED_BYTES
    need(is_small, "together the weights are over 16 MiB, so merging them would gain nothing")
    merged = x @ ops.constant(np.concatenate(weights, axis=1))
    if any(bias.any() for bias in biases):
        merged += ops.constant(np.concatenate(biases))
    edges = np.cumsum([0, *(part.shape[1] for part in weights)]).tolist()
    return {old: ops.slice_axis(merged, -1, *edges[place : place + 2]) for place, old in enumerate(results)}


def _layer(node: Node, x: Value, match: Match) -> tuple[Value, Array, Array] | None:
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
    return node.output, weights.constant, np.zeros(weights.constant.shape[1], weights.dtype)
