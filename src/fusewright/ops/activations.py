"""Activation functions. Each keeps its name until lowering."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from fusewright.ir import Op, Value, composite
from fusewright.ops.elementwise import absolute, erf, exp, expm1, log1p, maximum, minimum, sigmoid, tanh, where


def elementwise_composite(definition: Callable[..., Any]) -> Op:
    """Like `composite`, for a definition that uses only elementwise ops."""
    op = composite(definition)
    op.elementwise = True
    return op


@elementwise_composite
def relu(x: Value) -> Value:
    return maximum(x, 0)


@elementwise_composite
def clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


@elementwise_composite
def leaky_relu(x: Value, slope: Value) -> Value:
    return where(x < 0, x * slope, x)


@elementwise_composite
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return where(x < 0, expm1(x) * alpha, x)


@elementwise_composite
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return clip(x * alpha + beta, 0, 1)


@elementwise_composite
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, alpha=1 / 6)


@elementwise_composite
def silu(x: Value) -> Value:
    return x * sigmoid(x)


@elementwise_composite
def softplus(x: Value) -> Value:
    return maximum(x, 0) + log1p(exp(-absolute(x)))


@elementwise_composite
def gelu(x: Value, *, approximate: bool = False) -> Value:
    """With `approximate`, the form that uses tanh."""
    if approximate:
        return x * 0.5 * (tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (erf(x * math.sqrt(0.5)) + 1)
