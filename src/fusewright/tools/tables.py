"""The tools' results as tables, for the terminal and the report alike."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fusewright.rewrite import Explanation
from fusewright.tools import units
from fusewright.tools.profiling import KernelTime, Profile
from fusewright.tools.summary import Row, Summary

MARKS = {"compiled": "", "unknown": "", "host": " (on the host)", "unsupported": " (UNSUPPORTED)"}
Cell = str | float | None


class Column(NamedTuple):
    """A column with a `format` holds numbers. Where they `add_up`, a group of lines shows their sum."""

    name: str
    format: Callable[[float], str] | None = None
    adds_up: bool = False


@dataclass(frozen=True)
class Line:
    """`origins` are the source nodes that the line is about, and `title` is how a link names it.

    A line without a title only heads its `children`. Lines of one `kind` count as the same in a repeated block.
    """

    cells: list[Cell]
    origins: Sequence[str] = ()
    title: str = ""
    kind: str = ""
    children: list[Line] = field(default_factory=list)
    folded: bool = False


@dataclass(frozen=True)
class Table:
    """The column `tree` shows how lines nest."""

    columns: Sequence[Column]
    lines: list[Line]
    heading: str = ""
    tree: int = 0

    def texts(self, line: Line) -> list[str]:
        return [
            "" if cell is None else cell if isinstance(cell, str) else (column.format or str)(cell)
            for column, cell in zip(self.columns, line.cells, strict=True)
        ]

    def group(self, name: str, lines: list[Line], folded: bool = False) -> Line:
        """A line that heads these, with their sums and with the texts that they all share."""
        cells: list[Cell] = []
        for column, below in zip(self.columns, zip(*(line.cells for line in lines), strict=True), strict=True):
            total = sum(cell for cell in below if isinstance(cell, (int, float)))
            is_shared = folded and not column.format and len(set(below)) == 1
            cells.append(total or None if column.adds_up else below[0] if is_shared else None)
        cells[self.tree] = name
        return Line(cells, children=lines, folded=folded)

    def with_bodies(self, entries: Iterable[tuple[Line, int, str]]) -> Table:
        """The table of these lines, each with its depth and body. Each body is grouped under its branch or loop."""
        pending = list(entries)[::-1]

        def take(depth: int, body: str) -> list[Line]:
            lines = []
            while pending and pending[-1][1:] == (depth, body):
                lines.append(line := pending.pop()[0])
                while pending and pending[-1][1] > depth:
                    line.children.append(self.group(pending[-1][2], take(*pending[-1][1:])))
            return lines

        return replace(self, lines=take(0, ""))


def walk(lines: Iterable[Line], depth: int = 0) -> Iterator[tuple[Line, int]]:
    for line in lines:
        yield line, depth
        yield from walk(line.children, depth + 1)


def interface_table(summary: Summary) -> Table:
    rows = [("input", name, type) for name, type in summary.inputs.items()]
    rows += [("output", name, type) for name, type in summary.outputs.items()]
    rows += [("state", f"{name} ← {output}", type) for name, (type, output) in summary.state.items()]
    lines = [Line([role, name, type], title=name, kind=f"{role} {type}") for role, name, type in rows]
    return Table([Column("role"), Column("name"), Column("type")], lines, tree=1)


def legend_table(summary: Summary, *shown: Table) -> Table | None:
    """The meanings of the short names for sizes that appear in these tables, or in each other."""
    words = {word for table in shown for line, _ in walk(table.lines) for word in re.findall(r"\w+", str(line.cells))}
    words.update(summary.sizes)
    for name, meaning in reversed(summary.size_names.items()):
        words.update(re.findall(r"\w+", meaning) if name in words else ())
    lines = [Line([name, meaning], title=name) for name, meaning in summary.size_names.items() if name in words]
    return Table([Column("size"), Column("stands for")], lines) if lines else None


def cost_table(summary: Summary, by_node: bool = False) -> Table:
    def line(row: Row) -> Line:
        ops = units.listed(list(dict.fromkeys(row.ops)), 4) + MARKS[row.runs]
        result = units.listed(list(row.outputs.values()), 2) if by_node else row.result
        share = row.operations / max(summary.operations, 1)
        cells: list[Cell] = [row.name, ops, result, row.parameters or None, row.operations or None, share or None]
        return Line([*cells, row.bytes], row.nodes, row.name, f"{row.ops} {row.result} {row.parameters}")

    columns = [Column("node" if by_node else "layer"), Column("ops"), Column("result")]
    columns += [Column(name, units.count, adds_up=True) for name in ("parameters", "operations")]
    columns += [Column("share", units.share, adds_up=True), Column("bytes", units.size, adds_up=True)]
    rows = summary.nodes if by_node else summary.layers
    return Table(columns, []).with_bodies((line(row), row.depth, row.body) for row in rows)


def profile_table(profile: Profile, top: int | None = None) -> Table:
    """With `top`, only that many kernels: those with the most time to gain."""

    def line(kernel: KernelTime) -> Line:
        cells: list[Cell] = [kernel.index, kernel.kind, ", ".join(kernel.variants), units.listed(kernel.nodes, 2)]
        cells += [kernel.seconds or None, kernel.seconds / max(profile.seconds, 1e-9) or None]
        if kernel.limit and kernel.seconds:
            cells += [count / kernel.seconds / 1e9 for count in (kernel.operations, kernel.bytes)]
            cells += [kernel.limit, kernel.limit_seconds / kernel.seconds]
        else:
            cells += [None, None, "" if kernel.calls else "did not run", None]
        return Line(cells, kernel.nodes, f"{kernel.index}: {units.duration(kernel.seconds)}", kernel.kind)

    columns = [Column("#", str), Column("kernel"), Column("variant"), Column("source nodes")]
    columns += [Column("time", units.duration, adds_up=True), Column("share", units.share, adds_up=True)]
    columns += [Column(name, "{:.1f}".format) for name in ("GFLOP/s", "GB/s")]
    columns += [Column("limited by"), Column("of peak", "{:.0%}".format)]
    ran = [kernel for kernel in profile.kernels if kernel.limit and kernel.calls]
    speeds = ", ".join(f"{speed / 1e9:.0f} from {name}" for name, speed in profile.level_bytes_per_second.items())
    heading = (
        f"{units.duration(profile.seconds)} in {len(ran)} kernels. This machine's peaks are "
        f"{profile.peak_operations_per_second / 1e9:.0f} GFLOP/s, and in GB/s {speeds}."
    )
    table = Table(columns, [], heading, tree=1)
    if top:
        ran.sort(key=lambda kernel: kernel.limit_seconds - kernel.seconds)
        return replace(table, lines=list(map(line, ran[:top])))
    return table.with_bodies((line(kernel), kernel.depth, kernel.body) for kernel in profile.kernels)


def rule_tables(explanation: Explanation) -> list[Table]:
    """Where rules fired, and where they nearly did."""
    firings = [
        Line(
            [item.rule, units.listed(item.origins), units.listed(item.matched, 6), units.listed(item.built, 6)],
            item.origins,
            item.rule,
        )
        for item in explanation.firings
    ]
    misses = [
        Line([item.rule, units.listed(item.origins) or item.node, item.reason], item.origins, item.rule)
        for item in explanation.near_misses
    ]
    fired, missed = explanation.counts, Counter(item.rule for item in explanation.near_misses)
    totals = [Line([rule, fired[rule], missed[rule]], title=rule) for rule in sorted(fired | missed)]
    return [
        Table([Column("rule"), Column("fired", str), Column("near misses", str)], totals, "Totals"),
        Table(list(map(Column, ["rule", "source nodes", "reason"])), misses, "Near misses"),
        Table(list(map(Column, ["rule", "source nodes", "found", "built"])), firings, "Rules that fired"),
    ]
