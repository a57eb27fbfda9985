"""The stages of a model with host nodes. Each prepares a function for given sizes, so that a call has little to do."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.errors import InputError
from fusewright.evaluate import run_node
from fusewright.evaluate.inputs import type_fits
from fusewright.evaluate.interpreter import owned
from fusewright.evaluate.sizes import Sizes, bind_decided, check_requirements
from fusewright.ir import Array, Graph, Node, Symbol, TensorType, Type, Value, unknown
from fusewright.ir.attributes import substitute_in, symbols_in
from fusewright.ops.control import HostFunction
from fusewright.targets.model import Model

HostTest = Callable[[Node], bool]
Outputs = dict[str, Any]
MOST_REMEMBERED = 1024


def _mentioned(node: Node) -> set[Symbol]:
    return {*node.symbols, *(symbol for requirement in node.requirements for symbol in requirement.symbols)}


def in_phases(graph: Graph, on_host: HostTest) -> list[Node]:
    """The nodes that compute, in an order that changes between the host and compiled code as seldom as it can."""
    phases: dict[Node, int] = {}
    for node in graph.nodes:
        if node.op is not ops.constant_op:
            needed = (*node.operands, *map(graph.sizes.get, _mentioned(node)))
            earliest = max((phases.get(value.node, 0) for value in needed if value and value.node), default=0)
            phases[node] = earliest + (earliest + (not on_host(node))) % 2
    return sorted(phases, key=phases.__getitem__)


@dataclass
class Part:
    """Consecutive nodes, compiled as a graph of their own. Its inputs are flat, and its sizes arrive as scalars."""

    inputs: list[Value]
    symbols: list[Symbol]
    outputs: list[Value]
    model: Model

    @classmethod
    def of(cls, graph: Graph, nodes: Sequence[Node], compile_part: Callable[[Graph], Model]) -> Part:
        members, outputs = set(nodes), graph.results_of(nodes)
        operands = dict.fromkeys(value for node in nodes for value in node.operands)
        inputs = [value for value in operands if value.node not in members and value.constant is None]
        inner = {symbol: source for symbol, source in graph.sizes.items() if source and source.node in members}
        stated = (item.dimension for node in nodes for item in node.symbols)
        symbols = [item for item in symbols_in((*(value.type for value in inputs), *stated)) if item not in inner]
        flat = [ops.input(str(position), [unknown()], value.dtype) for position, value in enumerate(inputs)]
        scalars = {symbol: ops.input(f"size_{position}", (), np.int64) for position, symbol in enumerate(symbols)}
        mapping = {value: ops.reshape(source, shape=value.shape) for value, source in zip(inputs, flat, strict=True)}
        for node in nodes:
            copy = node.with_inputs([mapping.get(value, value) for value in node.inputs])
            mapping.update(zip(node.outputs, copy.outputs, strict=True))
        sizes = {symbol: mapping[source] for symbol, source in inner.items()} | scalars
        model = compile_part(Graph([*flat, *scalars.values()], [mapping[value] for value in outputs], sizes=sizes))
        return cls(inputs, symbols, outputs, model)

    def prepared(self, graph: Graph, sizes: Sizes) -> HostFunction:
        model, names = self.model, list(self.model.inputs)
        scalars = zip(names[len(self.inputs) :], self.symbols, strict=True)
        fixed = {name: np.array(sizes[symbol], np.int64) for name, symbol in scalars}

        def run(*arrays: Array) -> Sequence[Array]:
            feed = fixed.copy()
            for name, array in zip(names, arrays):  # noqa: B905 (the sizes' names come last)
                feed[name] = array.ravel()
            return [*model.run(feed).values()]

        return run


class HostStage:
    """One node that runs in Python."""

    def __init__(self, node: Node) -> None:
        self.node, self.inputs, self.outputs = node, node.inputs, node.outputs
        self.symbols = {*_mentioned(node), *symbols_in(tuple(value.type for value in (*node.operands, *node.outputs)))}

    def prepared(self, graph: Graph, sizes: Sizes) -> HostFunction:
        """The interpreter takes microseconds for a node, so the usual ones go to it only to have an error explained."""
        node = self.node
        check_requirements(graph, node.requirements, sizes)

        def interpreted(*arguments: object) -> Sequence[object]:
            return run_node(node, arguments, sizes)

        type = substitute_in(node.outputs[0].type, sizes)
        if (direct := _direct_form(node, type)) is None:
            return interpreted

        def run(*arguments: object) -> Sequence[object]:
            try:
                (result,) = direct(*arguments)
                if not isinstance(type, TensorType):
                    return (result,)
                if (array := np.asarray(result, type.dtype)).shape == type.shape or type_fits(type, array):
                    return (array,)
            except (InputError, IndexError, MemoryError, TypeError, ValueError):
                pass
            return interpreted(*arguments)

        return run


def _direct_form(node: Node, type: Type) -> HostFunction | None:
    """For the nodes that classifiers begin and end with: opaque ones, and the reshaping and choice of strings."""
    if node.op is ops.reshape and isinstance(type, TensorType):
        return lambda x: (x.reshape(type.shape),)
    if node.op is ops.gather:
        axis = node.attributes["axis"]
        return lambda x, indices: (x.take(indices, axis),)
    return node.attributes["run"] if node.op is ops.opaque and len(node.outputs) == 1 else None


def joined(
    graph: Graph, stages: Sequence[Part | HostStage], constants: Mapping[Value, Array]
) -> Callable[..., Outputs]:
    """A function of the arguments, their sizes and the stages prepared so far, which runs the stages in turn.

    It is written out as Python, since a loop over the stages takes longer than a small model. Its text holds only
    numbered names.
    """
    values = [*graph.inputs, *constants, *(value for stage in stages for value in stage.outputs)]
    names: dict[Value | None, str] = {None: "None"} | {value: f"value_{n}" for n, value in enumerate(values)}

    def listed(items: Iterable[Value | None]) -> str:
        return "".join(f"{names[value]}, " for value in items)

    def deciding(made: Iterable[Value]) -> list[str]:
        sources = (names[value] for value in made if graph.sizes_from(value))
        return [f"bind_decided(graph, values[{name!r}], {name}, sizes := sizes.copy())" for name in sources]

    remembered: dict[tuple[int | None, ...], HostFunction] = {}

    def prepared(number: int, sizes: Sizes) -> HostFunction:
        """For a stage whose sizes depend on data. Those tend to recur."""
        if (function := remembered.get(key := (number, *map(sizes.get, stages[number].symbols)))) is None:
            if len(remembered) >= MOST_REMEMBERED:
                remembered.clear()
            function = remembered[key] = stages[number].prepared(graph, sizes)
        return function

    lines = [f"[{listed(graph.inputs)}] = arguments", *deciding((*graph.inputs, *constants))]
    for number, stage in enumerate(stages):
        function = f"(functions[{number}] or prepared({number}, sizes))"
        lines += [f"[{listed(stage.outputs)}] = {function}({listed(stage.inputs)})", *deciding(stage.outputs)]
    fresh = {value for stage in stages if isinstance(stage, Part) for value in stage.outputs}
    results = []
    for number, value in enumerate(graph.outputs.values()):
        results.append(f"outputs[{number}]: {names[value] if value in fresh else f'owned({names[value]})'}")
        fresh.discard(value)
    scope: dict[str, Any] = {names[value]: array for value, array in constants.items()}
    scope |= {"graph": graph, "prepared": prepared, "outputs": [*graph.outputs], "owned": _owned}
    scope |= {"bind_decided": bind_decided, "values": {name: value for value, name in names.items()}}
    exec("\n    ".join(["def run(arguments, sizes, functions):", *lines, f"return {{{', '.join(results)}}}"]), scope)
    return scope["run"]


def _owned(result: object) -> object:
    """A list of maps holds no arrays, and is too long to search for them."""
    return result.copy() if type(result) is list and result and type(result[0]) is dict else owned(result)
