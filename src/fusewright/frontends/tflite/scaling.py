"""Moving between real numbers and a tensor's codes, with TFLite Micro's rounding, and fused activations."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from fusewright import ops
from fusewright.errors import UnsupportedError
from fusewright.frontends.tflite.model import Operator, Tensor
from fusewright.ir import Value, is_float

Limits = tuple[float, float]

ACTIVATION_LIMITS: dict[int, Limits] = {0: (-math.inf, math.inf), 1: (0, math.inf), 2: (-1, 1), 3: (0, 6)}
"""Those of the fused activations NONE, RELU, RELU_N1_TO_1 and RELU6."""
FUSED_TANH = 4


def steps_of(tensor: Tensor) -> Value:
    """In int32, how many steps from zero each element is."""
    return tensor.codes.centre(tensor.value)


def real_value(tensor: Tensor) -> Value:
    """The tensor in floats. Hybrid layers read their weights this way."""
    return as_real(tensor.value, tensor)


def as_real(x: Value, like: Tensor) -> Value:
    return like.quantisation.dequantize(x) if like.quantisation else x


def as_stored(x: Value, like: Tensor) -> Value:
    """Floats become the nearest codes if the tensor is quantised. Halves go away from zero."""
    if not like.quantisation or not is_float(x.dtype):
        return x
    if like.quantisation.blocks:
        raise UnsupportedError("it cannot give a tensor that is quantised in blocks")
    codes = ops.quantize_half_away(ops.as_dtype(x, np.float32), like.quantisation.scale, like.quantisation.zero_point)
    return ops.clip(codes, *_packed_limits(like)) if like.bits else codes


def _packed_limits(tensor: Tensor) -> tuple[int, int]:
    least = -(2 ** (tensor.bits - 1)) if tensor.dtype.kind == "i" else 0
    return least, least + 2**tensor.bits - 1


def has_scaling(tensor: Tensor, scale: float, zero_point: int) -> bool:
    return math.isclose(tensor.scale, scale, rel_tol=1e-3) and tensor.zero_point == zero_point


def same_scaling(a: Tensor, b: Tensor) -> bool:
    return (a.dtype, a.scale, a.zero_point) == (b.dtype, b.scale, b.zero_point)


def code_limits(tensor: Tensor, limits: Limits) -> tuple[int, int]:
    """Real limits as codes of the tensor."""
    least, greatest = _packed_limits(tensor) if tensor.bits else tensor.codes.limits
    low, high = (tensor.codes.code_of(limit, half_away=True) for limit in limits)
    return max(low, least), min(high, greatest)


def _fused_limits(operator: Operator) -> Limits:
    if (code := operator.option("fused_activation_function", 0)) not in ACTIVATION_LIMITS:
        raise UnsupportedError(f"the fused activation number {code} is not supported here")
    return ACTIVATION_LIMITS[code]


def limited(x: Value, limits: Limits) -> Value:
    return x if limits == ACTIVATION_LIMITS[0] else ops.relu(x) if limits == (0, math.inf) else ops.clip(x, *limits)


def activated(operator: Operator, x: Value) -> Value:
    """`x`, as real numbers or as codes of the output, after the operator's fused activation."""
    limits = _fused_limits(operator)
    if limits != ACTIVATION_LIMITS[0] and operator.output.quantised and not is_float(x.dtype):
        return ops.clip(x, *code_limits(operator.output, limits))
    return limited(x, limits)


def recurrent_activation(operator: Operator) -> Callable[[Value], Value]:
    """Only recurrent layers may fuse a tanh."""
    if operator.option("fused_activation_function", 0) == FUSED_TANH:
        return ops.tanh
    limits = _fused_limits(operator)
    return lambda x: limited(x, limits)


def stored(operator: Operator, steps: Value) -> Value:
    """Steps from zero as codes of the output, after the operator's fused activation."""
    return operator.output.codes.saturate(steps, *code_limits(operator.output, _fused_limits(operator)))
