"""A graph: named inputs and outputs, and the nodes between them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from fusewright.errors import GraphError
from fusewright.ir.attributes import symbols_in
from fusewright.ir.dimensions import Symbol, as_symbol
from fusewright.ir.node import Node, Value, topological_order
from fusewright.ir.printing import format_graph
from fusewright.ir.requirements import Requirement
from fusewright.ir.types import Array, TensorType


class Graph:
    """An immutable, typed dataflow graph.

    `defaults` holds arrays for inputs that callers may leave out. `metadata` belongs to the frontends.
    `sizes` maps each symbol that depends on data to its source in this graph, or to None if an enclosing
    graph supplies it. `requirements` are conditions on sizes; they outlive the nodes that stated them.
    """

    FIELDS = ("inputs", "outputs", "name", "defaults", "metadata", "sizes", "requirements")
    """The constructor's arguments, each of which is also an attribute."""

    def __init__(
        self,
        inputs: Sequence[Value],
        outputs: Mapping[str, Value] | Sequence[Value] | Value,
        *,
        name: str = "graph",
        defaults: Mapping[str, Array] | None = None,
        metadata: Mapping[str, Any] | None = None,
        sizes: Mapping[Symbol, Value | None] | None = None,
        requirements: Iterable[Requirement] = (),
    ) -> None:
        if isinstance(outputs, Value):
            outputs = {"output": outputs}
        elif not isinstance(outputs, Mapping):
            outputs = {f"output_{position}": value for position, value in enumerate(outputs)}
        self.inputs, self.outputs = tuple(inputs), dict(outputs)
        self.name, self.defaults, self.metadata = name, dict(defaults or {}), dict(metadata or {})
        self.input_symbols = symbols_in(tuple(value.type for value in self.inputs))
        known = {**(sizes or {}), **dict.fromkeys(self.input_symbols)}
        self.sizes: dict[Symbol, Value | None] = {symbol: None for symbol in known if known[symbol] is None}

        def source_of(symbol: Symbol) -> Value | None:
            return self.sizes.setdefault(symbol, known.get(symbol, symbol.source))

        self.nodes = topological_order(self.outputs.values(), source_of=source_of)
        stated = (*requirements, *(requirement for node in self.nodes for requirement in node.requirements))
        self.requirements = tuple(
            item
            for item in dict.fromkeys(stated)
            if all(self.sizes.get(symbol, symbol.source) is None for symbol in item.symbols)
        )
        declared = set(self.inputs)
        if len({value.name for value in declared}) != len(self.inputs):
            raise GraphError("the graph's inputs need distinct names")
        for value in (*self.users, *self.outputs.values()):
            if value.node is None and value not in declared:
                raise GraphError(f"{value} is used, but is not among the graph's inputs")

    @cached_property
    def users(self) -> dict[Value, list[Node]]:
        """For each value that is read, its readers, once for each time that they read it."""
        users: dict[Value, list[Node]] = {}
        for node in self.nodes:
            for value in node.inputs:
                if value is not None:
                    users.setdefault(value, []).append(node)
        return users

    @cached_property
    def roots(self) -> set[Value]:
        """The values that are needed even if no node reads them: outputs, and the sources of sizes."""
        return {*self.outputs.values(), *filter(None, self.sizes.values())}

    def only_user(self, value: Value) -> Node | None:
        """The one node that needs `value`, if it reads it once and nothing else needs it."""
        users = self.users.get(value, ())
        return users[0] if len(users) == 1 and value not in self.roots else None

    def depends_on_data(self, value: Value) -> bool:
        """Whether the value's shape is known only once part of the graph has run."""
        return any(self.sizes.get(symbol) for symbol in symbols_in(value.type))

    def results_of(self, nodes: Sequence[Node]) -> list[Value]:
        """The values that these nodes make and the rest of the graph needs."""
        inside, made = set(nodes), (value for node in nodes for value in node.outputs)
        return [value for value in made if value in self.roots or not inside.issuperset(self.users.get(value, ()))]

    @cached_property
    def free_symbols(self) -> frozenset[Symbol]:
        """As a subgraph: the symbols that it takes from the enclosing graph."""
        mentioned = {symbol for symbol, source in self.sizes.items() if source is None}
        mentioned.update(*(requirement.symbols for requirement in self.requirements))
        own = self.metadata.get("own_symbols", ())
        return frozenset(symbol for symbol in mentioned if symbol not in own)

    def sizes_from(self, value: Value) -> list[tuple[Symbol, int | None]]:
        """The symbols whose source is `value`, each with its axis there, or None if it is the value itself."""
        return self._sizes_by_source.get(value, [])

    @cached_property
    def _sizes_by_source(self) -> dict[Value, list[tuple[Symbol, int | None]]]:
        table: dict[Value, list[tuple[Symbol, int | None]]] = {}
        for symbol, source in self.sizes.items():
            if source is not None:
                axes = [as_symbol(size) for size in source.shape] if isinstance(source.type, TensorType) else []
                table.setdefault(source, []).append((symbol, axes.index(symbol) if axes else None))
        return table

    def replace(self, **changes: Any) -> Graph:
        """A graph like this one, but for the given arguments of the constructor."""
        return Graph(**{**{field: getattr(self, field) for field in self.FIELDS}, **changes})

    def __getstate__(self) -> dict[str, object]:
        """With the nodes first and in order, none leads pickle to one that it has not seen, so it never goes deep."""
        return {"nodes": self.nodes, **vars(self)}

    def __str__(self) -> str:
        return format_graph(self)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{value.name}: {value.type}" for value in self.inputs)
        return f"<Graph {self.name}({inputs}) -> {', '.join(self.outputs)}, {len(self.nodes)} nodes>"
