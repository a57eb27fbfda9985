"""Transposing a square block of vectors in registers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fusewright.codegen.language import Expression, below, lift, ramp_in, shuffle, when
from fusewright.ir import Dimension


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


def each_in_use(column: Dimension, lines: Sequence[Expression]) -> Iterator[tuple[Dimension, Expression]]:
    """For each lane of the index that is in use: its scalar index, and the line of that number."""
    used = ramp_in(column)
    for lane, line in enumerate(lines if used else lines[:1]):
        with when(used is None or below(lane, used.count)):
            yield used.start + lane if used else column, line
