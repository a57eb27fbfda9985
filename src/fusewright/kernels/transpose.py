"""Transposing in registers: square blocks of vectors, and a few vectors whose lanes are interleaved."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from fusewright.codegen.language import (
    Buffer,
    Expression,
    Ramp,
    below,
    join,
    let,
    lift,
    local,
    loop,
    loops,
    mark,
    ramp_in,
    shuffle,
    vectors,
    when,
)
from fusewright.ir import Dimension, DType, Shape
from fusewright.ir.dimensions import ceil_divide, maximum, minimum
from fusewright.machine.costs import LONGEST_INTERLEAVED_AXIS, size_hint
from fusewright.machine.variants import variant

REGISTER_TRANSPOSE = variant("register_transpose", "Reads along one axis and writes along another, by square blocks.")
INTERLEAVED_AXIS = variant("interleaved_axis", "Moves a short axis, such as an image's colours, last by shuffles.")


def transposed(rows: Sequence[Expression]) -> list[Expression]:
    """The columns of as many vectors as each has lanes."""
    lanes = len(rows)
    rows = [lift(row, lanes=lanes) for row in rows]
    for gap in (2**power for power in range(lanes.bit_length() - 1)):
        # Each round swaps one bit of the row's number with that bit of the lane's.
        low = [lanes + lane - gap if lane & gap else lane for lane in range(lanes)]
        for first in (row for row in range(lanes) if not row & gap):
            pair = rows[first], rows[first + gap]
            rows[first], rows[first + gap] = (
                shuffle(pair[0], [lane + shift for lane in low], pair[1]) for shift in (0, gap)
            )
    return list(rows)


def interleaves(lanes: int, length: Dimension, short: Dimension) -> bool:
    """Whether to write [length, short] with vectors that run along the first axis."""
    applies = lanes > 1 and isinstance(short, int) and 1 < short <= LONGEST_INTERLEAVED_AXIS
    return applies and INTERLEAVED_AXIS.wanted(size_hint(length) >= lanes > size_hint(short))


def store_interleaved(target: Buffer, used: Ramp | None, parts: Sequence[Expression]) -> None:
    """Stores the first lane of every part, then the second, and so on for the lanes that are `used`."""
    count, (lanes, in_use) = len(parts), (used.lanes, used.count) if used else (1, 1)
    joined = join([lift(part, lanes=lanes) for part in [*parts, *parts][: 1 << (count - 1).bit_length()]])
    for start in range(0, count * lanes, lanes):
        picked = [place % count * lanes + place // count for place in range(start, start + lanes)]
        with when(below(start, count * in_use)):
            target.store(start, shuffle(joined, picked), lanes, minimum(maximum(count * in_use - start, 0), lanes))


def each_in_use(column: Dimension, lines: Sequence[Expression]) -> Iterator[tuple[Dimension, Expression]]:
    """For each lane of the index that is in use: its scalar index, and the line of that number."""
    used = ramp_in(column)
    for lane, line in enumerate(lines if used else lines[:1]):
        with when(used is None or below(lane, used.count)):
            yield used.start + lane if used else column, line


def transpose_range(
    dtype: DType,
    lanes: int,
    starts: Shape,
    counts: Shape,
    limits: Shape,
    read: Callable[[Dimension, Dimension], Expression],
    write: Callable[[Dimension, Dimension, Expression], None],
) -> None:
    """Copies a range of rows and columns. `read` gets a vector of rows, and `write` a vector of columns."""
    block = local(dtype, lanes * lanes)
    for line in loop(lanes):
        block.store(line * lanes, 0, lanes)
    for across, down in loops((ceil_divide(counts[1], lanes), ceil_divide(counts[0], lanes))):
        numbers = down, across
        mark(REGISTER_TRANSPOSE)
        top, left = (start + number * lanes for start, number in zip(starts, numbers, strict=True))
        height, width = (
            lanes if count % lanes == 0 else let(minimum(count - number * lanes, lanes), lanes + 1)
            for count, number in zip(counts, numbers, strict=True)
        )
        for rows in vectors(height, lanes, top, limits[0]):
            for step in loop(width):
                block.store(step * lanes, read(rows, let(left + step, limits[1])), lanes)
        for line, column in enumerate(transposed([block.load(line * lanes, lanes) for line in range(lanes)])):
            block.store(line * lanes, column)
        for columns in vectors(width, lanes, left, limits[1]):
            for step in loop(height):
                write(let(top + step, limits[0]), columns, block.load_for(columns, step * lanes))
