"""Folding repeated blocks, such as a transformer's layers, into one box or one line that opens."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from fusewright.tools.report.boxes import Box, count_boxes
from fusewright.tools.tables import Line, Table

Item = TypeVar("Item")
FEWEST_REPEATS, FEWEST_FOLDED = 3, 24
"""Less than this is easier to read unfolded."""
MOST_BOXES = 600
"""Graphviz is slow on more, so a longer diagram without repeats is cut into parts."""


def repeats(keys: Sequence[Hashable]) -> list[tuple[int, int, int]]:
    """The stretches in which a block of keys repeats, each as its start, its end and the block's length.

    A stretch may end in part of a block. Longer stretches win, and then shorter blocks.
    """
    numbers: dict[Hashable, int] = {}
    codes = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
    # Some run of four keys is nearly always in a block only once, so its distances include the block's length.
    seen: dict[Hashable, int] = {}
    periods = set()
    for place in range(len(keys) - 3):
        run = codes[place : place + 4].tobytes()
        periods.add(place - seen.get(run, place))
        seen[run] = place
    found = []
    for period in (period for period in periods if 0 < period * FEWEST_REPEATS <= len(keys)):
        edges = np.flatnonzero(np.diff(codes[period:] == codes[:-period], prepend=False, append=False)).reshape(-1, 2)
        long = edges[edges[:, 1] + period - edges[:, 0] >= max(period * FEWEST_REPEATS, FEWEST_FOLDED)]
        found += [(start, end + period, period) for start, end in long.tolist()]
    taken, chosen = np.zeros(len(keys), bool), []
    for start, end, period in sorted(found, key=lambda stretch: (stretch[0] - stretch[1], stretch[2])):
        # What is taken is longer, so it can only cover this stretch's ends.
        free = start + np.flatnonzero(~taken[start:end])
        if len(free) >= max(period * FEWEST_REPEATS, FEWEST_FOLDED) and free[-1] - free[0] < len(free):
            taken[free] = True
            chosen.append((int(free[0]), int(free[-1]) + 1, period))
    return sorted(chosen)


def _folded(
    items: Sequence[Item],
    keys: Sequence[Hashable],
    join: Callable[[list[list[Item]]], Item],
    cost_of_cut: Callable[[int], int] = lambda place: 0,
) -> list[Item]:
    """`join` makes one item of the blocks. Where there is a choice, they start where a cut costs least."""
    result: list[Item] = []
    done = 0
    for start, end, period in repeats(keys):
        count, spare = divmod(end - start, period)
        start = min(range(start, start + spare + 1), key=lambda place: cost_of_cut(place + period))  # noqa: B023
        blocks = [list(items[first : first + period]) for first in range(start, start + period * count, period)]
        result += [*items[done:start], join(blocks)]
        done = start + period * count
    return [*result, *items[done:]]


def folded_table(table: Table) -> Table:
    def join(blocks: list[list[Line]]) -> Line:
        groups = [table.group(f"block {number}", block, folded=True) for number, block in enumerate(blocks, 1)]
        likeness = f"blocks of {len(blocks[0])} rows, from" if len(blocks[0]) > 1 else "like"
        name = f"{len(blocks)} {likeness} {blocks[0][0].cells[table.tree]}"
        return table.group(name, groups if len(blocks[0]) > 1 else [line for (line,) in blocks], folded=True)

    def fold(lines: list[Line]) -> list[Line]:
        lines = [replace(line, children=fold(line.children)) if line.children else line for line in lines]
        return _folded(lines, [line.kind or place for place, line in enumerate(lines)], join)

    return replace(table, lines=fold(table.lines))


def folded_boxes(boxes: list[Box]) -> list[Box]:
    """The boxes that remain keep their `sources`, which may now lie inside a folded one."""
    for box in boxes:
        box.bodies = [(name, folded_boxes(body)) for name, body in box.bodies]
    return _fold(boxes)


def _fold(boxes: list[Box]) -> list[Box]:
    if len(boxes) < FEWEST_FOLDED:
        return boxes
    places = {box: place for place, box in enumerate(boxes)}
    last_read = {source: place for place, box in enumerate(boxes) for source in box.sources if source in places}
    changes = np.zeros(len(boxes) + 1, int)
    for source, last in last_read.items():
        changes[places[source] + 1] += 1
        changes[last + 1] -= 1
    arrows_across = np.cumsum(changes)

    def join(blocks: list[list[Box]]) -> Box:
        bodies = [(f"block {number} of {len(blocks)}", _fold(block)) for number, block in enumerate(blocks, 1)]
        if len(blocks[0]) == 1:
            return _group(f"{len(blocks)} × {blocks[0][0].title}", blocks[0][0].caption, bodies)
        return _group(f"{len(blocks)} × block", f"of {count_boxes(blocks[0])} nodes", bodies)

    keys = [(box.family == "terminal" or box.title, box.caption, len(box.sources)) for box in boxes]
    result = _folded(boxes, keys, join, arrows_across.__getitem__)
    if len(result) <= MOST_BOXES:
        return result
    parts = [result[start : start + MOST_BOXES // 2] for start in range(0, len(result), MOST_BOXES // 2)]
    named = {f"part {number} of {len(parts)}": part for number, part in enumerate(parts, 1)}
    return [_group(name, f"{count_boxes(part)} nodes", [(name, part)]) for name, part in named.items()]


def _group(title: str, caption: str, bodies: list[tuple[str, list[Box]]]) -> Box:
    sources = dict.fromkeys(source for _, body in bodies for box in body for source in box.sources)
    return Box(title, caption, "group", bodies=bodies, sources=list(sources))
