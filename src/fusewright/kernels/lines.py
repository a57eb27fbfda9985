"""The loop of a kernel that takes each line along an axis by itself."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from fusewright.codegen.language import unflatten
from fusewright.ir import Dimension, Shape
from fusewright.ir.dimensions import product
from fusewright.kernels.tasks import each_row
from fusewright.machine import Machine
from fusewright.ops.movement import replaced

Along = Callable[[Dimension], Shape]
"""Gives the index of a position on a line."""


def each_line(machine: Machine, shape: Shape, axis: int, cycles: Dimension) -> Iterator[tuple[Dimension, Along]]:
    """A parallel loop over the lines along `axis`, with each one's number. They take `cycles` in all."""
    others = replaced(shape, axis, 1)
    for line in each_row(machine, product(others), cycles):
        at = unflatten(line, others)
        yield line, lambda position: replaced(at, axis, position)
