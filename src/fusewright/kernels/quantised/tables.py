"""A function of one byte, given by its table, as an elementwise op. Unlike a gather, it can join an epilogue."""

from __future__ import annotations

import numpy as np

from fusewright.ir import TensorType, Value, primitive
from fusewright.kernels.language import INDEX, Expression, let, table, vector
from fusewright.kernels.scalars import spells


@primitive
def tabulated(x: Value, *, entries: bytes) -> TensorType:
    """The uint8 among 256 `entries` that each uint8 picks."""
    return x.tensor


tabulated.elementwise = True


@spells(tabulated)
def _look_up(x: Expression, *, entries: bytes) -> Expression:
    """Scalar loads use units that an epilogue leaves idle, and so beat both gathers and byte shuffles."""
    size = min(x.lanes, 8)
    words, found = x.bits_as(f"u{size}"), table(np.frombuffer(entries, np.uint8))
    indices = (words.lane(lane // size) >> 8 * (lane % size) & 255 for lane in range(x.lanes))
    return vector([found[let(index.to(INDEX), 256)] for index in indices])
