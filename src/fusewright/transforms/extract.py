"""Cutting a part out of a graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fusewright.errors import Error
from fusewright.frontends.selection import check_outputs
from fusewright.ir import Dimension, Graph, Node, Polynomial, Symbol, TensorType, Value, symbol, topological_order
from fusewright.ir.attributes import symbols_in
from fusewright.ir.dimensions import Call, as_symbol, substitute, terms_of
from fusewright.ir.state import state_pairs, state_updates

LARGEST_STRIDE = 1024


def extract(graph: Graph, inputs: Iterable[str] = (), outputs: Iterable[str] = ()) -> Graph:
    """The part of the graph that computes `outputs` (by default the graph's own) from `inputs`.

    A name is a value's or a node's. A node in `inputs` is the first inside the part, and one in `outputs` the last.
    Inputs of the whole graph remain where the part still reads them.
    """
    starts = _look_up(graph, inputs, as_inputs=True)
    ends = _look_up(graph, outputs, as_inputs=False) or graph.outputs
    part = cut_out(graph, starts, ends | state_updates(graph, ends.values(), starts.values()))
    read = {value.name for value in part.inputs}
    if unused := [name for name in starts if name not in read]:
        raise Error(f"the outputs {list(part.outputs)} are not computed from {unused}")
    return part


def named_values(graph: Graph) -> dict[str, Value]:
    inner = {value.name: value for node in graph.nodes for value in node.outputs if value.name}
    return {**inner, **graph.outputs, **{value.name: value for value in graph.inputs}}


def varying_values(graph: Graph) -> set[Value]:
    """The values that depend on the elements of an input, unlike weights and sizes."""
    stored = graph.defaults.keys() - state_pairs(graph).keys()
    varying = {value for value in graph.inputs if value.name not in stored}
    for node in graph.nodes:
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
    return varying


def _look_up(graph: Graph, names: Iterable[str], as_inputs: bool) -> dict[str, Value]:
    values, varying, found = named_values(graph), varying_values(graph), {}
    for name in [names] if isinstance(names, str) else names:
        if name in values:
            found[name] = values[name]
        elif nodes := [node for node in graph.nodes if name in node.origins]:
            made = {value: None for node in nodes for value in node.outputs}
            read = {value: None for node in nodes for value in node.operands}
            if as_inputs:
                border = [value for value in read if value not in made and value in varying]
            else:
                border = [value for value in made if value.name or value not in read]
            found.update({value.name or f"{name}_{place}": value for place, value in enumerate(border)})
        else:
            check_outputs([name], [*values, *(origin for node in graph.nodes for origin in node.origins)])
    return found


def cut_out(graph: Graph, starts: Mapping[str, Value], ends: Mapping[str, Value]) -> Graph:
    """The graph from `starts` to `ends`. Starts that are not needed are left out."""
    names = {**{value: value.name for value in graph.inputs}, **{value: name for name, value in starts.items()}}
    nodes = _nodes_between(graph, names, list(ends.values()))
    read = {*ends.values(), *(value for node in nodes for value in node.operands)}
    sizes = _Sizes([value for value in names if value in read])
    mapping = {value: Value(sizes.respell(value.type), names[value]) for value in names if value in read}
    inputs = list(mapping.values())
    for node in nodes:
        attributes = {name: sizes.respell(item) for name, item in node.attributes.items()} if node.symbols else {}
        built = node.with_inputs([value and mapping[value] for value in node.inputs], **attributes)
        for old, new in zip(node.outputs, built.outputs, strict=True):
            mapping.setdefault(old, new)
    sources = {size: mapping.get(source) for size, source in graph.sizes.items() if source}
    part = Graph(
        inputs,
        {name: mapping[value] for name, value in ends.items()},
        name=graph.name,
        defaults={value.name: graph.defaults[value.name] for value in inputs if value.name in graph.defaults},
        metadata=graph.metadata,
        sizes={**dict.fromkeys(graph.input_symbols), **sources},
    )
    mentioned = {size for node in part.nodes for size in node.symbols}
    if lost := [size for size in mentioned if part.sizes[size] is None and size not in part.input_symbols]:
        raise Error(f"the part needs the sizes {lost}, which its inputs do not give; fix the model's input shapes")
    return part.replace(sizes={size: source for size, source in part.sizes.items() if size in mentioned})


def _nodes_between(graph: Graph, starts: Mapping[Value, str], ends: Sequence[Value]) -> list[Node]:
    """The nodes that `ends` need, with the sources of the sizes that the shapes of the starts do not give."""
    direct = topological_order(ends, starts.__contains__, lambda size: None)
    read = [value for value in (*ends, *(value for node in direct for value in node.operands)) if value in starts]
    given = set(symbols_in(tuple(value.type for value in read)))
    return topological_order(ends, starts.__contains__, lambda size: None if size in given else graph.sizes.get(size))


class _Sizes:
    """An input's size must be a plain symbol. This gives one to each formula, and restates other formulas by it."""

    def __init__(self, inputs: Sequence[Value]) -> None:
        self.symbols: dict[Dimension, Dimension] = {}
        self.solutions: dict[Symbol, list[Dimension]] = {}
        sizes = [size for value in inputs if isinstance(value.type, TensorType) for size in value.shape]
        plain = set(map(as_symbol, sizes))
        for size in sizes:
            if isinstance(size, Polynomial) and not as_symbol(size) and size not in self.symbols:
                self.symbols[size] = fresh = symbol(f"cut_size_{len(self.symbols)}")
                formula = self._restated(size)
                for unknown in symbols_in(formula):
                    if unknown in size.symbols - plain and (solutions := _solve(formula, unknown, fresh)):
                        self.solutions[unknown] = solutions
                        break

    def _restated(self, size: Dimension) -> Dimension:
        """A symbol can go from a formula that comes out the same for each of its solutions."""
        for unknown, solutions in self.solutions.items():
            results = {substitute(size, {unknown: solution}) for solution in solutions}
            size = results.pop() if len(results) == 1 else size
        return size

    def respell(self, item: Any) -> Any:
        if isinstance(item, tuple):
            return tuple(map(self.respell, item))
        if isinstance(item, TensorType):
            return TensorType(item.dtype, self.respell(item.shape))
        return self.symbols.get(item) or self._restated(item) if isinstance(item, Polynomial) else item


def _solve(formula: Dimension, unknown: Symbol, result: Dimension) -> list[Dimension]:
    """Every value of `unknown` for which `formula` gives `result`, if it is `(unknown + a) // stride + b`."""
    for monomial in terms_of(formula):
        if len(monomial) == 1:
            atom = monomial[0]
            divides = isinstance(atom, Call) and atom.function == "floor_divide"
            inner, stride = atom.arguments if isinstance(atom, Call) and divides else (atom.dimension, 1)
            before, after = inner - unknown.dimension, formula - atom.dimension
            if unknown not in symbols_in((before, after)) and stride in range(1, LARGEST_STRIDE + 1):
                return [(result - after) * stride + remainder - before for remainder in range(stride)]
    return []
