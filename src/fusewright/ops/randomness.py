"""Random tensors as pure functions of a 64-bit key, so that they fuse like any other arithmetic.

Each element is SplitMix64's hash of the key and its own position (Steele, Lea and Flood, 2014).
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import DTypeLike

from fusewright.ir import Dimension, Shape, Value
from fusewright.ir.dimensions import product
from fusewright.ops.elementwise import as_dtype, cos, exp, log, shift_right, sqrt
from fusewright.ops.movement import reshape, unsqueeze
from fusewright.ops.reductions import cumulative, reduce_max, reduce_sum
from fusewright.ops.sources import iota

GOLDEN_STEP = np.uint64(0x9E3779B97F4A7C15)
MIXING = ((30, np.uint64(0xBF58476D1CE4E5B9)), (27, np.uint64(0x94D049BB133111EB)))


def uniform(key: Value, shape: Shape, dtype: DTypeLike) -> Value:
    """Multiples of the precision of `dtype`, from 0 up to 1. `key` is a uint64 scalar."""
    bits = reshape(as_dtype(iota(size=product(shape)), np.uint64), shape=shape) * GOLDEN_STEP + key
    for shift, factor in MIXING:
        bits = (bits ^ shift_right(bits, shift)) * factor
    digits = np.finfo(dtype).nmant + 1
    integer = shift_right(bits ^ shift_right(bits, 31), 64 - digits)
    return as_dtype(as_dtype(integer, np.int32 if digits < 32 else np.int64), dtype) * 2.0**-digits


def normal(key: Value, shape: Shape, dtype: DTypeLike) -> Value:
    """Standard normal numbers, by Box and Muller's transform."""
    radius = sqrt(log(1 - uniform(key, shape, dtype)) * -2)
    return radius * cos(uniform(~key, shape, dtype) * (2 * math.pi))


def multinomial(key: Value, logits: Value, samples: Dimension) -> Value:
    """For each row of unnormalised log-probabilities, the int64 classes of so many samples."""
    logits = as_dtype(logits, np.float64)
    totals = unsqueeze(cumulative(exp(logits - reduce_max(logits, axes=1, keepdims=True)), axis=1), 1)
    levels = uniform(key, (logits.shape[0], samples, 1), np.float64) * reduce_max(totals, axes=2, keepdims=True)
    return reduce_sum(as_dtype(totals <= levels, np.int64), axes=2)
