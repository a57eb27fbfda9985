"""Cutting work into tasks that fit the cache and feed every thread. The number of threads is known only at run time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from fusewright.codegen.language import (
    THREADS,
    Condition,
    Worth,
    below,
    let,
    lift,
    loop,
    parallel,
    same,
    select,
    unflatten,
)
from fusewright.ir import Dimension, Shape
from fusewright.ir.dimensions import at_most, ceil_divide, maximum, minimum, product, round_up
from fusewright.machine import Machine, costs

Part = tuple[Dimension, Dimension]
"""A start and a length."""


def threads_of(machine: Machine) -> Dimension:
    return THREADS if machine.threaded else 1


def size_if(condition: Condition, chosen: Dimension, otherwise: Dimension) -> Dimension:
    """One of two sizes that are not negative."""
    if isinstance(condition, bool) or chosen == otherwise:
        return otherwise if condition is False else chosen
    return let(select(condition, lift(chosen), lift(otherwise)))


@dataclass(frozen=True)
class Split:
    """A range of `size`, cut at multiples of `unit` into `parts` that differ by at most one unit."""

    size: Dimension
    unit: int
    parts: Dimension

    @property
    def largest(self) -> Dimension:
        if self.parts == 1:
            return self.size
        return let(minimum(ceil_divide(ceil_divide(self.size, self.unit), self.parts) * self.unit, self.size))

    @property
    def remainder(self) -> int | None:
        """What a part has past whole units, if it has anything. None if only the run can tell."""
        return rest if isinstance(rest := self.size % self.unit, int) else None

    def part(self, number: Dimension) -> Part:
        if self.parts == 1:
            return 0, self.size
        units = ceil_divide(self.size, self.unit)
        if isinstance(units, int) and isinstance(self.parts, int) and units % self.parts == 0:
            count: Dimension = units // self.parts
            first = number * count
        else:
            first = let(number * units // self.parts, units)
            count = let((number + 1) * units // self.parts - first, ceil_divide(units, self.parts) + 1)
        if self.remainder == 0:
            return first * self.unit, count * self.unit
        return first * self.unit, let(minimum(count * self.unit, self.size - first * self.unit), self.largest + 1)


def split(
    size: Dimension, unit: int, wanted: Dimension, most: Dimension | None = None, multiple: Dimension = 1
) -> Split:
    """`wanted` parts, or more to keep each within `most`, but no empty one. Several parts come in a `multiple`."""
    units = ceil_divide(size, unit)
    parts = wanted if most is None else maximum(wanted, ceil_divide(units, maximum(most // unit, 1)))
    if multiple != 1 and parts != 1:
        parts = let(parts)
        parts = minimum(round_up(parts, multiple), (parts - 1) * multiple + 1)
    return Split(size, unit, let(maximum(minimum(parts, units), 1)))


def tasks_wanted(machine: Machine, cycles: Dimension, existing: Dimension = 1, each: Dimension = 4) -> Dimension:
    """Into how many parts to cut each of the `existing` tasks, for up to `each` tasks a thread."""
    if not machine.threaded or at_most(cycles, costs.NEAR_CYCLES):
        return 1
    # A thread that is alone needs only one task.
    rounds = minimum(cycles // (costs.TASK_CYCLES * THREADS), minimum(each, (THREADS - 1) * each))
    return let(ceil_divide((1 if each == 1 else maximum(rounds, 1)) * THREADS, maximum(existing, 1)))


def share(machine: Machine, cycles: Dimension, *splits: Split, moved: Dimension | None = None) -> Iterator[list[Part]]:
    """A parallel loop over every combination of parts.

    Sharing must also pay for the bytes `moved` between the cores' caches. Past a part of the cache they would
    have left it anyway. By default none are taken to move, as the steps around a long one are shared by rows too.
    """
    counts, most = tuple(item.parts for item in splits), machine.level2_bytes // 4
    near_moved, moved = (most, 0) if moved is None else (minimum(moved, most),) * 2
    worth = Worth.NEVER
    if machine.threaded and not at_most(cycles, costs.NEAR_CYCLES):
        far = below(size_if(same(moved, 0), costs.STAYING_CYCLES, costs.FAR_CYCLES + moved // 2), cycles)
        near = below(costs.NEAR_CYCLES + near_moved // 64, cycles)
        worth = select(far, Worth.ALWAYS, select(near, Worth.BETWEEN_NEAR_CORES, Worth.NEVER))
    for task in parallel(product(counts), worth):
        numbers = [let(number, count) for number, count in zip(unflatten(task, counts), counts, strict=True)]
        yield [item.part(number) for item, number in zip(splits, numbers, strict=True)]


def each_row(
    machine: Machine, rows: Dimension, cycles: Dimension, moved: Dimension | None = None
) -> Iterator[Dimension]:
    """A parallel loop over rows that take `cycles` in all."""
    for ((first, count),) in share(machine, cycles, split(rows, 1, tasks_wanted(machine, cycles)), moved=moved):
        for step in loop(count):
            yield let(first + step, rows)


def moved_by_bands(machine: Machine, shape: Shape, otherwise: Dimension | None = None) -> Dimension:
    """For `share`. A thread keeps its band of a tall NHWC image from layer to layer, so little moves."""
    is_tall = len(shape) > 3 and below(costs.ROWS_IN_A_BAND * threads_of(machine) - 1, shape[0] * shape[1])
    return size_if(is_tall, 0, machine.level2_bytes if otherwise is None else otherwise)


def each(size: Dimension) -> Split:
    """One part for each element."""
    return _Each(size, 1, size)


class _Each(Split):
    def part(self, number: Dimension) -> Part:
        return number, 1
