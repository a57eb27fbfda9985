"""Computing in a wider dtype than the operands have: an epsilon or a pixel's index would not survive in theirs."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps

import numpy as np

from fusewright import ops
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.ir import HALF_FLOATS, Value, is_float


def widened(x: Value) -> Value:
    return ops.as_dtype(x, np.float32) if x.dtype in HALF_FLOATS else x


def in_full_precision(converter: Callable[..., Value]) -> Callable[..., Value]:
    """Decorates a converter whose one result has the dtype of its first input, so that it sees no half floats."""

    @wraps(converter)
    def convert(node: OnnxNode, x: Value, *others: Value | None) -> Value:
        return ops.as_dtype(converter(node, widened(x), *(other and widened(other) for other in others)), x.dtype)

    return convert


def in_floats(function: Callable[[Value], Value], x: Value) -> Value:
    """A function of floats, for the ops that allow integers too."""
    return function(x) if is_float(x.dtype) else ops.cast(function(ops.cast(x, dtype=np.float64)), dtype=x.dtype)
