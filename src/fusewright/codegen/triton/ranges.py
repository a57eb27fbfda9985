"""Finds the 64-bit integers that provably fit 32 bits. A GPU needs several instructions for each step on the others."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable

from fusewright.codegen.language import Block, Instruction, walk

Range = tuple[int, int]
"""The least and the greatest value, also in lanes that are not in use."""

MONOTONIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
}
"""The operations that take their extremes where their operands do."""


def _range_of(item: Instruction, known: dict[Instruction, Range]) -> Range | None:
    if item.opcode == "lanes":
        return 0, item.detail[1] - 1
    if item.opcode == "program":
        return 0, item.detail - 1
    operands = {"select": item.operands[1:], "guard": item.operands[:1]}.get(item.opcode, item.operands)
    if not operands or not all(operand in known for operand in operands):
        return None
    first, last = known[operands[0]], known[operands[-1]]
    if item.opcode in ("select", "guard", "convert"):
        return min(first[0], last[0]), max(first[1], last[1])
    if item.opcode in MONOTONIC:
        corners = [*itertools.starmap(MONOTONIC[item.opcode], itertools.product(first, last))]
        return min(corners), max(corners)
    if item.opcode == "divide" and first[0] >= 0 and last[0] > 0:
        return first[0] // last[1], first[1] // last[0]
    if item.opcode == "shift_right" and 0 <= last[0] == last[1] < 31:
        return first[0] >> last[0], first[1] >> last[0]
    return None


def small_integers(body: Block) -> dict[Instruction, Range]:
    known: dict[Instruction, Range] = {}

    def note(item: Instruction, span: Range | None) -> None:
        if span and (0 if item.dtype.kind == "u" else -(2**31)) <= span[0] and span[1] < 2**31:
            known[item] = span

    for item in walk(body):
        for operand in item.operands:
            if operand.opcode == "constant" and operand.dtype.name in ("int64", "uint64"):
                note(operand, (operand.detail, operand.detail))
        if item.opcode == "loop" and item.operands[0] in known:
            note(item.detail, (0, max(known[item.operands[0]][1] - 1, 0)))
        elif item.dtype.name in ("int64", "uint64"):
            note(item, _range_of(item, known))
    return known
