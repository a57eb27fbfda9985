"""Random tensors as pure functions of a 64-bit key, so that they fuse like any other arithmetic.

Each element is SplitMix64's hash of the key and its own position (Steele, Lea and Flood, 2014).
"""

from __future__ import annotations

import math
import secrets
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from fusewright.ir import Array, Dimension, Shape, TensorType, Value, primitive
from fusewright.ir.dimensions import product
from fusewright.ops.elementwise import as_dtype, cos, exp, log, shift_right, sqrt
from fusewright.ops.movement import reshape, unsqueeze
from fusewright.ops.reductions import cumulative, reduce_max, reduce_sum
from fusewright.ops.sources import constant, iota

GOLDEN_STEP = np.uint64(0x9E3779B97F4A7C15)
MIXING = ((30, np.uint64(0xBF58476D1CE4E5B9)), (27, np.uint64(0x94D049BB133111EB)))


@dataclass(eq=False)
class Draws:
    """How often the interpreter has run one random node. Compiled code keeps a count of its own."""

    is_seeded: bool
    count: int = 0


@primitive
def next_draw(*, draws: Draws) -> TensorType:
    """A new number each time: counted from zero under a seed, and otherwise one that copies of a model do not share."""
    return TensorType(np.uint64, ())


next_draw.pure, next_draw.has_kernel = False, True


@next_draw.means
def _(*, draws: Draws) -> Array:
    number, draws.count = draws.count, draws.count + 1
    return np.array(number if draws.is_seeded else secrets.randbits(64), np.uint64)


def _hashed(bits: Value) -> Value:
    for shift, factor in MIXING:
        bits = (bits ^ shift_right(bits, shift)) * factor
    return bits ^ shift_right(bits, 31)


def key_of(seed: int, draw: Value) -> Value:
    """The key for one `next_draw`. The sequences of neighbouring seeds are unrelated."""
    return _hashed(_hashed(constant(seed + 1, np.uint64)) + draw * GOLDEN_STEP)


def uniform(key: Value, shape: Shape, dtype: DTypeLike) -> Value:
    """Multiples of the precision of `dtype`, from 0 up to 1. `key` is a uint64 scalar."""
    bits = _hashed(reshape(as_dtype(iota(size=product(shape)), np.uint64), shape=shape) * GOLDEN_STEP + key)
    digits = np.finfo(dtype).nmant + 1
    integer = shift_right(bits, 64 - digits)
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
