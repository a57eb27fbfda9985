"""Sort keys: signed integers in the order of the elements, so that one comparison serves every dtype."""

from __future__ import annotations

import numpy as np

from fusewright.codegen.language import INDEX, INT, Expression, constant, ramp_in, select
from fusewright.ir import Dimension, DType
from fusewright.kernels.scalar.casts import widened


def key_dtype(dtype: DType) -> DType:
    return INDEX if dtype.itemsize == 8 else INT


def sort_key(element: Expression, dtype: DType, descending: bool = False, nan_greatest: bool = True) -> Expression:
    """Both zeros have one key, and so do all NaNs. A `descending` key is least for the greatest element."""
    x, kind = widened(element, dtype), key_dtype(dtype)
    limits = np.iinfo(kind)
    if x.dtype.kind == "f":
        bits = x.bits_as(kind)
        magnitude = bits & limits.max
        key = select((bits >= 0) if descending else (bits < 0), -magnitude, magnitude)
        return select(x.differs(x), limits.min if descending == nan_greatest else limits.max, key)
    key = x.to(kind) ^ limits.min if x.dtype.kind == "u" and x.dtype.itemsize == kind.itemsize else x.to(kind)
    return ~key if descending else key


def sorts_before(a: Expression, b: Expression) -> Expression:
    """Whether the element `a` sorts before `b`, with NaN last."""
    if a.dtype.kind == "b":
        return ~a & b
    return (a < b) | (a.equals(a) & b.differs(b))


def lane_numbers(lanes: int, dtype: DType = INT) -> Expression:
    return constant(tuple(range(lanes)) if lanes > 1 else 0, dtype, lanes)


def lanes_in_use(position: Dimension, lanes: int) -> bool | Expression:
    """Which of so many lanes an index from `vectors` stands for."""
    used = ramp_in(position)
    return used.in_use() if used else lanes == 1 or lane_numbers(lanes) < 1
