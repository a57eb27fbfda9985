"""Converters whose own constants, such as a tiny epsilon or a pixel's index, would not survive in half precision."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps

import numpy as np

from fusewright import ops
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.ir import HALF_FLOATS, Value


def widened(x: Value) -> Value:
    return ops.as_dtype(x, np.float32) if x.dtype in HALF_FLOATS else x


def in_full_precision(converter: Callable[..., Value]) -> Callable[..., Value]:
    """Decorates a converter whose one result has the dtype of its first input, so that it sees no half floats."""

    @wraps(converter)
    def convert(node: OnnxNode, x: Value, *others: Value | None) -> Value:
        return ops.as_dtype(converter(node, widened(x), *(other and widened(other) for other in others)), x.dtype)

    return convert
