"""The memory plan: values whose lifetimes do not meet share a slot of the arena."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from fusewright.ir import Dimension, Value
from fusewright.ir.dimensions import substitute, symbols_of
from fusewright.lower.grouping import Step


@dataclass(eq=False)
class Slot:
    """A piece of the arena, as large as the largest of its values. `estimate` guides the plan only."""

    values: list[Value] = field(default_factory=list)
    estimate: int = 0


def lifetimes(steps: Sequence[Step]) -> dict[Value, tuple[int, int]]:
    """For each value that a step makes: that step, and the last one that reads it."""
    spans = {value: (number, number) for number, step in enumerate(steps) for value in step.outputs}
    for number, step in enumerate(steps):
        spans.update({value: (spans[value][0], number) for value in step.inputs if value in spans})
    return spans


def _estimate(size: Dimension) -> int:
    return substitute(size, dict.fromkeys(symbols_of(size), 256))


def plan(steps: Sequence[Step], in_arena: Callable[[Value], bool], kept: set[Value]) -> list[Slot]:
    """Slots for the values that `in_arena` accepts. Those in `kept` outlive the last step."""
    spans = lifetimes(steps)
    slots: list[Slot] = []
    free: list[Slot] = []
    taken: dict[Value, Slot] = {}
    for number, step in enumerate(steps):
        ending = [
            value
            for value in (*step.inputs, *step.outputs)
            if value in spans and spans[value][1] == number and value not in kept
        ]
        for value in filter(in_arena, step.outputs):
            size = _estimate(value.tensor.bytes)
            same = [
                old
                for old in step.overwritable
                if old in ending and old in taken and old.dtype.itemsize == value.dtype.itemsize
            ]
            if same:
                slot = taken.pop(same[0])
            elif free:
                # The slot that grows least, then the tightest, then the one most likely to be in the cache.
                slot = min(reversed(free[-32:]), key=lambda slot: (max(size - slot.estimate, 0), slot.estimate))  # noqa: B023
                free.remove(slot)
            else:
                slots.append(slot := Slot())
            slot.values.append(value)
            slot.estimate, taken[value] = max(slot.estimate, size), slot
        free.extend(taken.pop(value) for value in ending if value in taken)
    return slots
