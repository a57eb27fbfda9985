"""Giving spelled-out activation functions their names."""

from __future__ import annotations

import math

import numpy as np

from fusewright import ops
from fusewright.ir import Value
from fusewright.rewrite import Constant, Match, Pattern, either, near, need, rule
from fusewright.rules.spellings import floating, number, product_times, squared, times


@rule(lambda x: either(ops.maximum(x, 0), ops.clip(x, 0), ops.clip(x, 0, np.inf), ops.where(x < 0, 0, x)))
def recognise_relu(x: Value) -> Value:
    """Finds relu. `where(x > 0, x, 0)` is not one, as it turns NaN into 0."""
    need(x.dtype != np.bool_, "the operand is boolean, and relu takes only numbers")
    return ops.relu(x)


@rule(lambda x: ops.relu(ops.relu(x)), shared=True)
def drop_second_relu(match: Match) -> Value:
    """Removes a relu of a relu."""
    return match.nodes[1].output


def _clip(x: Pattern, low: Pattern, high: Pattern) -> Pattern:
    low, high = number(low), number(high)
    floored = either(ops.maximum(x, low), ops.clip(x, low), ops.relu(x))
    capped = either(ops.minimum(x, high), ops.clip(x, None, high))
    return either(ops.minimum(floored, high), ops.clip(floored, None, high), ops.maximum(capped, low), ops.relu(capped))


@rule(_clip)
def recognise_clip(x: Value, low: Constant | None, high: Constant) -> Value:
    """Finds a clip that is written as a lower and an upper bound in turn."""
    ordered = x.dtype != np.bool_ and (low.constant if low else 0) <= high.constant
    need(ordered, "the lower bound is above the upper one, or the operand is boolean")
    return ops.clip(x, low or 0, high)


@rule(
    lambda x, low, high: either(
        ops.relu(ops.clip(x, number(low), number(high))), ops.clip(ops.relu(x), number(low), number(high))
    )
)
def merge_relu_into_clip(x: Value, low: Constant, high: Constant) -> Value:
    """Raises a clip's lower bound to 0 in place of a relu beside it."""
    need(high.constant >= 0, "the clip's upper bound is negative, so the order of the two matters")
    return ops.clip(x, ops.relu(low), high)


def _leaky_relu(x: Pattern, slope: Pattern) -> Pattern:
    leak = floating(x) * number(slope)
    return either(
        ops.maximum(x, leak), ops.where(either(x < 0, x <= 0), leak, x), ops.where(either(x > 0, x >= 0), x, leak)
    )


@rule(_leaky_relu)
def recognise_leaky_relu(x: Value, slope: Constant) -> Value:
    """Finds leaky relu."""
    need(0 < slope.constant < 1, f"the slope is {slope.constant}, and only one between 0 and 1 is a leaky relu")
    return ops.leaky_relu(x, slope)


def _ramp_to_six(x: Pattern) -> Pattern:
    return ops.clip(floating(x) + 3, 0, 6)


@rule(lambda x: either(times(_ramp_to_six(x), 1 / 6), ops.clip(times(floating(x) + 3, 1 / 6), 0, 1)))
def recognise_shifted_hard_sigmoid(x: Value) -> Value:
    """Finds `relu6(x + 3) / 6`."""
    return ops.hard_sigmoid(x, alpha=1 / 6)


@rule(lambda x, alpha, beta: ops.clip(floating(x) * number(alpha) + number(beta), 0, 1))
def recognise_hard_sigmoid(x: Value, alpha: Constant, beta: Constant) -> Value:
    """Finds `clip(x * alpha + beta, 0, 1)`."""
    return ops.hard_sigmoid(x, alpha=float(alpha.constant), beta=float(beta.constant))


@rule(lambda x: either(x * ops.hard_sigmoid(x, alpha=near(1 / 6)), product_times(x, _ramp_to_six(x), 1 / 6)))
def recognise_hard_swish(x: Value) -> Value:
    """Finds hard swish."""
    return ops.hard_swish(x)


@rule(lambda x: either(x * ops.sigmoid(x), x / (1 + ops.exp(-x))))
def recognise_silu(x: Value) -> Value:
    """Finds SiLU, which is also called swish."""
    return ops.silu(x)


def _gated(x: Pattern, curve: Pattern) -> Pattern:
    """`x * (1 + curve) / 2`."""
    return either(product_times(x, curve + 1, 0.5), x * (times(curve, 0.5) + 0.5))


@rule(lambda x: _gated(x, ops.erf(times(x, math.sqrt(0.5)))))
def recognise_gelu(x: Value) -> Value:
    """Finds GELU."""
    return ops.gelu(x)


def _tanh_gelu(x: Pattern) -> Pattern:
    cubic, slope = 0.044715, math.sqrt(2 / math.pi)
    square = either(times(squared(x), cubic), times(x, cubic) * x)
    cube = either(times(either(x**3, squared(x) * x), cubic), square * x, times(x, cubic) * squared(x))
    return _gated(x, ops.tanh(either(times(x + cube, slope), product_times(x, square + 1, slope))))


@rule(_tanh_gelu)
def recognise_tanh_gelu(x: Value) -> Value:
    """Finds the form of GELU that uses tanh."""
    return ops.gelu(x, approximate=True)
