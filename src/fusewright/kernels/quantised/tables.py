"""A function of one byte, given by its table, as an elementwise op. Unlike a gather, it can join an epilogue."""

from __future__ import annotations

import numpy as np

from fusewright.ir import Array, TensorType, Value, primitive
from fusewright.kernels.language import Expression, constant, emit, let, select, shuffle, table, vector
from fusewright.kernels.scalars import spells

CHUNK = 16
"""The entries that one byte shuffle picks from."""


@primitive
def tabulated(x: Value, *, entries: bytes, shuffles: bool) -> TensorType:
    """The uint8 among 256 `entries` that each uint8 picks. With `shuffles`, by the byte shuffles of AVX2."""
    return x.tensor


tabulated.elementwise = True


@spells(tabulated)
def _look_up(x: Expression, *, entries: bytes, shuffles: bool) -> Expression:
    array = np.frombuffer(entries, np.uint8)
    if not shuffles or x.lanes < CHUNK // 2:
        return vector([table(array)[let(x.lane(lane).to(np.int64), 256)] for lane in range(x.lanes)])
    if x.lanes <= CHUNK:
        return _shuffled(x, array)
    half = x.lanes // 2
    low, high = (
        _look_up(shuffle(x, range(start, start + half)), entries=entries, shuffles=True) for start in (0, half)
    )
    return shuffle(low, range(x.lanes), high)


def _shuffled(x: Expression, entries: Array) -> Expression:
    """Looks in both halves of the table at once, one in each half of a register.

    A shuffle gives zero for a negative index, so each chunk is stored as its difference from the one before.
    """
    chunks = entries.reshape(2, -1, CHUNK).swapaxes(0, 1).reshape(-1, 2 * CHUNK)
    differences = table(chunks ^ np.vstack([np.zeros_like(chunks[:1]), chunks[:-1]]))
    index, found = shuffle(x, [lane % x.lanes for lane in range(2 * CHUNK)]) & 127, constant(0, np.uint8, 2 * CHUNK)
    for number in range(len(chunks)):
        chunk = differences.load(number * 2 * CHUNK, 2 * CHUNK)
        found, index = found ^ emit("shuffle_bytes", x.dtype, 2 * CHUNK, [chunk, index]), index - CHUNK
    return select(x.to(np.int8) < 0, shuffle(found, range(CHUNK, CHUNK + x.lanes)), shuffle(found, range(x.lanes)))
