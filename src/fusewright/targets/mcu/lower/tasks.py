"""Steps as series of calls, each of which touches known rows of its operands."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fusewright import ops
from fusewright.ir import Node, Value
from fusewright.ir.dimensions import product
from fusewright.kernels.fusion.views import keeps_order
from fusewright.lower.grouping import Step
from fusewright.targets.mcu.kernels.convolution import row_conv
from fusewright.targets.mcu.kernels.rows import fixed
from fusewright.targets.mcu.kernels.windows import row_three_by_three, row_totals, row_windows

WINDOW_OPS = (row_conv, row_windows, row_three_by_three, row_totals)
PADDING = -1


def bytes_of(value: Value) -> int:
    return math.prod(fixed(value.shape)) * value.dtype.itemsize


@dataclass(frozen=True)
class Use:
    """A value, cut into `parts` equal rows, and the rows that each call touches."""

    value: Value
    parts: int = 1
    rows: Callable[[int], Sequence[int]] = lambda call: (0,)

    @property
    def row_bytes(self) -> int:
        return bytes_of(self.value) // self.parts


@dataclass(eq=False)
class Task:
    """A step that runs as `calls` calls in order. `window` is the first operand of one of `WINDOW_OPS`."""

    step: Step
    calls: int
    reads: list[Use]
    writes: list[Use]
    window: Use | None = None
    scratch: int = 0
    """The bytes that a call needs for itself."""

    @property
    def sources(self) -> list[Use]:
        return [self.window, *self.reads] if self.window else self.reads


def _row_by_row(value: Value, rows: int) -> Use:
    return Use(value, rows, lambda call: (call,))


def leading_axes(value: Value, rows: int) -> int | None:
    """How many of its first axes make up so many rows."""
    return next((count for count in range(value.rank + 1) if product(value.shape[:count]) == rows), None)


def _keeps_rows(node: Node, operand: Value, rows: int) -> bool:
    if node.op is ops.concatenate:
        return (axes := leading_axes(node.output, rows)) is not None and axes <= node.attributes["axis"]
    if node.op is ops.gather:
        return operand is not node.inputs[0] and node.inputs[0].rank == 1
    same_size = operand.size == node.output.size
    return keeps_order(node) or (node.op.elementwise and node.op is not ops.checked_index and same_size)


def _reads(step: Step, rows: int) -> list[Use]:
    """The inputs, but for the window's. One is read by the row if every path from it to the result keeps rows."""
    by_row: dict[Value, bool] = dict.fromkeys(step.outputs, True)
    for node in reversed(step.nodes):
        if node.output in by_row:
            for operand in node.operands[node is step.anchor :]:
                kept = by_row[node.output] and node is not step.anchor and _keeps_rows(node, operand, rows)
                by_row[operand] = by_row.get(operand, True) and kept
    return [_row_by_row(value, rows) if by_row[value] else Use(value) for value in step.inputs if value in by_row]


def _window_task(step: Step, node: Node) -> Task:
    source = node.inputs[0]
    batch, height = fixed(source.shape[:2])
    while source not in step.inputs:
        source = source.node.inputs[0]
    if node.op is row_totals:
        totals = Use(step.outputs[0], batch, lambda call: (call // height,))
        return Task(step, batch * height, [], [totals], _row_by_row(source, batch * height))
    count = fixed(node.output.shape)[1]
    taps, stride, gap, low, _ = (item[0] for item in node.attributes["placement"])

    def under(call: int) -> list[int]:
        image, row = divmod(call, count)
        rows = (row * stride + tap * gap - low for tap in range(taps))
        return [image * height + row if 0 <= row < height else PADDING for row in rows]

    rows = batch * count
    return Task(
        step, rows, _reads(step, rows), [_row_by_row(step.outputs[0], rows)], Use(source, batch * height, under)
    )


def tasks_of(steps: Sequence[Step]) -> list[Task]:
    """Windows go by the row, and so do the elementwise steps that feed them or follow them."""
    windows = {step: _window_task(step, step.anchor) for step in steps if step.anchor and step.anchor.op in WINDOW_OPS}
    wanted = {use.value: use.parts for task in windows.values() for use in task.sources if use.parts > 1}
    made: dict[Value, int] = {}

    def elementwise_task(step: Step) -> Task | None:
        result = step.outputs[0]
        for rows in (wanted.get(result), *map(made.get, step.inputs)):
            if rows and rows > 1 and result.size and leading_axes(result, rows) is not None:
                reads = _reads(step, rows)
                if result in wanted or any(use.parts == made.get(use.value) for use in reads):
                    return Task(step, rows, reads, [_row_by_row(result, rows)])
        return None

    tasks = []
    for step in steps:
        task = windows.get(step) if step.anchor else elementwise_task(step)
        tasks.append(task or Task(step, 1, list(map(Use, step.inputs)), list(map(Use, step.outputs))))
        made.update({use.value: use.parts for use in tasks[-1].writes if use.parts > 1})
    return tasks
