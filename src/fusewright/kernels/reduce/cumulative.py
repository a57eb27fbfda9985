"""Running sums and products. Lanes take different lines, so each line is still combined strictly in order."""

from __future__ import annotations

import numpy as np

from fusewright import ops
from fusewright.codegen.language import (
    Expression,
    Variable,
    below,
    either,
    flatten,
    let,
    loop,
    mark,
    ramp_in,
    unflatten,
    vectors,
)
from fusewright.ir import DType
from fusewright.ir.dimensions import at_most, ceil_divide, minimum, product
from fusewright.kernels.context import KernelContext, kernel
from fusewright.kernels.fusion.views import reshaped
from fusewright.kernels.lines import each_line
from fusewright.kernels.reduce.reductions import RUN
from fusewright.kernels.scalar.table import SCALARS
from fusewright.kernels.tasks import each, each_row, share, split, tasks_wanted
from fusewright.kernels.transpose import transposed
from fusewright.machine.costs import SCAN_COLUMNS, SCAN_LINES
from fusewright.machine.variants import variant

BY_COLUMNS = variant("scan_by_columns", "A running sum along an outer axis takes vectors of neighbouring lines.")
TRANSPOSED = variant("transposed_scan", "A running sum along the last axis transposes blocks of lines in registers.")


class _Scan:
    def __init__(self, context: KernelContext, axis: int, combiner: str) -> None:
        (self.x,), self.context, self.axis = context.inputs, context, axis
        self.combine, self.identity = SCALARS[getattr(ops, combiner)], int(combiner == "multiply")
        shape = self.x.shape
        self.shape = product(shape[:axis]), shape[axis], product(shape[axis + 1 :])
        # A long running sum would drift in float32.
        widens = combiner == "add" and self.x.dtype == np.float32 and not at_most(shape[axis], RUN)
        self.dtype: DType = np.dtype(np.float64) if widens else self.x.dtype

    def advance(self, total: Variable, element: Expression) -> Expression:
        total.value = self.combine(total.value, element.to(self.dtype))
        result: Expression = total.value.to(self.x.dtype)
        return result

    def line_by_line(self) -> None:
        x, context = self.x, self.context
        for _, along in each_line(context.machine, x.shape, self.axis, 4 * product(x.shape)):
            total = Variable(self.identity, self.dtype)
            for position in loop(x.shape[self.axis]):
                context.write(flatten(along(position), x.shape), self.advance(total, x[along(position)]))

    def by_columns(self) -> None:
        x, context, machine, (rows, length, columns) = self.x, self.context, self.context.machine, self.shape
        cycles = 4 * rows * length * ceil_divide(columns, machine.lanes)
        parts = split(columns, machine.lanes, tasks_wanted(machine, cycles, rows, 1), SCAN_COLUMNS)
        totals = context.thread_scratch(self.dtype, parts.largest + machine.lanes)
        for (row, _), (start, width) in share(machine, cycles, each(rows), parts):
            mark(BY_COLUMNS)
            if at_most(columns, machine.lanes):  # The totals then stay in a register.
                for column in vectors(columns, machine.lanes):
                    running = Variable(self.identity, self.dtype, machine.lanes if ramp_in(column) else 1)
                    for position in loop(length):
                        element = x[reshaped(at := (row, position, column), self.shape, x.shape)]
                        context.write(flatten(at, self.shape), self.advance(running, element))
                continue
            for step in loop(ceil_divide(width, machine.lanes)):
                totals.store(step * machine.lanes, self.identity, machine.lanes)
            for position in loop(length):
                for column in vectors(width, machine.lanes, start, columns):
                    lanes, at = used.lanes if (used := ramp_in(column)) else 1, (row, position, column)
                    element = x[reshaped(at, self.shape, x.shape)].to(self.dtype)
                    totals.store(column - start, total := self.combine(totals.load(column - start, lanes), element))
                    context.write(flatten(at, self.shape), total.to(x.dtype))

    def by_transposing(self) -> None:
        x, context, (rows, length, _) = self.x, self.context, self.shape
        lanes = min(context.machine.lanes, SCAN_LINES)
        for block in each_row(context.machine, ceil_divide(rows, lanes), rows * length):
            mark(TRANSPOSED)
            lines = [let(minimum(block * lanes + lane, rows - 1), rows) for lane in range(lanes)]
            total = Variable(self.identity, self.dtype, lanes)
            for position in vectors(length, lanes):
                places = [(*unflatten(line, x.shape[: self.axis]), position) for line in lines]
                columns = transposed([x[(*at, *[0] * (len(x.shape) - len(at)))] for at in places])
                results = transposed([self.advance(total, column) for column in columns])
                results = results if ramp_in(position) else [result.lane(0) for result in results]
                context.write_all([(line * length + position, item) for line, item in zip(lines, results, strict=True)])


@kernel(ops.cumulative)
def accumulate(context: KernelContext, *, axis: int, combiner: str) -> None:
    scan = _Scan(context, axis, combiner)
    (rows, _, columns), has_vectors = scan.shape, context.machine.lanes > 1
    if columns != 1:
        either(has_vectors and BY_COLUMNS.wanted(True), scan.by_columns, scan.line_by_line)
    else:
        either(has_vectors and TRANSPOSED.wanted(below(SCAN_LINES // 2, rows)), scan.by_transposing, scan.line_by_line)
