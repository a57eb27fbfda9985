"""The report's table of a lowered program's kernels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

from fusewright.ir import Symbol
from fusewright.tools import stages, units
from fusewright.tools.costs import evaluated
from fusewright.tools.file_nodes import op_name
from fusewright.tools.report.boxes import own_first
from fusewright.tools.size_names import type_in_numbers
from fusewright.tools.tables import Cell, Column, Line, Table, walk

if TYPE_CHECKING:
    from fusewright.lower import Program, Step

COLUMNS = [
    Column("#", str),
    *map(Column, ["kernel", "variant", "source nodes", "fused ops", "layout"]),
    Column("operations", units.count, adds_up=True),
    Column("bytes", units.size, adds_up=True),
]


def variant_table(kernels: Table) -> Table:
    """What each variant in the table of kernels is."""
    from fusewright.machine.variants import VARIANTS

    place = COLUMNS.index(Column("variant"))
    counts = Counter(
        name for line, _ in walk(kernels.lines) for name in str(line.cells[place] or "").split(", ") if name
    )
    lines = [Line([name, count, VARIANTS[name].summary], title=name) for name, count in counts.most_common()]
    return Table([Column("name"), Column("kernels", str), Column("what it is")], lines, "Variants")


def kernel_table(program: Program, sizes: Mapping[Symbol, int]) -> tuple[Table, dict[Step, dict[str, str]]]:
    """The table, and what it says of each step by the columns' names."""
    steps = list(program.all_steps())
    variants = stages.variants(step for step, _, _ in steps)
    table, entries, facts = Table(COLUMNS, [], "Kernels, in the order in which they run", tree=1), [], {}
    for index, (step, depth, body) in enumerate(steps):
        name, origins = step.kind, own_first(step)
        cells: list[Cell] = [index, name, ", ".join(variants.get(step, ())), units.listed(origins, 6)]
        if step in variants:
            cells += [units.listed(list(map(op_name, step.nodes)), 12), step.layout]
            cells += [evaluated(step.flops, sizes) or None, evaluated(step.bytes, sizes)]
        else:
            cells += ["", "", None, None]
        line = Line(cells, origins, f"{index}: {name}", f"{cells[4:]} {type_in_numbers(step.outputs[0], sizes)}")
        entries.append((line, depth, stages.BODY_NAMES.get(body, "")))
        texts = dict(zip((column.name for column in COLUMNS), table.texts(line), strict=True))
        facts[step] = {"number": texts.pop("#")} | {
            key: texts[key] for key in texts if key not in ("kernel", "source nodes")
        }
    return table.with_bodies(entries), facts
