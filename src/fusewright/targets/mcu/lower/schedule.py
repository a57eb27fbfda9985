"""The order of calls that keeps the fewest bytes alive.

A row is computed once, when the first call that needs it is due, and dies after the last. So a chain of windows
holds a few rows of each layer. Some tasks are goals, which run to their end before anything after them starts.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fusewright.ir import Array, Value
from fusewright.ir.dimensions import ceil_divide
from fusewright.targets.mcu.lower.tasks import PADDING, Task, Use, bytes_of

Call = tuple[Task, int]
SEARCH_CALLS = 400_000
"""The search for goals stops once it has tried schedules of so many calls in all."""


@dataclass
class Schedule:
    """Calls in order, and for each row of each value the first and the last call at which it is alive.

    New state that cannot be written in the old state's place is copied there, after its call in `copies`.
    """

    calls: list[Call]
    lives: dict[Value, Array]
    copies: dict[Value, int]

    def live_bytes(self) -> Array:
        changes = np.zeros(len(self.calls) + 2, np.int64)
        for value, spans in self.lives.items():
            size = bytes_of(value) // len(spans)
            np.add.at(changes, spans[:, 0], size)
            np.add.at(changes, spans[:, 1] + 1, -size)
        return changes.cumsum()[: len(self.calls)] + [task.scratch for task, _ in self.calls]

    def cost(self) -> tuple[int, int]:
        """The peak, and then for how long it lasts."""
        live = self.live_bytes()
        return live.max(), (live == live.max()).sum()


class Scheduler:
    """`inputs` are alive from the start, and `outputs` to the end. Other values that no task makes take no room.

    `state` maps outputs to the inputs that they replace. These inputs are always alive.
    """

    def __init__(
        self, tasks: Sequence[Task], inputs: Sequence[Value], outputs: Sequence[Value], state: Mapping[Value, Value]
    ) -> None:
        self.tasks, self.inputs, self.outputs, self.state = tasks, inputs, outputs, state
        self.makers = {use.value: (task, use.parts) for task in tasks for use in task.writes}
        self.parts = dict.fromkeys((*inputs, *self.makers), 1)
        for task in tasks:
            for use in (*task.sources, *task.writes):
                if use.value in self.parts:
                    self.parts[use.value] = math.lcm(self.parts[use.value], use.parts)
        self.needs = {task: [self._needs(task, call) for call in range(task.calls)] for task in tasks}
        self.touches = {
            task: [self._touches(use, task.calls) for use in (*task.sources, *task.writes) if use.value in self.parts]
            for task in tasks
        }

    def _needs(self, task: Task, call: int) -> list[Call]:
        """For each operand, its maker and how many calls of it must have run."""
        needs = []
        for use in task.sources:
            if use.value in self.makers:
                maker, parts = self.makers[use.value]
                needs.append(
                    (maker, ceil_divide((max(use.rows(call)) + 1) * parts, use.parts) * (maker.calls // parts))
                )
        return needs

    def _touches(self, use: Use, calls: int) -> tuple[Value, Array, Array]:
        """The value, and pairs of a call and one of the value's finest rows."""
        finer = self.parts[use.value] // use.parts
        pairs = np.array([(call, row) for call in range(calls) for row in use.rows(call) if row != PADDING], int)
        pairs = pairs.reshape(-1, 2)
        return use.value, pairs[:, 0].repeat(finer), (pairs[:, 1:] * finer + np.arange(finer)).ravel()

    def run(self, goals: Sequence[Task]) -> Schedule:
        calls: list[Call] = []
        times: dict[Task, list[int]] = {task: [] for task in self.tasks}
        pending = [(task, task.calls) for task in reversed(goals)]
        while pending:
            task, count = pending[-1]
            if (done := len(times[task])) >= count:
                pending.pop()
            elif missing := [need for need in self.needs[task][done] if len(times[need[0]]) < need[1]]:
                pending.append(missing[0])
            else:
                times[task].append(len(calls))
                calls.append((task, done))
        end = len(calls)
        lives = {
            value: np.tile([0 if value in self.inputs else end, 0], (parts, 1)) for value, parts in self.parts.items()
        }
        for task, touches in self.touches.items():
            moments = np.array(times[task], int)
            for value, numbers, rows in touches:
                ran = numbers < len(moments)
                np.minimum.at(lives[value][:, 0], rows[ran], moments[numbers[ran]])
                np.maximum.at(lives[value][:, 1], rows[ran], moments[numbers[ran]])
        for value, spans in lives.items():
            spans[:, 1] = end if value in self.outputs and value not in self.state else spans.max(1)
        copies = {}
        for update, old in self.state.items():
            last_read = int(lives[old].max())
            if lives[update].min() > last_read:
                del lives[update]
            else:
                lives[update][:, 1] = copies[update] = max(int(lives[update].max()), last_read)
            lives[old][:, 1] = end
        return Schedule(calls, lives, copies)

    def _with_early_updates(self, order: Sequence[Task]) -> tuple[Task, ...]:
        """A task that gives new state runs right after its operands are made, so that these need not wait for it."""
        places = {task: float(place) for place, task in enumerate(order)}
        for task in order:
            if self.needs[task][0] and any(use.value in self.state for use in task.writes):
                places[task] = max(places[maker] for maker, _ in self.needs[task][0]) + 1 / (len(order) + 1)
        return tuple(sorted(order, key=places.__getitem__))

    def _orders(self) -> Iterator[Sequence[Task]]:
        """The model's own order, and one that finishes first the operand of each task that needs most memory."""
        yield self.tasks
        peaks: dict[Task, int] = {}
        operands: dict[Task, list[Task]] = {}

        def size(task: Task) -> int:
            return sum(bytes_of(use.value) for use in task.writes)

        for task in self.tasks:
            operands[task] = sorted(dict(self.needs[task][0]), key=lambda maker: size(maker) - peaks[maker])
            held = peak = 0
            for maker in operands[task]:
                peak, held = max(peak, held + peaks[maker]), held + size(maker)
            peaks[task] = max(peak, held + size(task) + task.scratch)
        order: dict[Task, None] = {}
        pending = [self.makers[value][0] for value in self.outputs]
        pending.sort(key=lambda task: peaks[task] - size(task))
        while pending:
            if waiting := [maker for maker in operands[pending[-1]] if maker not in order]:
                pending.append(waiting[0])
            else:
                order[pending.pop()] = None
        yield list(order)

    def candidates(self) -> Iterator[Schedule]:
        """For each order of the tasks, the best schedule that adding and removing single goals finds."""
        last = {self.makers[value][0] for value in self.outputs}
        orders = list(dict.fromkeys(map(self._with_early_updates, self._orders())))
        for order in orders:
            free = [task for task in order if task.calls > 1 and task not in last]
            starts = [(self.run([task for task in order if task not in lazy]), lazy) for lazy in ({*free}, set())]
            best, lazy = min(starts, key=lambda start: start[0].cost())
            trials, least, failures = SEARCH_CALLS // len(orders) // (len(best.calls) + 20 * len(order)), best.cost(), 0
            for trial in range(trials):
                if failures == len(free):
                    break
                changed = lazy ^ {free[trial % len(free)]}
                schedule = self.run([task for task in order if task not in changed])
                failures += 1
                if (cost := schedule.cost()) < least:
                    best, lazy, least, failures = schedule, changed, cost, 0
            yield best
