"""Softmax, the norms and attention."""

from __future__ import annotations

import numpy as np

from fusewright.errors import GraphError
from fusewright.ir import Dimension, Node, Value, composite
from fusewright.ops.elementwise import equal, exp, log, sqrt, where
from fusewright.ops.linear import matmul
from fusewright.ops.movement import along_axis, assume_shape, broadcast_to, move_axis, reshape, respell_axis, unsqueeze
from fusewright.ops.reductions import Axes, reduce_max, reduce_mean, reduce_sum, respell_axes, sum_to_shape
from fusewright.ops.sources import iota


@composite
def softmax(x: Value, *, axis: int = -1) -> Value:
    weights = exp(x - reduce_max(x, axes=axis, keepdims=True))
    return weights * (1 / reduce_sum(weights, axes=axis, keepdims=True))


@softmax.differentiates
def _(node: Node, gradient: Value) -> list[Value]:
    return [node.output * (gradient - reduce_sum(gradient * node.output, axes=node.attributes["axis"], keepdims=True))]


@composite
def log_softmax(x: Value, *, axis: int = -1) -> Value:
    shifted = x - reduce_max(x, axes=axis, keepdims=True)
    return shifted - log(reduce_sum(exp(shifted), axes=axis, keepdims=True))


@log_softmax.differentiates
def _(node: Node, gradient: Value) -> list[Value]:
    return [gradient - exp(node.output) * reduce_sum(gradient, axes=node.attributes["axis"], keepdims=True)]


def inverse_root_mean_square(x: Value, axes: Axes, epsilon: float) -> Value:
    return 1 / sqrt(reduce_mean(x * x, axes=axes, keepdims=True) + epsilon)


@composite
def rms_norm(x: Value, scale: Value | None = None, *, axes: Axes = -1, epsilon: float = 1e-5) -> Value:
    """`x` over its root mean square along `axes`, times `scale`, which broadcasts."""
    x = x * inverse_root_mean_square(x, axes, epsilon)
    return x if scale is None else x * scale


@rms_norm.differentiates
def _(node: Node, gradient: Value) -> list[Value]:
    (x, scale), axes = node.inputs, node.attributes["axes"]
    factor = inverse_root_mean_square(x, **node.attributes)
    unit, to_unit = x * factor, sum_to_shape(gradient if scale is None else gradient * scale, x.shape)
    return [(to_unit - unit * reduce_mean(to_unit * unit, axes=axes, keepdims=True)) * factor, gradient * unit]


@composite
def layer_norm(
    x: Value, scale: Value | None = None, bias: Value | None = None, *, axes: Axes = -1, epsilon: float = 1e-5
) -> Value:
    """`x` with mean 0 and variance 1 along `axes`, times `scale`, plus `bias`. Instance and group norms use it too."""
    x = rms_norm(x - reduce_mean(x, axes=axes, keepdims=True), scale, axes=axes, epsilon=epsilon)
    return x if bias is None else x + bias


@composite
def batch_norm(x: Value, scale: Value, bias: Value, mean: Value, variance: Value, *, epsilon: float = 1e-5) -> Value:
    """Normalises axis 1 with given statistics."""
    factor = scale / sqrt(variance + epsilon)
    return (x - along_axis(mean, 1, x.rank)) * along_axis(factor, 1, x.rank) + along_axis(bias, 1, x.rank)


@composite
def attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    *,
    scale: float,
    causal: Dimension | None = None,
    zero_masked_rows: bool = False,
    fill: float = -np.inf,
) -> Value:
    """`softmax(query @ key.T * scale + mask) @ value` on tensors of [batch, heads, positions, width].

    Consecutive heads of `query` share a head of `key` and `value` if those have fewer. `mask` stretches to
    [batch, heads, queries, keys]; a boolean one is not added, but puts `fill` in place of the scores where it is false.
    With a size for `causal`, query `i` sees the keys up to `i + causal`.
    A query whose scores are all minus infinity gives NaN, or zeros with `zero_masked_rows`.
    """
    if not query.rank == key.rank == value.rank == 4:
        raise GraphError("query, key and value need four axes each")
    key, value = _for_each_head(query, key, value)
    return _attention_weights(query, key, mask, scale, causal, zero_masked_rows, fill) @ value


@attention.differentiates
def _(node: Node, gradient: Value) -> list[Value]:
    """The weights are computed again, so the forward pass need not store them."""
    query, shared_key, shared_value, mask = node.inputs
    key, value = _for_each_head(query, shared_key, shared_value)
    weights = _attention_weights(query, key, mask, **node.attributes)
    to_scores = weights * (
        gradient @ move_axis(value, 2, 3) - reduce_sum(gradient * node.output, axes=3, keepdims=True)
    )
    if mask is not None and mask.dtype == np.bool_:
        to_scores = where(mask, to_scores, 0)
    to_query, to_key = (
        part * node.attributes["scale"] for part in (to_scores @ key, move_axis(to_scores, 2, 3) @ query)
    )
    to_value, heads = move_axis(weights, 2, 3) @ gradient, shared_key.shape[1]
    return [to_query, _sum_heads(to_key, heads), _sum_heads(to_value, heads), to_scores]


def _for_each_head(query: Value, key: Value, value: Value) -> tuple[Value, Value]:
    batch, heads, _, width = query.shape
    key = assume_shape(key, shape=(batch, *key.shape[1:3], width))
    value = assume_shape(value, shape=(*key.shape[:3], value.shape[3]))
    return _repeat_heads(key, heads), _repeat_heads(value, heads)


def _attention_weights(
    query: Value,
    key: Value,
    mask: Value | None,
    scale: float,
    causal: Dimension | None,
    zero_masked_rows: bool,
    fill: float,
) -> Value:
    scores = matmul(query, move_axis(key, 2, 3)) * scale
    if mask is not None:
        mask = broadcast_to(mask, shape=scores.shape)
        scores = where(mask, scores, fill) if mask.dtype == np.bool_ else scores + mask
    if causal is not None:
        scores = where(iota(size=key.shape[2]) <= unsqueeze(iota(size=query.shape[2]), 1) + causal, scores, -np.inf)
    if not zero_masked_rows:
        return softmax(scores)
    masked = equal(reduce_max(scores, axes=-1, keepdims=True), -np.inf)
    return where(masked, 0, softmax(where(masked, 0, scores)))


def _repeat_heads(x: Value, heads: Dimension) -> Value:
    batch, shared, *rest = x.shape
    if shared == heads:
        return x
    return reshape(
        broadcast_to(unsqueeze(x, 2), shape=(batch, shared, heads // shared, *rest)), shape=(batch, heads, *rest)
    )


def _sum_heads(x: Value, shared: Dimension) -> Value:
    batch, heads, *rest = x.shape
    if shared == heads:
        return x
    return reduce_sum(reshape(x, shape=(batch, shared, heads // shared, *rest)), axes=2)


softmax.normaliser = log_softmax.normaliser = respell_axis
rms_norm.normaliser = layer_norm.normaliser = respell_axes
