"""Gathering what the report shows, and writing it into one page."""

from __future__ import annotations

import html
import json
import os
from collections.abc import Mapping
from dataclasses import replace
from importlib import resources
from pathlib import Path
from string import Template
from typing import Unpack

from fusewright.errors import Error
from fusewright.evaluate import prepare_inputs
from fusewright.ir import Graph, Symbol
from fusewright.ir.state import state_pairs
from fusewright.rewrite import Explanation
from fusewright.tools import profiling, stages, tables, units
from fusewright.tools.file_nodes import file_nodes
from fusewright.tools.inputs import Feed, inputs_for, sizes_for
from fusewright.tools.labels import labelled
from fusewright.tools.report.arena import Arena
from fusewright.tools.report.boxes import Box, Drawer, count_boxes
from fusewright.tools.report.folding import folded_boxes, folded_table
from fusewright.tools.report.kernels import kernel_table, variant_table
from fusewright.tools.report.layout import Json, Layouts, as_dot
from fusewright.tools.size_names import SizeNames
from fusewright.tools.stateful import session_arguments
from fusewright.tools.summary import Summary, summarise_graph
from fusewright.tools.tables import Line, Table

TABS = ("Summary", "Graphs", "Layers", "Rules", "Kernels", "Profile", "Arena")
SCRIPTS = ("items.js", "diagrams.js", "tables.js", "arena.js", "page.js")
GENERIC_NAMES = ("model", "onnx", "tflite", "saved_model", "frozen", "graph", "inference")
"""A file or a folder whose name starts so does not say which model it is."""
HEAVIEST_LAYERS = 10


class _Page:
    """What page.js draws. A tab is a list of parts, each of which has one key that says what it is."""

    def __init__(self) -> None:
        self.facts: list[tuple[str, str]] = []
        self.notes: list[str] = []
        self.tabs: dict[str, list[Json]] = {name: [] for name in TABS}
        self._layouts = Layouts()

    def add_diagram(self, name: str, boxes: list[Box]) -> None:
        pane = {"name": name, "count": count_boxes(boxes), "diagram": self._layouts.diagram(folded_boxes(boxes))}
        self.tabs["Graphs"].append({"pane": pane})

    def add_table(self, tab: str, table: Table, name: str = "") -> None:
        """`name` is how links to its rows are headed."""

        def row(line: Line) -> Json:
            fields: Json = {"texts": table.texts(line), "title": line.title, "origins": line.origins}
            fields["numbers"] = [None if isinstance(cell, str) else cell for cell in line.cells]
            return fields | (
                {"children": list(map(row, line.children)), "folded": line.folded} if line.children else {}
            )

        columns = [(column.name, column.format is not None) for column in table.columns]
        drawn = {"name": name or table.heading, "heading": table.heading, "columns": columns, "tree": table.tree}
        self.tabs[tab].append({"table": {**drawn, "rows": list(map(row, folded_table(table).lines))}})

    def render(self, title: str, subtitle: str = "") -> str:
        def read(name: str) -> str:
            return resources.files(__package__).joinpath(name).read_text("utf-8")

        tabs = [(name, parts) for name, parts in self.tabs.items() if parts]
        content = {"facts": self.facts, "notes": self.notes, "tabs": tabs, "layouts": self._layouts.all}
        return Template(read("page.html")).substitute(
            title=html.escape(title),
            subtitle=html.escape(subtitle),
            style=read("page.css"),
            script="\n".join(map(read, SCRIPTS)),
            data=json.dumps(content, separators=(",", ":")).replace("<", "\\u003c"),  # No name can end the script.
        )


def report_html(
    source: object, *, feed: Feed | None = None, profile: bool = False, **options: Unpack[stages.Options]
) -> str:
    """A page that follows a model from its source through the rules to its kernels and their memory.

    `feed` decides the open sizes, and `options` are compile's. A stage that fails is left out, with a note.
    """
    graph, in_file = (
        labelled(stages.loaded(source, options, keep_unknown=True)),
        file_nodes(source, options.get("signature")),
    )
    page, drawer = _Page(), Drawer(SizeNames(graph), sizes := sizes_for(graph, feed))
    summary = summarise_graph(graph, in_file, sizes, drawer.names)
    _add_summary(page, summary, feed is not None)
    page.add_diagram("Source", drawer.graph(graph, {node.name: node for node in in_file}))
    page.add_table("Layers", tables.cost_table(summary), "Layers")
    try:
        explanation = Explanation()
        better = stages.optimised(graph, options, explanation)
        page.add_diagram("Optimised", drawer.graph(better, {}))
        for table in tables.rule_tables(explanation):
            page.add_table("Rules", table)
        if all(row.runs != "unsupported" for row in summary.nodes):
            if state_pairs(graph):
                better, arguments = session_arguments(better, inputs_for(graph, feed)[0], in_place=True)
                drawer.sizes = sizes = prepare_inputs(better, arguments)[1]
            _add_program(page, better, options, drawer, sizes)
    except Error as problem:
        if profile:
            raise
        page.notes.append(f"The later stages are missing: {problem}")
    if profile:
        options.update({"shapes": None, "signature": None, "state": None})
        times = profiling.profile(graph, feed, **options)
        page.tabs["Profile"].append({"text": str(times.inputs)})
        page.add_table("Profile", tables.profile_table(times), "Profile")
        page.facts.append(("time", units.duration(times.seconds)))
    return page.render(_title(source, graph), _subtitle(graph, summary))


