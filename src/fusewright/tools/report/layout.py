"""Placing boxes and arrows with Graphviz, and writing them in its DOT language."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fusewright.errors import Error
from fusewright.tools import units
from fusewright.tools.report.boxes import Box

LONGEST_LAID_OUT_ARROW = 16
"""Graphviz spends a hidden node on each level that an arrow crosses, so longer arrows are drawn without its help."""
BOX_HEIGHT, CHARACTER_WIDTH, LONGEST_CAPTION, POINTS_AN_INCH = 46, 6.8, 44, 72
OPEN_BUTTON_WIDTH, WIDTH_STEP = 56, 16

Json = dict[str, object]
Arrows = tuple[tuple[int, int], ...]


class Layouts:
    """Diagrams of one shape, such as the repeats of a block, share a layout in `all`."""

    def __init__(self) -> None:
        self.all: list[Json] = []
        self._known: dict[tuple[tuple[int, ...], Arrows], int] = {}

    def diagram(self, boxes: Sequence[Box]) -> Json:
        """What diagrams.js draws. A source that lies outside these boxes gets a stand-in."""
        holders = {inner: box for box in boxes for inner in _with_folded(box)}
        outside = dict.fromkeys(source for box in boxes for source in box.sources if source not in holders)
        holders |= {source: Box(source.title, source.caption, "outside") for source in outside}
        boxes = [*map(holders.__getitem__, outside), *boxes]
        places = {box: place for place, box in enumerate(boxes)}
        pairs = dict.fromkeys((places[holders[source]], places[box]) for box in boxes for source in box.sources)
        shape = tuple(map(_width, boxes)), tuple(pair for pair in pairs if pair[0] != pair[1])
        if shape not in self._known:
            self._known[shape] = len(self.all)
            self.all.append(_laid_out(*shape))
        return {"layout": self._known[shape], "boxes": list(map(self._box, boxes))}

    def _box(self, box: Box) -> Json:
        fields: Json = {name: getattr(box, name) for name in ("title", "caption", "family", "origins", "details")}
        return fields | {"bodies": [(name, self.diagram(body)) for name, body in box.bodies]}


def _with_folded(box: Box) -> Iterator[Box]:
    yield box
    for _, body in box.bodies if box.family == "group" else ():
        for inner in body:
            yield from _with_folded(inner)


def _width(box: Box) -> int:
    characters = max(len(box.title) * 1.2, len(box.caption))  # The title's letters are wider.
    width = 24 + CHARACTER_WIDTH * min(characters, LONGEST_CAPTION) + OPEN_BUTTON_WIDTH * bool(box.bodies)
    return int(-(-width // WIDTH_STEP) * WIDTH_STEP)


def _laid_out(widths: Sequence[int], arrows: Arrows) -> Json:
    """The boxes' places, and the control points of the arrows' curves. No name passes through Graphviz."""
    try:
        import pygraphviz
    except ImportError:
        raise Error("drawing a graph needs Graphviz; `pip install pygraphviz` adds it") from None
    levels = [0] * len(widths)
    for source, target in arrows:
        levels[target] = max(levels[target], levels[source] + 1)
    for source, target in arrows:  # Graphviz puts an input just above its first reader.
        levels[source] = levels[source] or levels[target] - 1
    lines = [
        "graph [ranksep=0.3, nodesep=0.25, mclimit=0.5, nslimit=4];",
        f'node [shape=box, label="", fixedsize=true, height={BOX_HEIGHT / POINTS_AN_INCH}];',
        "edge [arrowhead=none];",
        *(f"{place} [width={width / POINTS_AN_INCH:.3f}];" for place, width in enumerate(widths)),
        *(f"{a} -> {b};" for a, b in arrows if levels[b] - levels[a] <= LONGEST_LAID_OUT_ARROW),
    ]
    graph = pygraphviz.AGraph(string="digraph {\n" + "\n".join(lines) + "\n}")
    graph.layout("dot")
    top = float(graph.graph_attr["bb"].split(",")[3])

    def point(text: str) -> tuple[int, int]:
        x, y = map(float, text.split(","))
        return round(x), round(top - y)

    curves = {tuple(map(int, edge)): list(map(point, edge.attr["pos"].split())) for edge in graph.edges()}
    places = [(*point(graph.get_node(place).attr["pos"]), width, BOX_HEIGHT) for place, width in enumerate(widths)]
    return {"places": places, "arrows": [(*pair, curves.get(pair)) for pair in arrows]}


def as_dot(boxes: Sequence[Box]) -> str:
    """The bodies of branches and loops are clusters."""
    numbers: dict[Box, int] = {}

    def statements(boxes: Sequence[Box]) -> Iterator[str]:
        numbers.update({box: len(numbers) + place for place, box in enumerate(boxes)})
        for box in boxes:
            label = "\\n".join(map(_escaped, filter(None, (box.title, units.listed(box.origins), box.caption))))
            yield f'{numbers[box]} [label="{label}"{", color=red" * (box.family == "unsupported")}];'
            yield from (f"{numbers[source]} -> {numbers[box]};" for source in box.sources)
            for place, (name, body) in enumerate(box.bodies):
                yield from (f'subgraph cluster_{numbers[box]}_{place} {{ label="{name}";', *statements(body), "}")
                yield from (f"{numbers[box]} -> {numbers[first]} [style=dashed];" for first in body[:1])

    lines = ['node [shape=box, style=rounded, fontname="sans-serif"];', *statements(boxes)]
    return "digraph {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"


def _escaped(text: str) -> str:
    printable = "".join(character if character.isprintable() else " " for character in text)
    return printable.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
