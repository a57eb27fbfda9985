"""Graphs and programs as boxes, each of which knows the boxes that feed it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from fusewright import ops
from fusewright.evaluate.samples import KEEPS_ELEMENTS
from fusewright.ir import Graph, Node, Polynomial, Symbol, Value, subgraphs, topological_order
from fusewright.tools import stages, units
from fusewright.tools.costs import evaluated, operations
from fusewright.tools.file_nodes import FileNode, op_names
from fusewright.tools.size_names import SizeNames, type_in_numbers
from fusewright.tools.summary import by_origin, where_it_runs
from fusewright.transforms.extract import varying_values

if TYPE_CHECKING:
    from fusewright.lower import Program, Step

Details = list[tuple[str, str]]
FAMILIES = ("movement", "elementwise", "reduction", "product", "control", "unknown", "host", "unsupported")
"""The groups of ops that share a colour. A box of several nodes takes the last of theirs."""
PRODUCT_WORDS = ("matmul", "gemm", "conv", "depthwise", "attention", "recurrent", "time_loop")


@dataclass(eq=False)
class Box:
    """`origins` tie it to the other stages' boxes, the most telling first. `bodies` are what opens inside it."""

    title: str
    caption: str
    family: str
    origins: Sequence[str] = ()
    details: Details = field(default_factory=list)
    bodies: list[tuple[str, list[Box]]] = field(default_factory=list)
    sources: list[Box] = field(default_factory=list)


Part = tuple[Box, Sequence[Value], Sequence[Value]]
"""A box, the values that it reads, and those that it makes."""


def count_boxes(boxes: Iterable[Box]) -> int:
    """Those in bodies too, but no inputs or outputs."""
    return sum(
        (box.family not in ("terminal", "group")) + sum(count_boxes(body) for _, body in box.bodies) for box in boxes
    )