def _add_summary(page: _Page, summary: Summary, sizes_given: bool) -> None:
    unsupported = [row.name for row in summary.nodes if row.runs == "unsupported"]
    if unsupported:
        page.notes.append(f"This model cannot run, since these nodes are unsupported: {units.listed(unsupported, 10)}.")
    on_host = [row for row in summary.nodes if row.runs == "host"]
    page.facts += [
        ("nodes", f"{sum(summary.op_counts.values()):,}"),
        ("weights", f"{units.count(summary.parameters)} in {units.size(summary.parameter_bytes)}"),
        ("operations", units.count(summary.operations)),
        ("host nodes", str(len(on_host) or "none")),
    ]
    if summary.sizes:
        page.tabs["Summary"].append({"text": summary.sizes_note(sizes_given)})
    interface = tables.interface_table(summary)
    page.add_table(
        "Summary", replace(interface, heading="Inputs, outputs and state" if summary.state else "Inputs and outputs")
    )
    if legend := tables.legend_table(summary, interface):
        page.add_table("Summary", replace(legend, heading="Sizes"))
    layers = tables.cost_table(summary)
    page.add_table("Summary", replace(layers, lines=_heaviest(layers), heading="The heaviest layers"))
    if on_host:
        lines = [Line([row.name, ", ".join(row.ops)], row.nodes, row.name) for row in on_host]
        page.add_table(
            "Summary", Table([tables.Column("node"), tables.Column("op")], lines, "Nodes that run on the host")
        )
    counts = [Line([op, count], title=op) for op, count in summary.op_counts.items()]
    page.add_table("Summary", Table([tables.Column("op"), tables.Column("nodes", str)], counts, "Ops"))


def _heaviest(layers: Table) -> list[Line]:
    """By operations. Layers that are alike count together. A loop is one layer, but a branch is not."""
    alike: dict[str, list[Line]] = {}
    pending = layers.lines[::-1]
    while pending:
        if len((line := pending.pop()).children) > 1:
            pending += reversed([inner for body in line.children for inner in body.children])
        else:
            alike.setdefault(line.kind, []).append(replace(line, kind="", children=[]))
    lines = [
        layers.group(f"{len(lines)} like {lines[0].title}", lines, folded=True) if len(lines) > 1 else lines[0]
        for lines in alike.values()
    ]
    place = [column.name for column in layers.columns].index("operations")
    return sorted(lines, key=lambda line: line.cells[place] or 0, reverse=True)[:HEAVIEST_LAYERS]


def _add_program(
    page: _Page, graph: Graph, options: stages.Options, drawer: Drawer, sizes: Mapping[Symbol, int]
) -> None:
    program = stages.lowered(graph, options)
    (table, facts), arena = kernel_table(program, sizes), Arena(program, sizes)
    page.add_diagram("Kernels", drawer.program(program, facts))
    page.add_table("Kernels", table, "Table of kernels")
    page.add_table("Kernels", variant_table(table))
    page.tabs["Arena"].append({"arena": arena.picture()})
    page.add_table("Arena", arena.peak_table())
    page.facts.append(("kernels", f"{sum(map(stages.is_kernel, facts)):,}"))
    page.facts.append(("memory", f"{units.size(arena.bytes)} arena, {units.size(arena.peak_bytes)} at the peak"))


def _title(source: object, graph: Graph) -> str:
    """The file's name, with as many of its folders as it takes to say which model it is."""
    if not isinstance(source, (str, os.PathLike)):
        return graph.name
    path = Path(os.path.abspath(source))
    telling = next((item for item in (path, *path.parents) if not item.name.lower().startswith(GENERIC_NAMES)), path)
    return path.relative_to(telling.parent).as_posix() if telling.name else path.name


def _subtitle(graph: Graph, summary: Summary) -> str:
    source = graph.metadata.get("onnx", {})
    producer = " ".join(filter(None, (source.get("producer_name"), source.get("producer_version"))))
    ends = f"{units.listed(list(summary.inputs))} → {units.listed(list(summary.outputs))}"
    return f"{ends}, written by {producer}" if producer else ends


def to_dot(source: object, **options: Unpack[stages.Options]) -> str:
    """The graph in Graphviz's DOT language."""
    graph = stages.loaded(source, options, keep_unknown=True)
    return as_dot(
        Drawer(SizeNames(graph)).graph(
            graph, {node.name: node for node in file_nodes(source, options.get("signature"))}
        )
    )


def notebook_html(graph: Graph) -> str | None:
    """The graph's picture in a frame of its own. Without Graphviz it is None, and notebooks then show text."""
    page, names = _Page(), SizeNames(graph)
    try:
        page.add_diagram("Nodes", Drawer(names).graph(graph, {}))
    except Error:
        return None
    page.facts += list(names.legend.items())[:HEAVIEST_LAYERS]
    source = html.escape(page.render(graph.name))
    return f'<iframe sandbox="allow-scripts" style="width: 100%; height: 540px; border: 0" srcdoc="{source}"></iframe>'
