"""Gathering what the report shows, and writing it into one page."""

from __future__ import annotations

import html
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

from fusewright import api
from fusewright.errors import Error
from fusewright.evaluate import prepare_inputs
from fusewright.evaluate.samples import sample_sizes
from fusewright.frontends import read
from fusewright.ir import Graph
from fusewright.rewrite import Explanation
from fusewright.tools import profiling, units
from fusewright.tools.labels import labelled
from fusewright.tools.report.diagram import graph_diagram
from fusewright.tools.report.program import arena_picture, kernel_diagram, kernel_table
from fusewright.tools.stages import lowered, optimised
from fusewright.tools.summary import summarise
from fusewright.tools.tables import Table, cost_table, profile_table, rule_tables


@dataclass
class _Page:
    """What page.js draws. Tables of one `name` share a tab."""

    facts: list[tuple[str, str]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    diagrams: list[dict[str, Any]] = field(default_factory=list)
    tables: list[dict[str, Any]] = field(default_factory=list)
    arena: dict[str, Any] | None = None

    def add_table(self, name: str, table: Table) -> None:
        self.tables.append({"name": name, **asdict(table)})

    def render(self, title: str) -> str:
        template, style, script = (
            resources.files(__package__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
        )
        data = json.dumps(vars(self), separators=(",", ":")).replace("<", "\\u003c")  # No name can end the script.
        return Template(template).substitute(title=html.escape(title), style=style, script=script, data=data)


def report_html(
    source: Any,
    *,
    feed: Mapping[str, Any] | None = None,
    profile: bool = False,
    shapes: api.Shapes | None = None,
    threads: int | None = None,
    **options: Any,
) -> str:
    """A page that follows a model from its source through the rules to its kernels and their memory.

    `feed` decides the symbolic sizes, and `options` are compile's. A stage that fails is left out, with a note.
    """
    graph = labelled(read(source, shapes=shapes, keep_unknown=True))
    sizes = sample_sizes(graph) if feed is None else prepare_inputs(graph, feed)[1]
    summary, page = summarise(graph, sizes=sizes), _Page()
    page.facts += [("parameters", units.count(summary.parameters)), ("operations", units.count(summary.operations))]
    page.diagrams.append({"name": "Source", **graph_diagram(graph, sizes).laid_out()})
    page.add_table("Layers", cost_table(summary))
    if unsupported := [row.name for row in summary.nodes if row.runs == "unsupported"]:
        page.notes.append(f"This model cannot run, since these nodes are unsupported: {units.listed(unsupported, 10)}.")
    try:
        explanation = Explanation()
        better = optimised(graph, explanation=explanation, **options)
        page.diagrams.append({"name": "Optimised", **graph_diagram(better, sizes).laid_out()})
        for table in rule_tables(explanation):
            page.add_table("Rules", table)
        program = None if unsupported else lowered(better, **options)
    except Error as problem:
        if profile:
            raise
        page.notes.append(f"The later stages are missing: {problem}")
        program = None
    if program:
        page.diagrams.append({"name": "Kernels", **kernel_diagram(program, sizes).laid_out()})
        page.add_table("Kernels", kernel_table(program, sizes))
        page.arena = arena_picture(program, sizes)
        page.facts += [("kernels", str(len(program.steps))), ("arena", units.size(page.arena["bytes"]))]
    if profile:
        times = profiling.profile(graph, feed, threads=threads, **options)
        page.add_table("Profile", profile_table(times))
        page.facts.append(("time", units.duration(times.seconds)))
    if summary.sizes:
        page.facts.append(("figures are for", units.assignments(summary.sizes)))
    return page.render(Path(source).name if isinstance(source, (str, Path)) else graph.name)


def to_dot(source: Any, *, shapes: api.Shapes | None = None) -> str:
    """The graph in Graphviz's DOT language."""
    return graph_diagram(read(source, shapes=shapes, keep_unknown=True)).as_dot()


def notebook_html(graph: Graph) -> str | None:
    """The graph's picture in a frame of its own. Without Graphviz it is None, and notebooks then show text."""
    try:
        diagram = graph_diagram(graph).laid_out()
    except Error:
        return None
    page = html.escape(_Page(diagrams=[{"name": "Nodes", **diagram}]).render(graph.name))
    return f'<iframe sandbox="allow-scripts" style="width: 100%; height: 540px; border: 0" srcdoc="{page}"></iframe>'
