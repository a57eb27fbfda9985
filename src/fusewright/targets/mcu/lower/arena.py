"""The exact offset of every row and of every call's scratch memory."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fusewright.codegen.c.functions import SCRATCH_ALIGNMENT
from fusewright.ir import Array, Value
from fusewright.targets.mcu.lower.schedule import Schedule, Scheduler
from fusewright.targets.mcu.lower.tasks import Task, Use, bytes_of

ALIGNMENT = 4


@dataclass(eq=False)
class Block:
    """Memory that is placed as one. Each of its `pieces` is a first and a last call, a start and an end in bytes."""

    owners: list[Hashable]
    pieces: Array
    alignment: int


@dataclass
class Arena:
    """`offsets` are by value, by value and row for one whose rows lie apart, and by the number of a call."""

    schedule: Schedule
    offsets: dict[Hashable, int]
    bytes: int

    def offset(self, use: Use, row: int) -> int:
        """From the start of the arena, or from the value's own start if it lies elsewhere."""
        if (use.value, row) in self.offsets:
            return self.offsets[use.value, row]
        return self.offsets.get(use.value, 0) + row * use.row_bytes

    def live_at_peak(self) -> list[tuple[Value | Task, int]]:
        """The values with rows alive when most bytes are, and the task if it has scratch memory. Largest first."""
        time = int(self.schedule.live_bytes().argmax())
        task = self.schedule.calls[time][0]
        live: list[tuple[Value | Task, int]] = [(task, task.scratch)]
        for value, spans in self.schedule.lives.items():
            rows = int(((spans[:, 0] <= time) & (time <= spans[:, 1])).sum())
            live.append((value, rows * bytes_of(value) // len(spans)))
        return sorted((item for item in live if item[1]), key=lambda item: -item[1])


def _blocks(schedule: Schedule, contiguous: set[Value]) -> list[Block]:
    blocks: list[Block] = []
    homes: dict[Value, Block] = {}
    for value, spans in schedule.lives.items():
        size = bytes_of(value) // len(spans)
        alignment = max(ALIGNMENT, value.dtype.itemsize)
        if value in contiguous:
            starts = np.arange(len(spans))[:, None] * size
            homes[value] = Block([value], np.hstack([spans, starts, starts + size]), alignment)
        else:
            blocks += [Block([(value, row)], np.array([[*span, 0, size]]), alignment) for row, span in enumerate(spans)]
    for time, (task, _) in enumerate(schedule.calls):
        if task.scratch:
            blocks.append(Block([time], np.array([[time, time, 0, task.scratch]]), SCRATCH_ALIGNMENT))
        result = task.step.outputs[0]
        for old in task.step.overwritable if task.calls == 1 and not task.window and result in homes else ():
            if (
                old in homes
                and old not in schedule.copies
                and old.tensor.bytes == result.tensor.bytes
                and schedule.lives[old].max() == time
            ):
                shared, own = homes[old], homes[result]
                # The earlier values' pieces merge, so that a long chain in place stays small.
                if len(shared.pieces) > 64:
                    shared.pieces = np.array([[shared.pieces[:, 0].min(), time, 0, result.tensor.bytes]])
                shared.owners.append(result)
                shared.pieces, homes[result] = np.vstack([shared.pieces, own.pieces]), shared
                break
    return [*dict.fromkeys(homes.values()), *blocks]


def _place(schedule: Schedule, blocks: Sequence[Block]) -> Arena:
    """Puts each block in turn at the lowest offset where none of its pieces meets an earlier one."""
    placed, count = np.empty((4, sum(len(block.pieces) for block in blocks)), np.int64), 0
    offsets: dict[Hashable, int] = {}
    for block in blocks:
        first, last, start, end = block.pieces.T[:, :, None]
        near = placed[:, :count][:, (placed[0, :count] <= last.max()) & (placed[1, :count] >= first.min())]
        meets = (near[0] <= last) & (near[1] >= first)
        lows, highs = (near[2] - end)[meets], -((start - near[3])[meets] // block.alignment) * block.alignment
        order = lows.argsort()
        trials = np.maximum.accumulate(np.concatenate([[0], highs[order]]))
        offset = int(trials[np.append(trials[:-1] <= lows[order], True).argmax()])
        placed[:, count : count + len(block.pieces)] = (block.pieces + [0, 0, offset, offset]).T
        count += len(block.pieces)
        offsets.update(dict.fromkeys(block.owners, offset))
    return Arena(schedule, offsets, int(placed[3].max(initial=0)))


def plan_arena(
    tasks: Sequence[Task], inputs: Sequence[Value], outputs: Sequence[Value], state: Mapping[Value, Value]
) -> Arena:
    """The smallest arena found. It holds `inputs` at the start and `outputs` at the end, each in one piece.

    An output in `state` ends in the place of the input that it maps to.
    """
    scheduler = Scheduler(tasks, inputs, outputs, state)
    uses = (use for task in tasks for use in (*task.sources, *task.writes) if use.value in scheduler.parts)
    contiguous = {
        *inputs,
        *outputs,
        *(use.value for use in uses if use.parts == 1 or use.parts != scheduler.parts[use.value]),
    }
    priorities = (
        lambda block: (-block.pieces[:, 3].max(), block.pieces[:, 0].min()),
        lambda block: (len(block.pieces) == 1, block.pieces[:, 0].min(), -block.pieces[:, 3].max()),
        lambda block: (len(block.pieces) == 1, -block.pieces[:, 1].max(), -block.pieces[:, 3].max()),
    )
    plans = ((schedule, _blocks(schedule, contiguous)) for schedule in scheduler.candidates())
    arenas = (_place(schedule, sorted(blocks, key=key)) for schedule, blocks in plans for key in priorities)
    best = min(arenas, key=lambda arena: arena.bytes)
    best.offsets |= {update: best.offsets[old] for update, old in state.items() if update not in best.schedule.copies}
    return best
