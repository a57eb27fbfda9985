"""Infers the shape of each instruction's tile, and the mask under which it may touch memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from fusewright.codegen.language import Block, Instruction

TileShape: TypeAlias = tuple[int, ...]
"""Rows and columns, or nothing for a scalar."""

Condition: TypeAlias = tuple[Instruction, bool]
"""A boolean, and the value that it must have."""


class Masks:
    """Branches become masks: both sides always run, each under its condition."""

    def __init__(self, body: Block) -> None:
        self.shapes: dict[Instruction, TileShape] = defaultdict(tuple)
        self.masks: dict[Instruction, tuple[Condition, ...]] = {}
        self._guards: dict[Instruction, tuple[Instruction, ...]] = defaultdict(tuple)
        self._branch_depths: dict[Instruction, int] = {}
        # A variable can be read before the assignment that shows its shape.
        before = None
        while before != self.shapes:
            before = dict(self.shapes)
            self._visit(body, ())

    def shape_of(self, items: Iterable[Instruction]) -> TileShape:
        return np.broadcast_shapes(*{self.shapes[item] for item in items})

    def _guards_of(self, items: Iterable[Instruction]) -> tuple[Instruction, ...]:
        return tuple(dict.fromkeys(guard for item in items for guard in self._guards[item]))

    def _visit(self, block: Block, branches: tuple[Condition, ...]) -> None:
        for item in block.instructions:
            for inner, side in zip(item.blocks, (True, False), strict=False):
                self._visit(inner, (*branches, (item.operands[0], side)) if item.opcode == "if" else branches)
            if item.opcode == "variable":
                self._branch_depths[item] = len(branches)
            elif item.opcode == "assign":
                self._assign(item, branches)
            else:
                self._compute(item, branches)

    def _assign(self, item: Instruction, branches: tuple[Condition, ...]) -> None:
        variable = item.operands[0]
        self.masks[item] = branches[self._branch_depths[variable] :]
        sources = [*item.operands, *(condition for condition, _ in self.masks[item])]
        self.shapes[variable] = self.shape_of(sources)
        self._guards[variable] = tuple(
            guard for guard in self._guards_of(sources) if guard.block.depth <= variable.block.depth
        )

    def _compute(self, item: Instruction, branches: tuple[Condition, ...]) -> None:
        sources = list(item.operands)
        if item.opcode in ("load", "store", "checked"):
            # The first operand is the address, or the index to check.
            guards = self._guards_of([sources[0], *(condition for condition, _ in branches)])
            self.masks[item] = (*branches, *((guard, True) for guard in guards))
            sources += [condition for condition, _ in self.masks[item]]
        if item.opcode == "lanes":
            axis, size = item.detail
            self.shapes[item] = (1, size) if axis else (size, 1)
        elif item.opcode == "dot":
            self.shapes[item] = item.detail[0][::2]
        elif item.opcode == "transpose":
            self.shapes[item] = self.shapes[item.operands[0]][::-1]
        elif item.opcode in ("reduce", "scan"):
            rows, columns = item.detail[1]
            self.shapes[item] = (rows, 1 if item.opcode == "reduce" else columns)
        else:
            own = item.operands[1:2] if item.opcode in ("guard", "checked") else ()
            self.shapes[item], self._guards[item] = self.shape_of(sources), (*self._guards_of(sources), *own)
