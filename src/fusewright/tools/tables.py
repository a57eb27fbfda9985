"""The tools' results as tables of text, for the terminal and the report alike."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from fusewright.rewrite import Explanation
from fusewright.tools import units
from fusewright.tools.profiling import KernelTime, Profile
from fusewright.tools.summary import Row, Summary

MARKS = {"compiled": "", "unknown": "", "host": " (on the host)", "unsupported": " (UNSUPPORTED)"}


@dataclass(frozen=True)
class Line:
    """`origins` are the source nodes that the line is about, and `title` is how a link names it."""

    cells: list[str]
    origins: list[str] = field(default_factory=list)
    title: str = ""


@dataclass(frozen=True)
class Table:
    """`figures` are the columns that hold numbers."""

    columns: Sequence[str]
    rows: list[Line]
    figures: Sequence[str] = ()
    heading: str | None = None


def cost_table(summary: Summary, by_node: bool = False) -> Table:
    def line(row: Row) -> Line:
        ops = units.listed(list(dict.fromkeys(row.ops)), 4) + MARKS[row.runs]
        share = f"{row.operations / summary.operations:.1%}" if row.operations and summary.operations else ""
        counts = [units.count(number) if number else "" for number in (row.parameters, row.operations)]
        result = units.listed(list(row.outputs.values()), 2) if by_node else row.result
        return Line(
            ["│" * row.depth + row.name, ops, result, *counts, share, units.size(row.bytes)], row.nodes, row.name
        )

    figures = ["parameters", "operations", "share", "bytes"]
    rows = summary.nodes if by_node else summary.layers
    return Table(["node" if by_node else "layer", "ops", "result", *figures], list(map(line, rows)), figures)


def profile_table(profile: Profile, kernels: Iterable[KernelTime] | None = None) -> Table:
    def line(kernel: KernelTime) -> Line:
        seconds = max(kernel.seconds, 1e-9)
        cells = [
            str(kernel.index),
            kernel.kind,
            units.listed(kernel.nodes, 2),
            units.duration(kernel.seconds),
            f"{kernel.seconds / max(profile.seconds, 1e-9):.1%}",
            f"{kernel.operations / seconds / 1e9:.1f}",
            f"{kernel.bytes / seconds / 1e9:.1f}",
            f"{kernel.limit_seconds / seconds:.0%}",
        ]
        return Line(cells, kernel.nodes, f"{kernel.kind}: {units.duration(kernel.seconds)}")

    figures = ["time", "share", "GFLOP/s", "GB/s", "of peak"]
    heading = (
        f"{units.duration(profile.seconds)} in {len(profile.kernels)} kernels. This machine's peaks are "
        f"{profile.peak_operations_per_second / 1e9:.0f} GFLOP/s and {profile.peak_bytes_per_second / 1e9:.0f} GB/s."
    )
    rows = list(map(line, profile.kernels if kernels is None else kernels))
    return Table(["#", "kernel", "source nodes", *figures], rows, ["#", *figures], heading)


def rule_tables(explanation: Explanation) -> list[Table]:
    """Where rules fired, and where they nearly did."""
    firings = [
        Line(
            [item.rule, units.listed(item.origins), units.listed(item.matched, 6), units.listed(item.built, 6)],
            list(item.origins),
            item.rule,
        )
        for item in explanation.firings
    ]
    misses = [
        Line([item.rule, item.node, item.reason], list(item.origins), item.rule) for item in explanation.near_misses
    ]
    fired, missed = explanation.counts, Counter(item.rule for item in explanation.near_misses)
    totals = [Line([rule, str(fired[rule]), str(missed[rule])], title=rule) for rule in sorted(fired | missed)]
    return [
        Table(["rule", "fired", "near misses"], totals, ["fired", "near misses"], "Totals"),
        Table(["rule", "node", "reason"], misses, heading="Near misses"),
        Table(["rule", "source nodes", "found", "built"], firings, heading="Rules that fired"),
    ]
