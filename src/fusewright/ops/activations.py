"""Activation functions. Each keeps its name until lowering."""

from __future__ import annotations

import math
from collections.abc import Callable

from fusewright.ir import Node, Op, Value, composite
from fusewright.ops.elementwise import (
    absolute,
    erf,
    exp,
    expm1,
    log1p,
    maximum,
    minimum,
    sigmoid,
    tanh,
    unary_gradient,
    where,
)


def elementwise_composite(definition: Callable[..., Value]) -> Op:
    """Like `composite`, for a definition that uses only elementwise ops."""
    op = composite(definition)
    op.elementwise = True
    return op


@elementwise_composite
def relu(x: Value) -> Value:
    return maximum(x, 0)


# It reads the result, so the operand need not outlive a kernel that fuses the activation.
relu.differentiates(unary_gradient(lambda g, x, y: where(y <= 0, 0, g)))


@elementwise_composite
def clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


@clip.differentiates
def _(node: Node, gradient: Value) -> list[Value | None]:
    x, low, high = node.inputs
    to_low = to_high = None
    if high is not None:
        above = (x if low is None else maximum(x, low)) > high
        to_high, gradient = where(above, gradient, 0), where(above, 0, gradient)
    if low is not None:
        to_low, gradient = where(x < low, gradient, 0), where(x < low, 0, gradient)
    return [gradient, to_low, to_high]


@elementwise_composite
def leaky_relu(x: Value, slope: Value) -> Value:
    return where(x < 0, x * slope, x)


@leaky_relu.differentiates
def _(node: Node, gradient: Value) -> list[Value]:
    x, slope = node.inputs
    return [where(x > 0, gradient, gradient * slope), gradient * minimum(x, 0)]


@elementwise_composite
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return where(x < 0, expm1(x) * alpha, x)


@elu.differentiates
def _(node: Node, gradient: Value) -> list[Value]:
    (x,) = node.inputs
    return [where(x > 0, gradient, gradient * (exp(minimum(x, 0)) * node.attributes["alpha"]))]


@elementwise_composite
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return clip(x * alpha + beta, 0, 1)


@elementwise_composite
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, alpha=1 / 6)


@elementwise_composite
def silu(x: Value) -> Value:
    return x * sigmoid(x)


silu.differentiates(unary_gradient(lambda g, x, y: g * (sigmoid(x) * (1 - y) + y)))


@elementwise_composite
def softplus(x: Value) -> Value:
    return maximum(x, 0) + log1p(exp(-absolute(x)))


softplus.differentiates(unary_gradient(lambda g, x, y: g * sigmoid(x)))


@elementwise_composite
def gelu(x: Value, *, approximate: bool = False) -> Value:
    """With `approximate`, the form that uses tanh."""
    if approximate:
        return x * 0.5 * (tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (erf(x * math.sqrt(0.5)) + 1)


@gelu.differentiates
def _(node: Node, gradient: Value) -> list[Value]:
    (x,) = node.inputs
    if node.attributes["approximate"]:
        step = tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi))
        slope = (1 - step * step) * (1 + x * x * (3 * 0.044715))
    else:
        step, slope = erf(x * math.sqrt(0.5)), exp(x * x * -0.5)
    return [gradient * ((step + 1) * 0.5 + x * slope * math.sqrt(0.5 / math.pi))]
