"""Quantised arithmetic. Scales and zero points broadcast, so a per-channel one is shaped for its axis."""

from __future__ import annotations

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from fusewright.errors import GraphError
from fusewright.ir import Shape, Value, composite, is_float
from fusewright.ir.dimensions import ceil_divide
from fusewright.ops.activations import clip, elementwise_composite
from fusewright.ops.elementwise import as_dtype, cast, round
from fusewright.ops.indexing import gather
from fusewright.ops.linear import matmul
from fusewright.ops.movement import along_axis, assume_shape, normal_axis, replaced, respell_axis
from fusewright.ops.sources import iota
from fusewright.ops.windows import Steps, conv, respell_window


@elementwise_composite
def quantize(x: Value, scale: Value, zero_point: Value, *, saturate: bool = True) -> Value:
    """`x / scale` rounded half to even, plus `zero_point`, whose dtype it saturates to."""
    steps, dtype = as_dtype(x, scale.dtype) / scale, zero_point.dtype
    if is_float(dtype):
        steps, largest = steps + cast(zero_point, dtype=steps.dtype), float(ml_dtypes.finfo(dtype).max)
        return cast(clip(steps, -largest, largest) if saturate else steps, dtype=dtype)
    return cast(as_dtype(round(steps), np.float32) + cast(zero_point, dtype=np.float32), dtype=dtype)


@elementwise_composite
def dequantize(x: Value, scale: Value, zero_point: Value | None = None) -> Value:
    """`(x - zero_point) * scale`, in the dtype of `scale`."""
    return as_dtype(less_zero_point(x, zero_point, np.float32 if is_float(x.dtype) else np.int32), scale.dtype) * scale


@composite
def dequantize_blocks(x: Value, scale: Value, zero_point: Value | None = None, *, axis: int, block_size: int) -> Value:
    """Like `dequantize`, with a scale and a zero point for each run of `block_size` codes along `axis`."""
    return dequantize(x, *(item and spread_blocks(item, x, axis, block_size) for item in (scale, zero_point)))


dequantize_blocks.normaliser = respell_axis


def spread_blocks(parameter: Value, x: Value, axis: int, block_size: int) -> Value:
    """A scale or zero point with an entry for each block of `x`, repeated for each element. A scalar stays one."""
    if not parameter.rank:
        return parameter
    if block_size < 1 or parameter.rank != x.rank:
        raise GraphError(f"{parameter.type} cannot have an entry for each block of {block_size} in {x.type}")
    axis = normal_axis(axis, x.rank)
    parameter = assume_shape(parameter, shape=replaced(parameter.shape, axis, ceil_divide(x.shape[axis], block_size)))
    return gather(parameter, iota(size=x.shape[axis]) / block_size, axis=axis)


def less_zero_point(x: Value, zero_point: Value | None, dtype: DTypeLike = np.int32) -> Value:
    return as_dtype(x, dtype) if zero_point is None else as_dtype(x, dtype) - as_dtype(zero_point, dtype)


@composite
def integer_matmul(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    """`(a - a_zero) @ (b - b_zero)` in int32."""
    return matmul(less_zero_point(a, a_zero), less_zero_point(b, b_zero))


@composite
def integer_conv(
    x: Value,
    weights: Value,
    x_zero: Value | None = None,
    weights_zero: Value | None = None,
    *,
    strides: Steps = (),
    dilations: Steps = (),
    low: Shape = (),
    high: Shape = (),
    groups: int = 1,
) -> Value:
    """`conv(x - x_zero, weights - weights_zero)` in int32. `weights_zero` is a scalar, or has one entry a filter."""
    if weights_zero is not None and weights_zero.rank:
        weights_zero = along_axis(weights_zero, 0, weights.rank)
    placement = {"strides": strides, "dilations": dilations, "low": low, "high": high, "groups": groups}
    return conv(less_zero_point(x, x_zero), less_zero_point(weights, weights_zero), **placement)


integer_conv.normaliser = respell_window
