"""The operators that make complex tensors or take them apart."""

from __future__ import annotations

import numpy as np

from fusewright import ops
from fusewright.frontends.shape_arithmetic import sizes
from fusewright.frontends.tflite.conversion import CONVERTERS
from fusewright.frontends.tflite.model import Operator, Tensor
from fusewright.ir import Value
from fusewright.ops.fourier import cut_or_padded


def _both_parts(x: Tensor) -> tuple[Value, Value]:
    return x.value, x.imaginary.value if x.imaginary else ops.full(x.value.shape, 0, x.dtype)


@CONVERTERS("REAL", "IMAG")
def _part(operator: Operator, x: Tensor) -> Value:
    return _both_parts(x)[operator.kind == "IMAG"]


@CONVERTERS("COMPLEX_ABS")
def _magnitude(_: Operator, x: Tensor) -> Value:
    """Squares in float64 do not overflow."""
    real, imaginary = (ops.as_dtype(part, np.float64) for part in _both_parts(x))
    return ops.as_dtype(ops.sqrt(real * real + imaginary * imaginary), x.dtype)


@CONVERTERS("CAST")
def _cast(operator: Operator, x: Tensor) -> list[Value] | None:
    return [ops.as_dtype(part, operator.output.dtype) for part in _both_parts(x)] if operator.output.imaginary else None


@CONVERTERS("RFFT2D")
def _real_fourier_transform(operator: Operator, x: Tensor, lengths: Tensor) -> list[Value]:
    height, width = sizes(lengths.value)
    rows = cut_or_padded(x.value, width)
    spectrum = ops.fourier_transform(rows, ops.full(rows.shape, 0, rows.dtype))
    parts = [ops.slice_axis(part, -1, 0, width // 2 + 1) for part in spectrum]
    if (height, rows.shape[-2]) != (1, 1):
        real, imaginary = (cut_or_padded(ops.move_axis(part, -1, -2), height) for part in parts)
        parts = [ops.move_axis(part, -1, -2) for part in ops.fourier_transform(real, imaginary)]
    return [ops.as_dtype(part, operator.output.dtype) for part in parts]
