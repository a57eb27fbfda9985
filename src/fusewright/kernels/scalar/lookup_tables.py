"""A function of one byte, given by its table, as an elementwise op. Unlike a gather, it can join an epilogue."""

from __future__ import annotations

from functools import reduce

import numpy as np

from fusewright.codegen.language import (
    INDEX,
    Expression,
    constant,
    emit,
    join,
    let,
    mark,
    select,
    shuffle,
    table,
    vector,
)
from fusewright.ir import TensorType, Value, primitive
from fusewright.kernels.scalar.table import LONG_OPS, spells
from fusewright.machine.variants import variant

BY_SHUFFLES = variant("table_by_shuffles", "A table of 256 bytes is read by 16 byte shuffles, and not lane by lane.")
SHORTEST_SHUFFLE = 32
LINE = 16
"""The entries that one shuffle can pick from."""


@primitive
def tabulated(x: Value, *, entries: bytes, shuffled: int = 0) -> TensorType:
    """The uint8 among 256 `entries` that each uint8 picks. The machine can shuffle vectors of `shuffled` bytes."""
    return x.tensor


tabulated.elementwise = True
LONG_OPS.add(tabulated)


@spells(tabulated)
def _look_up(x: Expression, *, entries: bytes, shuffled: int) -> Expression:
    array = np.frombuffer(entries, np.uint8)
    if shuffled and BY_SHUFFLES.wanted(x.lanes >= SHORTEST_SHUFFLE):
        mark(BY_SHUFFLES)
        width = min(shuffled, max(x.lanes, SHORTEST_SHUFFLE))
        parts = (shuffle(x, [(start + lane) % x.lanes for lane in range(width)]) for start in range(0, x.lanes, width))
        return shuffle(join([_by_shuffles(part, array) for part in parts]), range(x.lanes))
    size = min(x.lanes, 8)  # For few lanes, scalar loads beat both gathers and shuffles.
    words, found = x.bits_as(f"u{size}"), table(array)
    indices = (words.lane(lane // size) >> 8 * (lane % size) & 255 for lane in range(x.lanes))
    return vector([found[let(index.to(INDEX), 256)] for index in indices])


def _by_shuffles(x: Expression, entries: np.ndarray) -> Expression:
    """A shuffle gives zero for a negative index, so each line up to the right one adds its difference."""
    halves = entries.reshape(2, -1, LINE)
    differences = np.diff(halves, axis=1, prepend=np.uint8(0))
    indices = [(x & 127) - start for start in range(0, 128, LINE)]

    def picked(line: np.ndarray, index: Expression) -> Expression:
        repeated = constant(np.tile(line, x.lanes // LINE), np.uint8, x.lanes)
        return emit("pick_bytes", x.dtype, x.lanes, [repeated, index])

    low, high = (reduce(Expression.__add__, map(picked, lines, indices)) for lines in differences)
    return select(x.to(np.int8) < 0, high, low)
