"""Moving between real numbers and a tensor's steps, with TFLite Micro's rounding."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.errors import UnsupportedError
from fusewright.frontends.tflite.model import Operator, Tensor
from fusewright.ir import Array, Value
from fusewright.ops.fixed_point import centred, narrowed, scale_by, split_factor

ACTIVATION_RANGES: dict[int, tuple[Any, Any]] = {0: (None, None), 1: (0, None), 2: (-1, 1), 3: (0, 6)}
"""The limits of the fused activations NONE, RELU, RELU_N1_TO_1 and RELU6."""
FUSED_TANH = 4


def round_away(x: Any) -> Array:
    """C's `round`."""
    return np.copysign(np.floor(np.abs(np.asarray(x, np.float64)) + 0.5), x)


def steps_of(tensor: Tensor) -> Value:
    return centred(tensor.value, tensor.zero_point)


def real_value(tensor: Tensor) -> Value:
    """The tensor in floats. Hybrid layers read their weights this way."""
    if not tensor.quantised:
        return tensor.value
    shape = (-1, *[1] * (tensor.value.rank - 1 - tensor.axis)) if tensor.scales.size > 1 else ()
    return ops.dequantize(
        tensor.value, tensor.scales.reshape(shape), tensor.zero_points.astype(tensor.dtype).reshape(shape)
    )


def rescaled(x: Value, factor: Any) -> Value:
    """An int32 or int64 times real factors, in int32."""
    if not np.all(np.asarray(factor) < 2**30):
        raise UnsupportedError("the scale of its output is too small for those of its inputs")
    multiplier, exponent = split_factor(factor)
    if x.dtype == np.int32:
        return scale_by(x, multiplier, exponent)
    # A 64-bit sum leaves room for only 16 bits of the multiplier, and is rounded once.
    short, bits = np.minimum((multiplier.astype(np.int64) + 2**15) >> 16, 2**15 - 1), 15 - exponent.astype(np.int64)
    return ops.cast(
        ops.shift_right(x * np.asarray(short) + np.asarray(1 << (bits - 1)), np.asarray(bits)), dtype=np.int32
    )


def step_limits(tensor: Tensor, low: float | None, high: float | None) -> tuple[int, int]:
    """Real limits as values of the tensor."""
    limits = np.iinfo(tensor.dtype)

    def step(real: float) -> int:
        nearest = real if math.isinf(real) else round_away(np.float32(real) / tensor.scale) + tensor.zero_point
        return int(np.clip(nearest, limits.min, limits.max))

    return step(-math.inf if low is None else low), step(math.inf if high is None else high)


def _fused_range(operator: Operator) -> tuple[Any, Any]:
    code = operator.options.get("FusedActivationFunction", 0)
    if code not in ACTIVATION_RANGES:
        raise UnsupportedError(f"the fused activation number {code} is not supported here")
    return ACTIVATION_RANGES[code]


def limited(x: Value, low: Any, high: Any) -> Value:
    return x if low is None else ops.relu(x) if (low, high) == (0, None) else ops.clip(x, low, high)


def activated(operator: Operator, x: Value) -> Value:
    """`x`, which is in the output's own terms, after the operator's fused activation."""
    low, high = _fused_range(operator)
    if low is not None and operator.output.quantised:
        return ops.clip(x, *step_limits(operator.output, low, high))
    return limited(x, low, high)


def stored(operator: Operator, steps: Value) -> Value:
    """Steps from the output's zero point as the output, after the operator's fused activation."""
    output = operator.output
    return narrowed(steps, output.dtype, output.zero_point, *step_limits(output, *_fused_range(operator)))


def expect_unquantised(tensor: Tensor) -> None:
    if tensor.quantised:
        raise UnsupportedError(f"it is not supported on quantised {tensor.dtype.name}")
