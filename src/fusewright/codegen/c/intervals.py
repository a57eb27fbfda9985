"""The range of each integer instruction, which lets C use 32-bit indices and skip guards against overflow."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import cache

import numpy as np

from fusewright.codegen.language import BOOL, Function, Instruction, walk
from fusewright.ir import DType

Interval = tuple[int, int]

MONOTONIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
}


@cache
def limits(dtype: DType) -> Interval:
    return (0, 1) if dtype == BOOL else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def within(inner: Interval, outer: Interval) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


class Intervals:
    """`intervals[item]` bounds an integer or bool. Those in `exact` cannot wrap around."""

    def __init__(self, function: Function) -> None:
        self.known: dict[Instruction, Interval] = {}
        self.exact: set[Instruction] = set()
        for item in walk(function.body):
            if item.opcode == "loop":
                self.known[item.detail] = 0, max(self[item.operands[0]][1] - 1, 0)
            elif item.dtype.kind in "iub" and all(operand.dtype.kind in "iub" for operand in item.operands):
                found = self._compute(item, *map(self.__getitem__, item.operands))
                if found and within(found, limits(item.dtype)):
                    self.known[item] = found
                    self.exact.add(item)

    def __getitem__(self, item: Instruction) -> Interval:
        if item.opcode == "constant":
            return int(item.detail), int(item.detail)
        return self.known.get(item) or limits(item.dtype)

    def _compute(self, item: Instruction, *operands: Interval) -> Interval | None:
        opcode = item.opcode
        if opcode == "convert":
            return operands[0]
        if opcode == "checked":
            return min(operands[0][0], 0), max(operands[0][1], 0)
        if opcode == "select":
            return self._chosen(item, *operands[1:])
        if len(operands) != 2:
            return None
        a, b = operands
        if opcode in MONOTONIC and (not opcode.startswith("shift") or within(b, (0, 8 * item.dtype.itemsize - 1))):
            corners = [MONOTONIC[opcode](x, y) for x in a for y in b]
            return min(corners), max(corners)
        if opcode in ("divide", "remainder") and b[0] > 0:
            return min(a[0], 0), max(a[1], 0)
        if opcode == "and" and max(a[0], b[0]) >= 0:
            return 0, min(high for low, high in operands if low >= 0)
        if opcode in ("and", "or", "xor"):
            size = 1 << max((~end if end < 0 else end).bit_length() for end in (*a, *b))
            return -size if min(a[0], b[0]) < 0 else 0, size - 1
        if opcode in ("less", "less_equal", "equal", "not_equal"):
            difference = (0, 0) if item.operands[0] is item.operands[1] else (a[0] - b[1], a[1] - b[0])
            test = {"less": operator.lt, "less_equal": operator.le, "equal": operator.eq}.get(opcode, operator.ne)
            verdicts = [int(test(end, 0)) for end in (*difference, min(max(0, difference[0]), difference[1]))]
            return min(verdicts), max(verdicts)
        return None

    def _chosen(self, item: Instruction, a: Interval, b: Interval) -> Interval:
        condition, first, second = item.operands
        if condition.opcode == "less" and {*condition.operands} == {first, second}:
            pick = min if condition.operands[0] is first else max
            return pick(a[0], b[0]), pick(a[1], b[1])
        return min(a[0], b[0]), max(a[1], b[1])