@dataclass
class Drawer:
    """Without `sizes`, shapes stay symbolic and costs are left out."""

    names: SizeNames
    sizes: Mapping[Symbol, int] | None = None
    _outer_names: dict[Value, str] = field(default_factory=dict)

    def _name(self, value: Value) -> str:
        return self._outer_names.get(value) or value.name

    def _enter(self, node: Node | None, body: Graph) -> None:
        """A body's last inputs are its node's last operands, and users know them by those names."""
        pairs = zip(reversed(body.inputs), reversed(node.inputs[1:] if node else ()), strict=False)
        self._outer_names |= {inner: self._name(outer) for inner, outer in pairs if inner.name.startswith("captured")}

    def type(self, value: Value) -> str:
        return self.names.type(value) if self.sizes is None else type_in_numbers(value, self.sizes)

    def described(self, value: Value) -> str:
        content = f" = {value.constant.tolist()}" if value.constant is not None and value.constant.size <= 4 else ""
        return f"{self._name(value)}: " * bool(value.name) + f"{self.type(value)}{content}"

    def graph(self, graph: Graph, in_file: Mapping[str, FileNode]) -> list[Box]:
        """A box for each node that depends on the inputs. Nodes that came from one node of the file share a box."""
        varying = varying_values(graph)
        nodes = [node for node in graph.nodes if node.output in varying]
        parts: list[Part] = []
        for group in by_origin(nodes) if in_file else [[node] for node in nodes]:
            inside, first = set(group), group[0]
            read = list(dict.fromkeys(value for node in group for value in node.operands if value.node not in inside))
            made = [value for node in group for value in node.outputs]
            results = graph.results_of(group)
            details = [("reads" if value in varying else "fixed", self.described(value)) for value in read]
            details += [("gives", self.described(value)) for value in results]
            file_node = in_file.get(first.origins[0]) if first.origins else None
            attributes = file_node.attributes if file_node else {} if first.op is ops.opaque else first.attributes
            details += [(name, self._attribute(item)) for name, item in attributes.items() if not _is_inner(name, item)]
            if self.sizes is not None and (count := sum(operations(node, self.sizes) for node in group)):
                details.append(("operations", units.count(count)))
            if (family := max(map(_family, group), key=FAMILIES.index)) in ("unknown", "host", "unsupported"):
                details.append(("runs", family))
            bodies = []
            for node in group:
                for name, body in subgraphs(node).items():
                    self._enter(node, body)
                    bodies.append((stages.BODY_NAMES[name], self.graph(body, in_file)))
            title, caption = op_names(group, in_file)[0], self.type((results or made)[-1])
            parts.append((Box(title, caption, family, first.origins, details, bodies), read, made))
        return self._linked(graph, parts)

    def program(self, program: Program, facts: Mapping[Step, Mapping[str, str]]) -> list[Box]:
        parts: list[Part] = []
        for step in program.steps:
            details = [(name, text) for name, text in facts[step].items() if text]
            details += [("reads", self.described(value)) for value in step.inputs]
            details += [("gives", self.described(value)) for value in step.outputs]
            for body in step.bodies.values():
                self._enter(step.anchor, body.graph)
            bodies = [(stages.BODY_NAMES[name], self.program(body, facts)) for name, body in step.bodies.items()]
            box = Box(step.kind, self.type(step.outputs[0]), step_family(step), own_first(step), details, bodies)
            parts.append((box, step.inputs, step.outputs))
        return self._linked(program.graph, parts)

    def _attribute(self, item: object) -> str:
        if isinstance(item, tuple):
            return f"[{', '.join(map(self._attribute, item))}]"[:200]
        if isinstance(item, Polynomial):
            return self.names.size(item) if self.sizes is None else str(evaluated(item, self.sizes))
        return str(item)[:200]

    def _linked(self, graph: Graph, parts: Sequence[Part]) -> list[Box]:
        """An input comes just before its first reader and an output just after its maker, so both fold with them."""
        inputs = {value: self._terminal("input", self._name(value), value) for value in graph.inputs}
        makers = inputs | {value: box for box, _, made in parts for value in made}

        def feeders(values: Sequence[Value]) -> list[Box]:
            """Seen through nodes that have no box, such as views."""
            unboxed = topological_order(values, makers.__contains__, lambda size: None)
            reached = (*values, *(value for node in unboxed for value in node.operands))
            return list(dict.fromkeys(makers[value] for value in reached if value in makers and value not in stored))

        stored = set(graph.inputs) - varying_values(graph)
        outputs: dict[Box | None, list[Box]] = {}
        for name, value in graph.outputs.items():
            (box := self._terminal("output", name, value)).sources = feeders([value])
            outputs.setdefault(next(reversed(box.sources), None), []).append(box)
        ordered: dict[Box, None] = {}
        for box, read, _ in parts:
            box.sources = [source for source in feeders(read) if source is not box]
            ordered |= dict.fromkeys([*(item for item in box.sources if item.family == "terminal"), box])
            ordered |= dict.fromkeys(outputs.pop(box, ()))
        rest = (item for boxes in outputs.values() for box in boxes for item in (*box.sources, box))
        return list(ordered | dict.fromkeys(rest))

    def _terminal(self, role: str, name: str, value: Value) -> Box:
        return Box(name, self.type(value), "terminal", details=[(role, f"{name}: {self.names.type(value)}")])


def _is_inner(name: str, attribute: object) -> bool:
    """Whether an attribute is shown in another way."""
    return isinstance(attribute, Graph) or name == "types"


def _family(node: Node) -> str:
    if (place := where_it_runs(node)) != "compiled":
        return place
    if subgraphs(node):
        return "control"
    if node.op.elementwise:
        return "elementwise"
    if any(word in node.op.name for word in PRODUCT_WORDS):
        return "product"
    return "movement" if node.op in (*KEEPS_ELEMENTS, ops.pad, ops.gather_elements, ops.scatter) else "reduction"


def step_family(step: Step) -> str:
    if step.anchor is None:
        return "elementwise" if any(node.op.elementwise for node in step.nodes) else "movement"
    return _family(step.anchor)


def own_first(step: Step) -> list[str]:
    """The step's source nodes, first those of its anchor or its result. Other steps may have a copy of the rest."""
    main = step.anchor or step.nodes[-1]
    return list(dict.fromkeys((*main.origins, *step.origins)))
