"""Making graphs from graphs: mapping nodes, fixing sizes, inlining and tracing subgraphs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from fusewright.errors import GraphError
from fusewright.ir.attributes import substitute_in
from fusewright.ir.dimensions import Dimension, Symbol, as_symbol
from fusewright.ir.graph import Graph
from fusewright.ir.node import Node, Value, serials, topological_order
from fusewright.ir.op import UNCLAIMED
from fusewright.ir.origins import originating_from
from fusewright.ir.requirements import Requirement
from fusewright.ir.types import TensorType, Type

Transform = Callable[[Node, list[Any]], Sequence[Value] | Value | None]


def rebuild(graph: Graph, transform: Transform, given: Mapping[Value, Value] | None = None, **changes: Any) -> Graph:
    """Visit the nodes in order. `transform(node, new_inputs)` gives the new outputs, or None to keep the node.

    `given` says what stands for the graph's inputs, and `changes` go to `Graph.replace`.
    """
    mapping: dict[Any, Any] = {None: None, **{value: value for value in graph.inputs}, **(given or {})}
    for node in graph.nodes:
        operands = [mapping[value] for value in node.inputs]
        with originating_from(node.origins):
            result = transform(node, operands)
        if result is None:
            result = node.with_inputs(operands).outputs
        mapping.update(zip(node.outputs, [result] if isinstance(result, Value) else result, strict=True))
    outputs = {name: mapping[value] for name, value in graph.outputs.items()}
    sizes = {symbol: mapping[source] for symbol, source in graph.sizes.items()}
    return graph.replace(**{"outputs": outputs, "sizes": sizes, **changes})


def subgraphs(node: Node) -> dict[str, Graph]:
    return {name: item for name, item in node.attributes.items() if isinstance(item, Graph)}


def with_bodies(nodes: Iterable[Node]) -> Iterator[Node]:
    """Each node, followed by those of its subgraphs at any depth."""
    for node in nodes:
        yield node
        for body in subgraphs(node).values():
            yield from with_bodies(body.nodes)


def all_requirements(graph: Graph) -> list[Requirement]:
    """Those of the graph and of its subgraphs at any depth."""
    graphs = (graph, *(body for node in with_bodies(graph.nodes) for body in subgraphs(node).values()))
    return list(dict.fromkeys(item for inner in graphs for item in inner.requirements))


def map_subgraphs(node: Node, inputs: Sequence[Value | None], function: Callable[[Graph], Graph]) -> Node:
    """The node on `inputs`, with `function` applied to each of its subgraphs."""
    return node.with_inputs(inputs, **{name: function(body) for name, body in subgraphs(node).items()})


def _resized(node: Node, inputs: Sequence[Value | None], sizes: Mapping[Symbol, Dimension]) -> Node:
    if not any(symbol in sizes for symbol in node.symbols):
        return node.with_inputs(inputs)
    attributes = {name: substitute_in(item, sizes) for name, item in node.attributes.items()}
    attributes |= {name: _specialise_body(body, sizes) for name, body in subgraphs(node).items()}
    return node.with_inputs(inputs, **attributes)


def _specialise_body(body: Graph, sizes: Mapping[Symbol, Dimension]) -> Graph:
    """A body that is ill-typed for these sizes must fail only if it runs, so it becomes a failure."""
    try:
        return specialise(body, sizes)
    except GraphError as problem:
        inputs = [Value(substitute_in(value.type, sizes), value.name) for value in body.inputs]
        types = [Value.operators["placeholder_type"](value.type) for value in body.outputs.values()]
        return Graph(inputs, Value.operators["fail"](message=str(problem), types=types))


def specialise(graph: Graph, sizes: Mapping[Symbol, Dimension]) -> Graph:
    """The graph with symbols replaced by other sizes."""
    inputs = {value: Value(substitute_in(value.type, sizes), value.name) for value in graph.inputs}
    requirements = [requirement.given(sizes) for requirement in graph.requirements]
    for requirement in requirements:
        if requirement.verdict() is False:
            raise GraphError(str(requirement))
    result = rebuild(
        graph,
        lambda node, operands: _resized(node, operands, sizes).outputs,
        inputs,
        inputs=list(inputs.values()),
        requirements=[requirement for requirement in requirements if requirement.verdict() is None],
    )
    return result.replace(sizes={symbol: source for symbol, source in result.sizes.items() if symbol not in sizes})


def inline(graph: Graph, arguments: Sequence[Value]) -> list[Value]:
    """Build the graph's nodes anew on `arguments`, and return its outputs."""
    mapping: dict[Any, Any] = {None: None, **dict(zip(graph.inputs, arguments, strict=True))}
    sizes: dict[Symbol, Dimension] = {}
    for parameter, argument in zip(graph.inputs, arguments, strict=True):
        if isinstance(parameter.type, TensorType):
            for declared, given in zip(parameter.shape, argument.shape, strict=True):
                if (symbol := as_symbol(declared)) and declared != given:
                    sizes[symbol] = given
    # Each copy decides its own sizes, so it needs symbols of its own.
    copies = {symbol: Symbol(symbol.name, symbol.low, symbol.high) for symbol in graph.sizes if graph.sizes[symbol]}
    for symbol, copy in copies.items():
        copy.source, sizes[symbol] = mapping.get(graph.sizes[symbol], UNCLAIMED), copy.dimension
    for node in graph.nodes:
        built = _resized(node, [mapping[value] for value in node.inputs], sizes)
        for old, new in zip(node.outputs, built.outputs, strict=True):
            mapping[old] = new
            for symbol, _ in graph.sizes_from(old):
                copies[symbol].source = new
    return [mapping[value] for value in graph.outputs.values()]


def trace(
    functions: Sequence[Callable[..., Sequence[Value]]], types: Sequence[Type] = (), own_symbols: Sequence[Symbol] = ()
) -> tuple[list[Graph], list[Value]]:
    """Make a subgraph of each function, by calling it on values of `types`.

    The functions may use values from outside. These are returned, and become further inputs of every subgraph.
    `own_symbols` are the sizes in `types` that each run of the subgraph takes from its arguments.
    """
    start = next(serials)

    def is_outer(value: Value) -> bool:
        return value.serial < start and value.constant is None

    def source_of(symbol: Symbol) -> Value | None:
        return symbol.source if isinstance(symbol.source, Value) and symbol.source.serial > start else None

    parameters = [Value(type, f"argument_{position}") for position, type in enumerate(types)]
    results = [list(function(*parameters)) for function in functions]
    orders = [topological_order(outputs, is_outer, source_of) for outputs in results]
    used = [value for order in orders for node in order for value in node.operands]
    captured = list(dict.fromkeys(filter(is_outer, (*used, *(value for outputs in results for value in outputs)))))
    inner = {value: Value(value.type, f"captured_{position}") for position, value in enumerate(captured)}
    graphs = []
    for outputs, order in zip(results, orders, strict=True):
        mapping: dict[Any, Any] = dict(inner)
        for node in order:
            built = node.with_inputs([mapping.get(value, value) for value in node.inputs])
            mapping.update(zip(node.outputs, built.outputs, strict=True))
        sources = {symbol: source_of(symbol) for node in order for symbol in node.symbols}
        graphs.append(
            Graph(
                [*parameters, *inner.values()],
                [mapping.get(value, value) for value in outputs],
                name="body",
                metadata={"own_symbols": tuple(own_symbols)},
                sizes={symbol: mapping.get(source, source) for symbol, source in sources.items()},
            )
        )
    return graphs, captured
