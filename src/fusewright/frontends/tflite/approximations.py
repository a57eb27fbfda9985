"""The integer approximations of exp, 1/x, the sigmoid and tanh that TFLite Micro's results rest on.

A number with `n` integer bits is an int32 read as a fraction of 2**(31 - n).
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from fusewright import ops
from fusewright.ir import Array, Value
from fusewright.ops.fixed_point import rounding_high_multiply as times
from fusewright.ops.fixed_point import rounding_shift_right
from fusewright.ops.quantisation import round_away

ALMOST_ONE = 2**31 - 1


def _fixed(real: float, integer_bits: int = 0) -> int:
    return round(real * 2 ** (31 - integer_bits))


def _saturating_shift(x: Value, bits: int) -> Value:
    return ops.where(x > ALMOST_ONE >> bits, ALMOST_ONE, ops.shift_left(ops.maximum(x, -(2 ** (31 - bits))), bits))


def exp_of_negative(x: Value, integer_bits: int) -> Value:
    """A Taylor series about -1/8 covers the last quarter, and each higher bit of `x` is one more factor."""
    quarter = _fixed(1 / 4, integer_bits)
    rest = (x & quarter - 1) - quarter
    t = ops.shift_left(rest, integer_bits) + _fixed(1 / 8)
    square = times(t, t)
    higher = times(rounding_shift_right(times(square, square), 2) + times(square, t), _fixed(1 / 3))
    middle = _fixed(math.exp(-1 / 8))
    result = middle + times(middle, t + rounding_shift_right(higher + square, 1))
    for power in range(-2, min(integer_bits, 5)):
        absent = ops.equal((rest - x) & _fixed(2.0**power, integer_bits), 0)
        result = ops.where(absent, result, times(result, _fixed(math.exp(-(2.0**power)))))
    return ops.where(ops.equal(x, 0), ALMOST_ONE, result)


def _two_over_one_plus(x: Value) -> Value:
    """Three steps of Newton's method, for `x` from 0 to 1. The result has two integer bits."""
    half = ops.shift_right(x, 1) + 2**30
    estimate = _fixed(48 / 17, 2) + times(half, _fixed(-32 / 17, 2))
    for _ in range(3):
        estimate = estimate + ops.shift_left(times(estimate, _fixed(1, 2) - times(half, estimate)), 2)
    return estimate


def one_over_one_plus(x: Value) -> Value:
    return _saturating_shift(_two_over_one_plus(x), 1)


def sigmoid(x: Value, integer_bits: int) -> Value:
    positive = one_over_one_plus(exp_of_negative(-ops.absolute(x), integer_bits))
    return ops.where(ops.equal(x, 0), _fixed(1 / 2), ops.where(x > 0, positive, ALMOST_ONE - positive))


def tanh(x: Value, integer_bits: int) -> Value:
    ratio = _two_over_one_plus(exp_of_negative(-ops.absolute(x), integer_bits + 1)) - _fixed(1, 2)
    return _saturating_shift(ratio, 2) * ops.sign(x)


def _sigmoid_table() -> Array:
    """The sigmoid of i/24 in 16 bits. Each entry is raised by half the error of interpolating just after it."""
    here, between, after = (2**16 / (1 + np.exp(-(np.arange(256) + offset) / 24)) for offset in (0, 0.5, 1))
    table = np.rint(here + (between - (here + after) / 2) / 2).astype(np.uint16)
    table[-1] = 2**16 - 1
    return table


SIGMOID_TABLE = _sigmoid_table()


def _interpolated(table: Array, x: Value, bits: int) -> tuple[Value, Value]:
    """The entry that the high bits of `x` pick, and the low `bits` times the rise to the next entry."""
    index = ops.shift_right(x, bits)
    here, after = (ops.cast(ops.gather(table, place), dtype=np.int32) for place in (index, index + 1))
    return here, (after - here) * (x & 2**bits - 1)


def _table_sigmoid(x: Value, bits: int, saturated: int) -> Value:
    end = (len(SIGMOID_TABLE) - 1) << bits
    entry, rise = _interpolated(SIGMOID_TABLE, ops.minimum(ops.absolute(x), end - 1), bits)
    return ops.where(ops.absolute(x) < end, ops.shift_left(entry, bits) + rise, saturated)


def sigmoid16(x: Value) -> Value:
    """From int32 steps of 1/(3 * 4096) to steps of 2**-15."""
    positive = _table_sigmoid(x, 9, (2**15 - 1) << 10)
    return ops.shift_right(ops.where(x < 0, 2**25 - 1 - positive, positive) + 2**9, 10)


def tanh16(x: Value) -> Value:
    """From int32 steps of 1/(3 * 4096) to steps of 2**-15."""
    positive = _table_sigmoid(x, 8, (2**16 - 1) << 8) - 2**23
    return ops.shift_right(ops.where(x < 0, -1 - positive, positive) + 2**7, 8)


def tabulated16(function: Callable[[Array], Array], low: float, high: float, x: Value) -> Value:
    """`function` in steps of 2**-15, interpolated in 512 pieces. The range of int16 stands for `low` to `high`."""
    step = np.float32(high - low) / 512
    places = np.float32(low) + np.arange(513, dtype=np.float32) * step
    exact, between = (function(at).astype(np.float32) * np.float32(2**15) for at in (places, places[:-1] + step / 2))
    table = round_away(exact)
    error = round_away((exact[1:] + table[:-1].astype(np.float32)) / 2) - round_away(between)
    table[:-1] -= round_away(error / 2)
    entry, rise = _interpolated(table.clip(-(2**15), 2**15 - 1).astype(np.int16), ops.clip(x + 2**15, 0, 2**16 - 1), 7)
    return entry + ops.shift_right(rise + 2**6, 7)
