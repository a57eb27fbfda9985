"""Folding batch norms, scales and shifts into the weights of the convolution or dense layer beside them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fusewright import ops
from fusewright.ir import Array, Dimension, Value
from fusewright.rewrite import ANY, Attributes, Constant, Match, Pattern, Result, constant, either, need, optional, rule
from fusewright.rewrite.patterns import Variable
from fusewright.rewrite.rule import Declined
from fusewright.rules.spellings import WIDENS, is_expendable

LARGEST_INPUT_SHIFT = 8.0
"""A larger shift probably cancels an offset of the data, which must happen before products are rounded."""
SMALLEST_INPUT_SCALE = 1e-12
LARGEST_COPIED_BYTES = 2**26
SHARED_WEIGHTS = "other nodes read the same weights, which would then be stored twice"


class Affine(NamedTuple):
    """`x * scale + shift`, with a float64 entry for each channel."""

    scale: Array
    shift: Array

    @property
    def scales(self) -> bool:
        return bool((self.scale != 1).any())


def _affine(x: Pattern) -> Pattern:
    other = constant(ANY)
    statistics = [other] * 4
    return either(x * other, x + other, x - other, other - x, x / other, ops.batch_norm(x, *statistics, epsilon=ANY))


def _coefficients(result: Value, x: Value, axis: int) -> Affine:
    """The step from `x` to `result`, which matched `_affine`, if it varies along no other axis than `axis`."""
    node, channels = result.node, x.shape[axis]
    assert node is not None
    is_wide = x.dtype in (np.float32, np.float64)
    need(is_wide, f"the folded weights would be rounded to {x.dtype.name}; only float32 and float64 are folded")
    need(result.shape == x.shape, WIDENS)
    need(isinstance(channels, int) and channels, "the number of channels is not fixed; fix the inputs' shapes")
    assert isinstance(channels, int)
    others = [value for value in node.inputs if value is not x]
    need(len(others) == len(node.inputs) - 1, "the operands are all constants")
    arrays = [np.asarray(value.constant, np.float64).ravel() for value in others]
    with np.errstate(all="ignore"):
        if node.op is ops.batch_norm:
            need(axis == 1, "the batch norm runs along another axis than the layer's channels")
            factor = arrays[0] / np.sqrt(arrays[3] + node.attributes["epsilon"])
            pair = factor, arrays[1] - arrays[2] * factor
        else:
            shape = (1,) * (x.rank - others[0].rank) + others[0].shape
            need(others[0].size == shape[axis], "the constant varies along another axis than the channels")
            (array,), sign = arrays, 1 if node.inputs[0] is x else -1
            pairs = {ops.multiply: (array, 0), ops.divide: (1 / array, 0), ops.add: (1, array)}
            pair = pairs.get(node.op, (sign, -sign * array))
    need(all(np.isfinite(part).all() for part in pair), "a scale or shift is infinite or NaN")
    return Affine(*(np.broadcast_to(part, channels) for part in pair))


def _scaled(weights: Constant, step: Affine, match: Match, axis: int, groups: int = 1) -> Value:
    """`weights` times the scale, whose entries run along `axis` within each group of the first axis."""
    if not step.scales:
        return weights
    is_stored = weights.constant is not None
    need(is_stored, "the weights are an input, computed or quantised; only stored float weights can be rescaled")
    need(is_expendable(weights, match), SHARED_WEIGHTS)
    is_small = weights.constant.nbytes <= LARGEST_COPIED_BYTES
    need(is_small, "the weights are over 64 MiB, and a rescaled copy would cost more memory than it saves time")
    counts = all((part == np.rint(part)).all() for part in (weights.constant[:1], weights.constant))
    is_exact = (np.abs(np.frexp(step.scale)[0]) == 0.5) | (step.scale == np.rint(step.scale))
    need(not counts or is_exact.all(), "the weights are whole numbers, whose sums would no longer be exact")
    grouped = weights.constant.reshape(groups, len(weights.constant) // groups, *weights.shape[1:])
    shape = [groups, *(size if position == axis else 1 for position, size in enumerate(grouped.shape[1:]))]
    try:
        with np.errstate(over="raise", under="ignore", invalid="raise"):
            return ops.constant((grouped * step.scale.astype(weights.dtype).reshape(shape)).reshape(weights.shape))
    except FloatingPointError:
        raise Declined("the rescaled weights would overflow") from None


def _bias(array: Array, like: Value) -> Value | None:
    need((np.abs(array) <= np.finfo(like.dtype).max).all(), "the folded bias would overflow")
    return ops.constant(array.astype(like.dtype)) if array.any() else None


def _vector(bias: Constant | None, length: Dimension) -> Array | float:
    by_channel = not bias or bias.size == 1 or bias.shape[-1] == bias.size == length
    need(by_channel, "the bias has more than one number for each channel")
    return bias.constant.astype(np.float64).ravel() if bias else 0.0


def _convolution(x: Pattern, weights: Pattern, layer: Pattern, placement: Variable, bias: Pattern) -> Pattern:
    kinds = (op(x, weights, constant(bias), **placement) for op in (ops.conv, ops.conv_transpose))
    return either(*kinds).named(layer)


@rule(lambda x, weights, layer, placement, bias=None: _affine(_convolution(x, weights, layer, placement, bias)))
def fold_after_conv(
    x: Value, weights: Constant, bias: Constant | None, layer: Result, placement: Attributes, match: Match
) -> Value:
    """Folds a batch norm, scale or bias into the convolution or transposed convolution before it."""
    step = _coefficients(match.output, layer, 1)
    if layer.op is ops.conv:
        scaled = _scaled(weights, step, match, axis=0)
    else:
        scaled = _scaled(weights, step, match, axis=1, groups=placement["groups"])
    return layer.op(x, scaled, _bias(_vector(bias, layer.shape[1]) * step.scale + step.shift, x), **placement)


@rule(
    lambda x, weights, stepped, placement, bias=None: ops.conv(
        _affine(x).named(stepped), constant(weights), constant(bias), **placement
    )
)
def fold_before_conv(
    x: Value, weights: Constant, bias: Constant | None, stepped: Value, placement: Attributes, match: Match
) -> Value:
    """Folds a batch norm, scale or shift into the convolution after it. A shift must not reach any padding."""
    step, groups = _coefficients(stepped, x, 1), placement["groups"]
    _need_mild(step)
    new_bias: Value | None = bias
    if step.shift.any():
        unpadded = not any((*placement["low"], *placement["high"]))
        need(unpadded, "the convolution pads its input, and a folded shift would be added to the padding too")
        taps = weights.constant.sum(axis=tuple(range(2, weights.rank)), dtype=np.float64)
        gained = taps.reshape(groups, len(taps) // groups, taps.shape[1]) @ step.shift.reshape(groups, -1, 1)
        new_bias = _bias(_vector(bias, len(taps)) + gained.ravel(), x)
    return ops.conv(x, _scaled(weights, step, match, axis=1, groups=groups), new_bias, **placement)


def _need_mild(step: Affine) -> None:
    is_mild = (np.abs(step.shift) <= LARGEST_INPUT_SHIFT).all()
    need(is_mild, f"the shift is over {LARGEST_INPUT_SHIFT:g}, and folding it would lose precision")
    need((np.abs(step.scale) >= SMALLEST_INPUT_SCALE).all(), "the scale is so small that weights would underflow")


def dense(x: Pattern, weights: Pattern, bias: Pattern) -> Pattern:
    """The pattern of a matrix product with constant weights, with or without a constant bias."""
    return optional(ops.add, x @ constant(weights).where(rank=2), constant(bias))


def _dense(x: Value, weights: Value, bias: Value | None) -> Value:
    return x @ weights if bias is None else x @ weights + bias


@rule(lambda x, weights, bias, layer: _affine(dense(x, weights, bias).named(layer)))
def fold_after_dense(x: Value, weights: Constant, bias: Constant | None, layer: Value, match: Match) -> Value | None:
    """Folds a batch norm, scale or second bias into the dense layer before it."""
    if bias is None and match.output.op is ops.add:
        return None
    need(layer.rank == x.rank and layer.shape[-1] == weights.shape[1], WIDENS)
    step = _coefficients(match.output, layer, layer.rank - 1)
    shift = _bias(_vector(bias, weights.shape[1]) * step.scale + step.shift, x)
    return _dense(x, _scaled(weights, step, match, axis=1), shift)


@rule(lambda x, weights, bias, stepped: dense(_affine(x).named(stepped), weights, bias))
def fold_before_dense(x: Value, weights: Constant, bias: Constant | None, stepped: Value, match: Match) -> Value:
    """Folds a batch norm, scale or shift into the dense layer after it."""
    need(x.rank and match.output.shape == (*x.shape[:-1], weights.shape[1]), WIDENS)
    step = _coefficients(stepped, x, x.rank - 1)
    _need_mild(step)
    new_bias: Value | None = bias
    if step.shift.any():
        need(is_expendable(weights, match), SHARED_WEIGHTS)
        new_bias = _bias(_vector(bias, weights.shape[1]) + step.shift @ weights.constant, x)
    return _dense(x, _scaled(weights, step, match, axis=0), new_bias)
