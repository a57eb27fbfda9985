"""Random numbers from Philox, the generator that LiteRT uses. It is a hash of a counter, which is part of the state."""

from __future__ import annotations

import math
import zlib

import numpy as np

from fusewright import ops
from fusewright.frontends.shape_arithmetic import sizes
from fusewright.frontends.tflite.conversion import CONVERTERS
from fusewright.frontends.tflite.model import Operator, Tensor
from fusewright.ir import Dimension, Value
from fusewright.ir.dimensions import ceil_divide, product

MULTIPLIERS, KEY_STEPS, ROUNDS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85), 10
WORD = 2**32 - 1


def _halves(x: Value) -> tuple[Value, Value]:
    return x & WORD, ops.shift_right(x, 32) & WORD


def _pairs(operator: Operator, count: Dimension, advance: Dimension | None = None) -> tuple[Value, Value]:
    """`count` pairs of 32-bit words, in int64. Each value of the counter gives two pairs."""
    assert operator.counter is not None
    # LiteRT keeps 32 bits of each seed.
    key, stream = ((operator.option(name, 0) + 2**31 & WORD) - 2**31 for name in ("seed", "seed2"))
    blocks = ceil_divide(count, 2)
    if not key and not stream:  # Unseeded operators must still differ from each other.
        key = zlib.crc32(operator.name.encode())
    a, b = _halves(operator.counter.read() + ops.iota(size=blocks))
    c, d = _halves(ops.full([blocks], stream, np.int64))
    operator.counter.current = operator.counter.read() + (blocks if advance is None else advance)
    for number in range(ROUNDS):
        first, second = ((key >> 32 * half) + number * KEY_STEPS[half] & WORD for half in (0, 1))
        (low_a, high_a), (low_c, high_c) = _halves(a * MULTIPLIERS[0]), _halves(c * MULTIPLIERS[1])
        a, b, c, d = high_c ^ b ^ first, low_c, high_a ^ d ^ second, low_a
    return _interleaved(a, c, count), _interleaved(b, d, count)


def _interleaved(first: Value, second: Value, count: Dimension) -> Value:
    return ops.slice_axis(ops.flattened(ops.stack([first, second], 1)), 0, 0, count)


@CONVERTERS("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")
def _random(operator: Operator, shape: Tensor) -> Value:
    result = sizes(shape.value)
    pairs = _pairs(operator, ceil_divide(product(result), 2))
    first, second = (ops.as_dtype(word & 2**23 - 1, np.float32) / 2**23 for word in pairs)
    if operator.kind == "RANDOM_STANDARD_NORMAL":  # Box and Muller's transform.
        radius, angle = ops.sqrt(ops.log(ops.maximum(first, 1e-7)) * -2), second * (2 * math.pi)
        first, second = ops.sin(angle) * radius, ops.cos(angle) * radius
    return ops.reshape(_interleaved(first, second, product(result)), shape=result)


@CONVERTERS("MULTINOMIAL")
def _multinomial(operator: Operator, logits: Tensor, samples: Tensor) -> Value:
    (batch, _), (count,), x = logits.value.shape, sizes(samples.value), ops.as_dtype(logits.value, np.float64)
    high, low = _pairs(operator, batch * count, advance=batch * ceil_divide(count, 4) * 2048)
    uniform = ops.reshape(ops.as_dtype((high & 2**20 - 1) * 2**32 + low, np.float64) / 2**52, shape=(batch, count, 1))
    x = ops.where(ops.absolute(x) < math.inf, x, -math.inf)
    totals = ops.unsqueeze(ops.cumulative(ops.exp(x - ops.reduce_max(x, axes=1, keepdims=True)), axis=1), 1)
    passed = totals <= uniform * ops.reduce_max(totals, axes=2, keepdims=True)
    return ops.reduce_sum(ops.as_dtype(passed, operator.output.dtype), axes=2)
