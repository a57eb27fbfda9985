"""Cutting work into tasks that fit the cache and feed every thread."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from fusewright.codegen.language import Worth, below, let, parallel, select, unflatten
from fusewright.ir import Dimension, Shape
from fusewright.ir.dimensions import ceil_divide, maximum, minimum, product
from fusewright.kernels.context import size_hint
from fusewright.machine import Machine

NEAR_CYCLES, FAR_CYCLES = 3000, 30_000
"""Below this much work, handing a part to another core costs more than it saves: with a shared cache, and without."""
STAYING_CYCLES = 12_000
"""The same without a shared cache, for work whose data would move only if it were not shared."""

ROWS_IN_A_BAND = 4
"""With fewer, much of what a window reads belongs to another thread."""

TASK_CYCLES = 40_000
"""Tasks of about this length are cheap to hand out, and let an idle thread relieve a slow one."""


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

    def part(self, number: Dimension) -> tuple[Dimension, Dimension]:
        """The start and length of a part."""
        if self.parts == 1:
            return 0, self.size
        units = ceil_divide(self.size, self.unit)
        if isinstance(units, int) and isinstance(self.parts, int) and units % self.parts == 0:
            length = units // self.parts * self.unit
            return number * length, length if self.size % self.unit == 0 else let(
                minimum(length, self.size - number * length)
            )
        start = let(number * units // self.parts, units) * self.unit
        return start, let(minimum((number + 1) * units // self.parts * self.unit, self.size) - start, self.largest + 1)


def split(size: Dimension, unit: int, wanted: Dimension, most: Dimension | None = None, multiple: int = 1) -> Split:
    """`wanted` parts, or more to keep each within `most`, but no empty one. Several parts come in a `multiple`."""
    units = ceil_divide(size, unit)
    parts = wanted if most is None else maximum(wanted, ceil_divide(units, maximum(most // unit, 1)))
    if multiple > 1:
        parts = minimum(ceil_divide(parts, multiple) * multiple, (parts - 1) * multiple + 1)
    return Split(size, unit, let(maximum(minimum(parts, units), 1)))


def tasks_wanted(machine: Machine, cycles: Dimension, existing: Dimension = 1, each: int = 4) -> Dimension:
    """Into how many parts to cut each of the `existing` tasks, for up to `each` tasks a thread."""
    if machine.threads == 1 or (isinstance(cycles, int) and cycles <= NEAR_CYCLES):
        return 1
    rounds = maximum(minimum(cycles // (TASK_CYCLES * machine.threads), each), 1)
    return let(ceil_divide(rounds * machine.threads, maximum(existing, 1)))


def share(
    machine: Machine, cycles: Dimension, *splits: Split, moved: Dimension | None = None
) -> Iterator[list[tuple[Dimension, Dimension]]]:
    """A parallel loop over every combination of parts, which gives each as its start and length.

    Sharing must also pay for the bytes `moved` between the cores' caches. Past a part of the cache they would
    have left it anyway.
    """
    counts, most = tuple(item.parts for item in splits), machine.level2_bytes // 4
    moved = most if moved is None else minimum(moved, most)
    near, far = (
        below(NEAR_CYCLES + moved // 64, cycles),
        below(STAYING_CYCLES if moved == 0 else FAR_CYCLES + moved // 2, cycles),
    )
    worth = select(far, Worth.ALWAYS, select(near, Worth.BETWEEN_NEAR_CORES, Worth.NEVER))
    for task in parallel(product(counts), worth if machine.threads > 1 else Worth.NEVER):
        numbers = [let(number, count) for number, count in zip(unflatten(task, counts), counts, strict=True)]
        yield [item.part(number) for item, number in zip(splits, numbers, strict=True)]


def moved_by_bands(machine: Machine, shape: Shape, otherwise: Dimension | None = None) -> Dimension | None:
    """For `share`. A thread keeps its band of a tall channels-last image between layers, so little moves."""
    is_tall = len(shape) > 3 and size_hint(shape[0], 1) * size_hint(shape[1], 64) >= ROWS_IN_A_BAND * machine.threads
    return 0 if is_tall else otherwise


def each(size: Dimension) -> Split:
    """One part for each element."""
    return _Each(size, 1, size)


class _Each(Split):
    def part(self, number: Dimension) -> tuple[Dimension, Dimension]:
        return number, 1
