"""What the GPU adds to the kernel language.

A kernel is traced as a scalar program. An index that comes from `lanes` stands for a whole row or column of a
two-dimensional tile, and so does all that is computed from it. Memory is touched only where the guards of its
address hold, so fused code needs to know nothing of tiles or masks.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fusewright.codegen.language import (
    INDEX,
    VOID,
    Effect,
    Expression,
    Variable,
    emit,
    is_multiple,
    let,
    lift,
    loop,
    select,
)
from fusewright.ir import Dimension
from fusewright.ir.dimensions import at_most, ceil_divide, minimum

ROWS, COLUMNS = 0, 1

LONGEST_RUN = 256
"""Of additions into one float32, which then errs by under 1e-5 even if all of them round the same way."""


class Lanes(NamedTuple):
    """`size` consecutive indices `at` along one axis of a tile, of which those `in_use` lie inside the tensor."""

    at: Dimension
    in_use: Expression | bool
    size: int


def tile_size(count: Dimension, most: int, least: int = 1) -> int:
    """The power of two between `least` and `most` that covers `count` most tightly."""
    return max(min(1 << (count - 1).bit_length(), most), least) if isinstance(count, int) else most


def guarded(position: Dimension | Expression, valid: Expression | bool, limit: Dimension) -> Dimension:
    """An index that is below `limit` where it is `valid`. Elsewhere, what depends on it touches no memory."""
    if valid is True:
        return let(position, limit)
    return let(emit("guard", INDEX, 1, [lift(position), lift(valid, np.dtype(np.bool_))]), limit)


def lane_numbers(size: int, axis: int) -> Expression:
    return emit("lanes", INDEX, detail=(axis, size))


def lanes(number: Dimension, size: int, count: Dimension, axis: int, may_overshoot: bool = False) -> Lanes:
    """One of the tiles into which `count` indices are cut. If `number` `may_overshoot`, it can be past the last."""
    position = number * size + (size > 1 and let(lane_numbers(size, axis), size))
    if is_multiple(count, size) and not may_overshoot:
        return Lanes(position if isinstance(count, int) else let(position, count), True, size)
    in_use = lift(position) < count
    return Lanes(guarded(position, in_use, count), in_use, size)


def sweep(count: Dimension, size: int, axis: int = COLUMNS) -> Iterator[Lanes]:
    """A loop over all the tiles of `count` indices."""
    for number in loop(ceil_divide(count, size)):
        yield lanes(number, size, count, axis)


def summing(
    count: Dimension, totals: Sequence[Variable], block: int = LONGEST_RUN, levels: int = 2
) -> Iterator[tuple[Dimension, Sequence[Variable]]]:
    """A loop that adds to the variables that it is given. These are partial sums of `totals` if the loop is long."""
    if at_most(count, block) or not levels or totals[0].slot.dtype != np.float32:
        for number in loop(count):
            yield number, totals
        return
    for outer, sums in summing(ceil_divide(count, block), totals, levels=levels - 1):
        partial_sums = [Variable(0, np.float32) for _ in totals]
        for inner in loop(block if is_multiple(count, block) else minimum(block, count - outer * block)):
            yield let(outer * block + inner, count), partial_sums
        for total, partial_sum in zip(sums, partial_sums, strict=True):
            total.value = total.value + partial_sum.value


def transposed(x: Expression) -> Expression:
    return emit("transpose", x.dtype, 1, [x], effect=Effect.GUARDED)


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
    is_last = lane_numbers(columns.size, COLUMNS).equals(columns.size - 1)
    return across("sum", select(is_last, x.bits_as(f"i{x.dtype.itemsize}"), 0), rows, columns).bits_as(x.dtype)


def dot(
    a: Expression, b: Expression, addend: Expression, sizes: tuple[int, int, int], tf32: bool = False
) -> Expression:
    """`a @ b + addend` on tiles. `sizes` are the rows, the depth and the columns."""
    return emit("dot", addend.dtype, 1, [a, b, addend], (sizes, tf32), Effect.GUARDED)


def barrier() -> None:
    """Orders the memory accesses of one program's threads."""
    emit("barrier", VOID, effect=Effect.ORDERED)
