"""What the GPU adds to the kernel language.

A kernel is traced as a scalar program. An index that comes from `lanes` stands for a whole row or column of a
two-dimensional tile, and so does all that is computed from it. Memory is touched only where the guards of its
address hold, so fused code needs to know nothing of tiles or masks.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fusewright.codegen.language import INDEX, VOID, Effect, Expression, emit, is_multiple, let, lift, loop, select
from fusewright.ir import Dimension
from fusewright.ir.dimensions import ceil_divide

ROWS, COLUMNS = 0, 1


class Lanes(NamedTuple):
    """`size` consecutive indices `at` along one axis of a tile, of which those `in_use` lie inside the tensor."""

    at: Dimension
    in_use: Any
    size: int


def tile_size(count: Dimension, most: int, least: int = 1) -> int:
    """The power of two between `least` and `most` that covers `count` most tightly."""
    return max(min(1 << (count - 1).bit_length(), most), least) if isinstance(count, int) else most


def guarded(position: Dimension | Expression, valid: Any, limit: Dimension) -> Dimension:
    """An index that is below `limit` where it is `valid`. Elsewhere, what depends on it touches no memory."""
    if valid is True:
        return let(position, limit)
    return let(emit("guard", INDEX, 1, [lift(position), lift(valid, np.dtype(np.bool_))]), limit)


def lanes(number: Dimension, size: int, count: Dimension, axis: int) -> Lanes:
    """One of the tiles into which `count` indices are cut."""
    position = number * size + (size > 1 and let(emit("lanes", INDEX, detail=(axis, size)), size))
    if is_multiple(count, size):
        return Lanes(position if isinstance(count, int) else let(position, count), True, size)
    in_use = lift(position) < count
    return Lanes(guarded(position, in_use, count), in_use, size)


def sweep(count: Dimension, size: int, axis: int = COLUMNS) -> Iterator[Lanes]:
    """A loop over all the tiles of `count` indices."""
    for number in loop(ceil_divide(count, size)):
        yield lanes(number, size, count, axis)


def across(function: str, x: Expression, rows: Lanes, columns: Lanes) -> Expression:
    """Triton's "sum", "max", "min", "cumsum" or "cumprod" along each row of a tile, unused lanes included."""
    if columns.size == 1:
        return x
    if x.dtype.itemsize < 4:
        return across(function, x.to(np.int32), rows, columns).to(x.dtype)
    opcode = "scan" if function.startswith("cum") else "reduce"
    return emit(opcode, x.dtype, 1, [x], (function, (rows.size, columns.size)), Effect.GUARDED)


def last_column(x: Expression, rows: Lanes, columns: Lanes) -> Expression:
    """Picks by adding zeros to the bits, which keeps NaN and the sign of zero."""
    is_last = emit("lanes", INDEX, detail=(COLUMNS, columns.size)).equals(columns.size - 1)
    return across("sum", select(is_last, x.bits_as(f"i{x.dtype.itemsize}"), 0), rows, columns).bits_as(x.dtype)


def dot(a: Expression, b: Expression, addend: Expression, sizes: tuple[int, int, int], precision: str) -> Expression:
    """`a @ b + addend` on tiles. `sizes` are the rows, the depth and the columns."""
    return emit("dot", addend.dtype, 1, [a, b, addend], (sizes, precision), Effect.GUARDED)


def barrier() -> None:
    """Orders the memory accesses of one program's threads."""
    emit("barrier", VOID, effect=Effect.ORDERED)
