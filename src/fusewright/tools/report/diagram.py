"""Graphs and programs as boxes and arrows, and their layout by Graphviz."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from fusewright import ops
from fusewright.errors import Error
from fusewright.ir import Graph, Node, Symbol, Value, subgraphs, topological_order
from fusewright.tools import units
from fusewright.tools.costs import operations, type_text
from fusewright.tools.summary import op_name, where_it_runs
from fusewright.transforms.extract import varying_values

LONGEST_LAID_OUT_ARROW = 16
"""Graphviz spends a hidden node on each level that an arrow crosses, so longer arrows are drawn without its help."""
MOST_DRAWN_BOXES = 5000
BOX_HEIGHT, CHARACTER_WIDTH, LONGEST_CAPTION, POINTS_AN_INCH = 46, 6.8, 44, 72


@dataclass
class Box:
    """`sources` are the positions of the boxes that feed it. `origins` tie it to other diagrams' boxes."""

    title: str
    caption: str
    family: str
    origins: list[str] = field(default_factory=list)
    details: list[tuple[str, str]] = field(default_factory=list)
    sources: list[int] = field(default_factory=list)

    @property
    def width(self) -> int:
        characters = max(len(self.title) * 1.2, len(self.caption))  # The title's letters are wider.
        return round(24 + CHARACTER_WIDTH * min(characters, LONGEST_CAPTION))


class Diagram:
    """Boxes in an order in which each comes after its sources."""

    def __init__(self, graph: Graph, sizes: Mapping[Symbol, int] | None) -> None:
        self.sizes = sizes
        self.boxes: list[Box] = []
        self.makers: dict[Value, int] = {}
        for value in graph.inputs:
            if value.name not in graph.defaults:
                self.add(self._terminal("input", value.name, value), [], [value])

    def add(self, box: Box, inputs: Iterable[Value], outputs: Iterable[Value]) -> None:
        box.sources = list(dict.fromkeys(self._feeders(inputs)))
        self.makers.update(dict.fromkeys(outputs, len(self.boxes)))
        self.boxes.append(box)

    def _feeders(self, values: Iterable[Value]) -> list[int]:
        """The boxes that make these values, seen through nodes that have no box, such as views."""
        values = list(values)
        unboxed = topological_order(values, self.makers.__contains__, lambda size: None)
        reached = (*values, *(value for node in unboxed for value in node.operands))
        return [self.makers[value] for value in reached if value in self.makers]

    def add_outputs(self, graph: Graph) -> None:
        for name, value in graph.outputs.items():
            self.add(self._terminal("output", name, value), [value], [])

    def _terminal(self, role: str, name: str, value: Value) -> Box:
        return Box(name, type_text(value, self.sizes), "terminal", details=[(role, f"{name}: {type_text(value)}")])

    def as_dot(self) -> str:
        lines = ["digraph {", '  node [shape=box, style=rounded, fontname="sans-serif"];']
        for position, box in enumerate(self.boxes):
            texts = filter(None, (box.title, units.listed(box.origins), box.caption))
            label = "\\n".join(map(_dot_escaped, texts))
            colour = ", color=red" * (box.family == "unsupported")
            lines.append(f'  {position} [label="{label}"{colour}];')
            lines.extend(f"  {source} -> {position};" for source in box.sources)
        return "\n".join([*lines, "}", ""])

    def laid_out(self) -> dict[str, Any]:
        """The boxes with their places, and the arrows with the control points of their curves."""
        boxes = [asdict(box) for box in self.boxes]
        if len(boxes) > MOST_DRAWN_BOXES:
            return {"boxes": boxes, "arrows": None}
        layout = _graphviz(self._skeleton())
        top = float(layout.graph_attr["bb"].split(",")[3])

        def point(text: str) -> tuple[int, int]:
            x, y = map(float, text.split(","))
            return round(x), round(top - y)

        for position, box in enumerate(boxes):
            x, y = point(layout.get_node(position).attr["pos"])
            box["place"] = {"x": x, "y": y, "width": self.boxes[position].width, "height": BOX_HEIGHT}
        curves = {tuple(map(int, edge)): list(map(point, edge.attr["pos"].split())) for edge in layout.edges()}
        pairs = [(source, position) for position, box in enumerate(self.boxes) for source in box.sources]
        return {"boxes": boxes, "arrows": [[*pair, curves.get(pair)] for pair in pairs]}

    def _skeleton(self) -> str:
        """The diagram in DOT with sizes in place of text, so that no name passes through Graphviz."""
        lines = [
            "graph [ranksep=0.3, nodesep=0.25, mclimit=0.5, nslimit=4];",
            f'node [shape=box, label="", fixedsize=true, height={BOX_HEIGHT / POINTS_AN_INCH}];',
            "edge [arrowhead=none];",
        ]
        levels: list[int] = []
        for position, box in enumerate(self.boxes):
            levels.append(1 + max((levels[source] for source in box.sources), default=0))
            lines.append(f"{position} [width={box.width / POINTS_AN_INCH:.3f}];")
            near = (source for source in box.sources if levels[-1] - levels[source] <= LONGEST_LAID_OUT_ARROW)
            lines.extend(f"{source} -> {position};" for source in near)
        return "digraph {\n" + "\n".join(lines) + "\n}"


def _graphviz(dot: str) -> Any:
    try:
        import pygraphviz
    except ImportError:
        raise Error("drawing a graph needs Graphviz; `pip install pygraphviz` adds it") from None
    graph = pygraphviz.AGraph(string=dot)
    graph.layout("dot")
    return graph


def _dot_escaped(text: str) -> str:
    printable = "".join(character if character.isprintable() else " " for character in text)
    return printable.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")


def graph_diagram(graph: Graph, sizes: Mapping[Symbol, int] | None = None) -> Diagram:
    """A box for each node that depends on the inputs. Without `sizes`, shapes stay symbolic and costs are left out."""
    diagram, varying = Diagram(graph, sizes), varying_values(graph)
    for node in graph.nodes:
        if node.output in varying:
            details = [("reads" if value in varying else "fixed", described(value)) for value in node.operands]
            details += [("gives", described(value)) for value in node.outputs]
            if node.op is not ops.opaque:
                details += [(name, _attribute(item)) for name, item in node.attributes.items()]
            if sizes is not None and (count := operations(node, sizes)):
                details.append(("operations", units.count(count)))
            if (place := where_it_runs(node)) != "compiled":
                details.append(("runs", place))
            box = Box(op_name(node), type_text(node.output, sizes), family(node), list(node.origins), details)
            diagram.add(box, node.operands, node.outputs)
    diagram.add_outputs(graph)
    return diagram


def described(value: Value) -> str:
    content = f" = {value.constant.tolist()}" if value.constant is not None and value.constant.size <= 4 else ""
    return f"{value.name}: " * bool(value.name) + f"{type_text(value)}{content}"


def _attribute(item: Any) -> str:
    return f"a graph of {len(item.nodes)} nodes" if isinstance(item, Graph) else str(item)[:200]


def family(node: Node) -> str:
    """The group of ops that shares a colour."""
    if (place := where_it_runs(node)) != "compiled":
        return place
    if subgraphs(node):
        return "control"
    if node.op.elementwise:
        return "elementwise"
    if is_product(node.op.name):
        return "product"
    return "reduction" if operations(node, {}) else "movement"


def is_product(name: str) -> bool:
    return any(word in name for word in ("matmul", "conv", "attention", "recurrent"))
