"""Replacing numbers by what a table has for them."""

from __future__ import annotations

import numpy as np

from fusewright.ir import Array, TensorType, Value, is_float, primitive
from fusewright.ops.elementwise import as_dtype, bitwise_and, common_dtype, equal, floor, is_nan, less_equal, where
from fusewright.ops.indexing import gather
from fusewright.ops.sources import constant

DIRECT_SPREAD, DIRECT_KEYS = 8, 1 << 24
"""Whole keys index a table directly if that makes it at most so many times as long, and float32 holds them all."""


@primitive
def find_sorted(x: Value, keys: Value) -> TensorType:
    """The position of each element among the ascending `keys`, or their number if it is none of them."""
    common_dtype(x, keys)
    return TensorType(np.int64, x.shape)


@find_sorted.means
def _(x: Array, keys: Array) -> Array:
    positions = np.minimum(np.searchsorted(keys, x), len(keys) - 1)
    return np.where(keys[positions] == x, positions, len(keys))


def look_up(x: Value, keys: Array, values: Array, default: Array) -> Value:
    """For each element, the value of the first key that equals it, or else the default. NaN equals NaN."""
    missing = keys != keys
    ordered, firsts = np.unique(keys[~missing], return_index=True)
    found = _look_up_sorted(x, ordered, np.append(values[~missing][firsts], default))
    return where(is_nan(x), constant(np.asarray(values[missing][0])), found) if missing.any() else found


def _look_up_sorted(x: Value, keys: Array, values: Array) -> Value:
    """The last value is the default."""
    low, high = (keys[0].item(), keys[-1].item()) if len(keys) else (0, 0)
    compact = low > -DIRECT_KEYS and high < DIRECT_KEYS and high - low < DIRECT_SPREAD * (len(keys) + 1)
    if not compact or (keys != np.floor(keys)).any():
        return gather(constant(values), find_sorted(x, constant(keys)))
    table = np.full(int(high - low) + 2, values[-1])
    table[keys.astype(np.int64) - int(low)] = values[:-1]
    inside = bitwise_and(less_equal(low, x), less_equal(x, high))
    inside = bitwise_and(inside, equal(floor(x), x)) if is_float(x.dtype) else inside
    return gather(constant(table), where(inside, as_dtype(x, np.int64) - int(low), len(table) - 1))
