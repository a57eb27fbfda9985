"""Giving spelled-out means, norms and softmax their names."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright import ops
from fusewright.ir import Op, Value
from fusewright.ir.dimensions import product
from fusewright.rewrite import ANY, Attributes, Constant, Match, Pattern, Result, constant, either, need, optional, rule
from fusewright.rewrite.patterns import Variable
from fusewright.rules.spellings import WIDENS, fits_within, floating, number, over, squared

Axes = tuple[int, ...]


def _mean(x: Pattern, factor: Pattern, divisor: Pattern, reduction: Variable) -> Pattern:
    total = ops.reduce_sum(floating(x), **reduction)
    return either(total * number(factor), total / number(divisor))


@rule(_mean)
def recognise_mean(x: Value, factor: Constant | None, divisor: Constant, reduction: Attributes) -> Value:
    """Finds a sum that is divided by its number of terms."""
    count = product(x.shape[axis] for axis in reduction["axes"])
    need(isinstance(count, int) and count, "the summed axes have open sizes; fix the inputs' shapes")
    assert isinstance(count, int)
    exact = factor.constant == x.dtype.type(1 / count) if factor else float(divisor.constant) == count
    need(exact, f"the sum is not divided by exactly its {count} terms")
    return ops.reduce_mean(x, **reduction)


def _statistic(reduction: Op, x: Pattern, axes: Pattern) -> Pattern:
    return optional(ops.reshape, reduction(x, axes=axes, keepdims=ANY))


def _need_aligned(match: Match, x: Value, axes: Axes, *parameters: Value | None) -> None:
    """A statistic that has lost its axes broadcasts along the wrong ones, and the shapes may agree all the same."""
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    for node in match.nodes:
        operands = [value for value in node.operands if value.rank] if node.op.elementwise else []
        statistics = [value for value in operands if _is_statistic(value, match, x, parameters)]
        if len(statistics) == len(operands):
            aligned = len({value.shape for value in statistics}) <= 1
        else:
            aligned = all((1,) * (x.rank - value.rank) + value.shape == kept for value in statistics)
        need(aligned, "a reduction drops its axes, so its result is broadcast along others; set keepdims")
    need(match.output.shape == x.shape, WIDENS)
    need(all(fits_within(value, x) for value in parameters if value), WIDENS)


def _is_statistic(value: Value, match: Match, x: Value, parameters: Sequence[Value | None]) -> bool:
    """Whether `value` is made of the match's reductions and of scalars alone."""
    if value is x or value in parameters or value.node not in match.nodes:
        return False
    operands = [operand for operand in value.node.operands if operand.rank or operand.node in match.nodes]
    return "axes" in value.node.attributes or all(_is_statistic(item, match, x, parameters) for item in operands)


def _deviation(variance: Pattern, epsilon: Pattern) -> tuple[Pattern, Pattern]:
    """The square root of `variance + epsilon`, and its reciprocal."""
    shifted = optional(ops.reshape, optional(ops.reshape, variance) + number(epsilon))
    root = ops.sqrt(shifted)
    return optional(ops.reshape, root), optional(ops.reshape, either(1 / root, shifted**-0.5))


def _standardised(x: Pattern, variance: Pattern, epsilon: Pattern, scale: Pattern) -> Pattern:
    root, inverse = _deviation(variance, epsilon)
    return either(x / root, x * inverse, x * (inverse * scale))


def _rms_norm(x: Pattern, axes: Pattern, epsilon: Pattern, scale: Pattern) -> Pattern:
    return _standardised(x, ops.reduce_mean(squared(x), axes=axes, keepdims=ANY), epsilon, scale)


@rule(_rms_norm)
def recognise_rms_norm(x: Value, axes: Axes, epsilon: Constant, scale: Value | None, match: Match) -> Value:
    """Finds RMS norm, which is also the second half of a layer norm."""
    _need_aligned(match, x, axes, scale)
    return ops.rms_norm(x, scale, axes=axes, epsilon=float(epsilon.constant))


