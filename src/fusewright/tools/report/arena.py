"""The report's picture of the memory plan: where each value lies and for how long, and when most is in use."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from fusewright.ir import Symbol
from fusewright.ir.attributes import symbols_in
from fusewright.tools import stages, units
from fusewright.tools.report.boxes import own_first, step_family
from fusewright.tools.size_names import type_in_numbers
from fusewright.tools.tables import Column, Line, Table

if TYPE_CHECKING:
    from fusewright.lower import Program
    from fusewright.lower.program import Block


class Arena:
    """Kernels are numbered as in the other tabs. Each body has memory of its own, drawn above the main graph's."""

    def __init__(self, program: Program, sizes: Mapping[Symbol, int]) -> None:
        self.sizes, self.steps = sizes, [step for step, _, _ in program.all_steps()]
        self._numbers = {step: number for number, step in enumerate(self.steps)}
        self.blocks: list[Block] = []
        self.bodies: list[tuple[str, int, int]] = []
        """Each body's name, and its first and last kernel."""
        self.bytes = 0
        self._add(program, len(self.steps))
        in_use = self._bytes_in_use()
        self.peak_bytes = max(in_use, default=0)
        self.peak = in_use.index(self.peak_bytes) if self.blocks else None

    def _add(self, program: Program, end: int) -> None:
        starts = [*(self._numbers[step] for step in program.steps), end]
        symbols = symbols_in(tuple(value.type for step in program.steps for value in step.outputs))
        blocks, base = program.arena({symbol: self.sizes.get(symbol, 1) for symbol in symbols}), self.bytes
        self.blocks += [
            replace(block, offset=base + block.offset, first=starts[block.first], last=starts[block.last + 1] - 1)
            for block in blocks
        ]
        self.bytes += max((block.offset + block.bytes for block in blocks), default=0)
        for step, first in zip(program.steps, starts, strict=False):
            for name, body in step.bodies.items():
                last = first + sum(1 for _ in body.all_steps())
                self.bodies.append((stages.BODY_NAMES[name], first + 1, last))
                self._add(body, last + 1)
                first = last

    def _bytes_in_use(self) -> list[int]:
        """At each kernel. A result that overwrites an operand shares its bytes."""
        changes, ending = [0] * (len(self.steps) + 1), dict[int, list["Block"]]()
        for block in self.blocks:
            changes[block.first] += block.bytes
            changes[block.last + 1] -= block.bytes
            ending.setdefault(block.last, []).append(block)
        in_use = list(itertools.accumulate(changes))
        for new in self.blocks:
            for old in (old for old in ending.get(new.first, ()) if old.first < new.first):
                shared = min(old.offset + old.bytes, new.offset + new.bytes) - max(old.offset, new.offset)
                in_use[new.first] -= max(shared, 0)
        return in_use

    def _is_at_peak(self, block: Block) -> bool:
        return self.peak is not None and block.first <= self.peak <= block.last

    def _name(self, block: Block) -> str:
        return block.value.name or f"the result of {block.first}: {self.steps[block.first].kind}"

    def picture(self) -> dict[str, object]:
        """What arena.js draws."""
        decade = 10 ** int(math.log10(max(self.bytes, 10) / 2))
        spacing = next(step for step in (decade, 2 * decade, 5 * decade) if self.bytes <= 8 * step)
        total = units.size(sum(block.bytes for block in self.blocks))
        return {
            "heading": f"Address against time: {total} of values in an arena of {units.size(self.bytes)}",
            "bytes": self.bytes,
            "steps": len(self.steps),
            "ticks": [(offset, units.size(offset)) for offset in range(0, self.bytes + 1, spacing)],
            "bodies": self.bodies,
            "peak": self.peak,
            "peakLabel": f"peak: {units.size(self.peak_bytes)} at kernel {self.peak}",
            "blocks": list(map(self._drawn, self.blocks)),
        }

    def _drawn(self, block: Block) -> dict[str, object]:
        maker = self.steps[block.first]
        details = [("holds", f"{self._name(block)}: {type_in_numbers(block.value, self.sizes)}")]
        details += [("lives", f"from kernel {block.first} to kernel {block.last}")]
        return {
            "title": f"{units.size(block.bytes)} at {block.offset:,}",
            "family": step_family(maker) + " at-peak" * self._is_at_peak(block),
            "origins": own_first(maker),
            "details": details,
            "extent": (block.first, block.last, block.offset, block.bytes),
        }

    def peak_table(self) -> Table:
        columns = [Column("value"), Column("type"), Column("size", units.size), Column("offset", "{:,}".format)]
        columns += [Column("made by", str), Column("last read by", str)]
        lines = [
            Line(
                [
                    self._name(item),
                    type_in_numbers(item.value, self.sizes),
                    item.bytes,
                    item.offset,
                    item.first,
                    item.last,
                ],
                own_first(self.steps[item.first]),
                self._name(item),
            )
            for item in sorted(filter(self._is_at_peak, self.blocks), key=lambda block: -block.bytes)
        ]
        return Table(columns, lines, "Live at the peak")
