"""Folding batch norms, scales and shifts into the weights of the convolution or dense layer beside them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fusewright import ops
from fusewright.ir import Array, Value
from fusewright.rewrite import ANY, Match, constant, either, need, optional, rule
from fusewright.rules.spellings import is_expendable

LARGEST_INPUT_SHIFT = 8.0
"""A larger shift probably cancels an offset of the data, which must happen before products are rounded."""
SMALLEST_INPUT_SCALE = 1e-12
LARGEST_COPIED_BYTES = 2**26


class Affine(NamedTuple):
    """`x * scale + shift`, with a float64 entry for each channel."""

    scale: Array
    shift: Array

    @property
    def scales(self) -> bool:
        return bool((self.scale != 1).any())


def _affine(x: Any) -> Any:
    other = constant(ANY)
    statistics = [other] * 4
    return either(x * other, x + other, x - other, other - x, x / other, ops.batch_norm(x, *statistics, epsilon=ANY))


def _coefficients(result: Any, x: Any, axis: int) -> Affine:
    """The step from `x` to `result`, which matched `_affine`, if it varies along no other axis than `axis`."""
    node, channels = result.node, x.shape[axis]
    need(x.dtype in (np.float32, np.float64), "the folded weights would be rounded to a narrow dtype")
    need(result.shape == x.shape and isinstance(channels, int) and channels, "the constant may widen the result")
    others = [value for value in node.inputs if value is not x]
    need(len(others) == len(node.inputs) - 1, "the operands are all constants")
    arrays = [value.constant.astype(np.float64).ravel() for value in others]
    with np.errstate(all="ignore"):
        if node.op is ops.batch_norm:
            need(axis == 1, "the batch norm is along another axis")
            factor = arrays[0] / np.sqrt(arrays[3] + node.attributes["epsilon"])
            pair = factor, arrays[1] - arrays[2] * factor
        else:
            shape = (1,) * (x.rank - others[0].rank) + others[0].shape
            need(others[0].size == shape[axis], "the constant varies along another axis than the channels")
            (array,), sign = arrays, 1 if node.inputs[0] is x else -1
            pairs = {ops.multiply: (array, 0), ops.divide: (1 / array, 0), ops.add: (1, array)}
            pair = pairs.get(node.op, (sign, -sign * array))
    need(all(np.isfinite(part).all() for part in pair), "a constant is not finite")
    return Affine(*(np.broadcast_to(part, channels) for part in pair))


def _scaled(weights: Any, step: Affine, match: Match, axis: int, groups: int = 1) -> Any:
    """`weights` times the scale, whose entries run along `axis` within each group of the first axis."""
    if not step.scales:
        return weights
    need(weights.constant is not None, "the weights are not constant")
    need(is_expendable(weights, match), "the weights are shared, and would be stored twice")
    need(weights.constant.nbytes <= LARGEST_COPIED_BYTES, "the weights are too large to be worth copying")
    grouped = weights.constant.reshape(groups, len(weights.constant) // groups, *weights.shape[1:])
    shape = [groups, *(size if position == axis else 1 for position, size in enumerate(grouped.shape[1:]))]
    try:
        with np.errstate(over="raise", under="ignore", invalid="raise"):
            return ops.constant((grouped * step.scale.astype(weights.dtype).reshape(shape)).reshape(weights.shape))
    except FloatingPointError:
        return need(False, "the folded weights overflow")


def _bias(array: Array, like: Value) -> Value | None:
    need((np.abs(array) <= np.finfo(like.dtype).max).all(), "the folded bias is not finite")
    return ops.constant(array.astype(like.dtype)) if array.any() else None


def _vector(bias: Any, length: Any) -> Any:
    need(not bias or bias.size == 1 or bias.shape[-1] == bias.size == length, "the bias varies by row")
    return bias.constant.astype(np.float64).ravel() if bias else 0.0


def _convolution(x: Any, weights: Any, layer: Any, placement: Any, bias: Any) -> Any:
    kinds = (op(x, weights, constant(bias), **placement) for op in (ops.conv, ops.conv_transpose))
    return either(*kinds).named(layer)


@rule(lambda x, weights, layer, placement, bias=None: _affine(_convolution(x, weights, layer, placement, bias)))
def fold_after_conv(x: Value, weights: Value, bias: Any, layer: Any, placement: Any, match: Match) -> Value:
    """Folds a batch norm, scale or bias into the convolution or transposed convolution before it."""
    step = _coefficients(match.output, layer, 1)
    if layer.op is ops.conv:
        weights = _scaled(weights, step, match, axis=0)
    else:
        weights = _scaled(weights, step, match, axis=1, groups=placement["groups"])
    return layer.op(x, weights, _bias(_vector(bias, layer.shape[1]) * step.scale + step.shift, x), **placement)


@rule(
    lambda x, weights, stepped, placement, bias=None: ops.conv(
        _affine(x).named(stepped), constant(weights), constant(bias), **placement
    )
)
def fold_before_conv(x: Value, weights: Any, bias: Any, stepped: Value, placement: Any, match: Match) -> Value:
    """Folds a batch norm, scale or shift into the convolution after it. A shift must not reach any padding."""
    step, groups = _coefficients(stepped, x, 1), placement["groups"]
    _need_mild(step)
    if step.shift.any():
        need(not any((*placement["low"], *placement["high"])), "the padding would be shifted too")
        taps = weights.constant.sum(axis=tuple(range(2, weights.rank)), dtype=np.float64)
        gained = taps.reshape(groups, len(taps) // groups, taps.shape[1]) @ step.shift.reshape(groups, -1, 1)
        bias = _bias(_vector(bias, len(taps)) + gained.ravel(), x)
    return ops.conv(x, _scaled(weights, step, match, axis=1, groups=groups), bias, **placement)


def _need_mild(step: Affine) -> None:
    need((np.abs(step.shift) <= LARGEST_INPUT_SHIFT).all(), "the shift is so large that precision would be lost")
    need((np.abs(step.scale) >= SMALLEST_INPUT_SCALE).all(), "the scale is so small that weights would underflow")


def dense(x: Any, weights: Any, bias: Any) -> Any:
    """The pattern of a matrix product with constant weights, with or without a constant bias."""
    return optional(ops.add, x @ constant(weights).where(rank=2), constant(bias))


def _dense(x: Value, weights: Value, bias: Value | None) -> Value:
    return x @ weights if bias is None else x @ weights + bias


@rule(lambda x, weights, bias, layer: _affine(dense(x, weights, bias).named(layer)))
def fold_after_dense(x: Value, weights: Value, bias: Any, layer: Value, match: Match) -> Value | None:
    """Folds a batch norm, scale or second bias into the dense layer before it."""
    if bias is None and match.output.op is ops.add:
        return None
    need(layer.rank == x.rank and layer.shape[-1] == weights.shape[1], "the bias widens the result")
    step = _coefficients(match.output, layer, layer.rank - 1)
    shift = _bias(_vector(bias, weights.shape[1]) * step.scale + step.shift, x)
    return _dense(x, _scaled(weights, step, match, axis=1), shift)


@rule(lambda x, weights, bias, stepped: dense(_affine(x).named(stepped), weights, bias))
def fold_before_dense(x: Value, weights: Any, bias: Any, stepped: Value, match: Match) -> Value:
    """Folds a batch norm, scale or shift into the dense layer after it."""
    need(x.rank and match.output.shape == (*x.shape[:-1], weights.shape[1]), "a constant widens the result")
    step = _coefficients(stepped, x, x.rank - 1)
    _need_mild(step)
    if step.shift.any():
        need(is_expendable(weights, match), "the weights are shared")
        bias = _bias(_vector(bias, weights.shape[1]) + step.shift @ weights.constant, x)
    return _dense(x, _scaled(weights, step, match, axis=0), bias)