@rule(
    lambda x, axes, epsilon, scale=None: ops.rms_norm(
        x - _statistic(ops.reduce_mean, x, axes), scale, axes=axes, epsilon=epsilon
    )
)
def recognise_layer_norm(x: Value, axes: Axes, epsilon: float, scale: Value | None, match: Match) -> Value:
    """Finds layer norm as the RMS norm of a centred value."""
    _need_aligned(match, x, axes, scale)
    return ops.layer_norm(x, scale, axes=axes, epsilon=epsilon)


def _layer_norm_by_moments(x: Pattern, axes: Pattern, epsilon: Pattern, scale: Pattern) -> Pattern:
    mean = ops.reduce_mean(x, axes=axes, keepdims=ANY)
    variance = ops.reduce_mean(squared(x), axes=axes, keepdims=ANY) - squared(mean)
    return _standardised(x - optional(ops.reshape, mean), optional(ops.relu, variance), epsilon, scale)


@rule(_layer_norm_by_moments)
def recognise_layer_norm_by_moments(
    x: Value, axes: Axes, epsilon: Constant, scale: Value | None, match: Match
) -> Value:
    """Finds layer norm with the variance as `mean(x * x) - mean(x) ** 2`, which is how Flax has it."""
    _need_aligned(match, x, axes, scale)
    return ops.layer_norm(x, scale, axes=axes, epsilon=float(epsilon.constant))


def _distributed_layer_norm(x: Pattern, axes: Pattern, epsilon: Pattern, scale: Pattern, bias: Pattern) -> Pattern:
    mean = _statistic(ops.reduce_mean, x, axes)
    variance = ops.reduce_mean(squared(x - mean), axes=axes, keepdims=ANY)
    factor = optional(ops.multiply, _deviation(variance, epsilon)[1], scale)
    return x * factor + (bias - mean * factor)


@rule(_distributed_layer_norm)
def recognise_distributed_layer_norm(
    x: Value, axes: Axes, epsilon: Constant, scale: Value | None, bias: Value, match: Match
) -> Value:
    """Finds layer norm as `x * factor + (bias - mean * factor)`, which is how Keras has it."""
    _need_aligned(match, x, axes, scale, bias)
    return ops.layer_norm(x, scale, bias, axes=axes, epsilon=float(epsilon.constant))


def _scaled_norm(x: Pattern, scale: Pattern, norm: Pattern, settings: Variable) -> Pattern:
    return either(ops.layer_norm(x, **settings), ops.rms_norm(x, **settings)).named(norm) * constant(scale)


@rule(_scaled_norm)
def scale_into_norm(x: Value, scale: Value, norm: Result, settings: Attributes) -> Value:
    """Makes the factor after a norm its scale."""
    need(fits_within(scale, x), WIDENS)
    return norm.op(x, scale, **settings)


@rule(lambda x, bias, settings, scale=None: ops.layer_norm(x, scale, **settings) + constant(bias))
def bias_into_norm(x: Value, scale: Value | None, bias: Value, settings: Attributes) -> Value:
    """Makes the addend after a layer norm its bias."""
    need(fits_within(bias, x), WIDENS)
    return ops.layer_norm(x, scale, bias, **settings)


def _shifted(x: Pattern, axes: Pattern) -> Pattern:
    """`x` less its maximum. Without that shift `exp` overflows where softmax does not, so the two differ."""
    return x - _statistic(ops.reduce_max, x, axes)


def _softmax(x: Pattern, axes: Pattern) -> Pattern:
    weights = ops.exp(_shifted(x, axes))
    return over(weights, _statistic(ops.reduce_sum, weights, axes))


def _log_softmax(x: Pattern, axes: Pattern) -> Pattern:
    shifted = _shifted(x, axes)
    return shifted - optional(ops.reshape, ops.log(_statistic(ops.reduce_sum, ops.exp(shifted), axes)))


@rule(lambda x, axes: either(_softmax(x, axes), _log_softmax(x, axes)))
def recognise_softmax(x: Value, axes: Axes, match: Match) -> Value:
    """Finds softmax and its logarithm."""
    need(len(axes) == 1, "it normalises over several axes, and softmax takes one")
    _need_aligned(match, x, axes)
    return (ops.log_softmax if match.output.op is ops.subtract else ops.softmax)(x, axis=axes[0])
