"""From TensorFlow's nodes to a graph, through a table of converters."""

from __future__ import annotations

import graphlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.errors import Error, GraphError, UnsupportedError
from fusewright.frontends.selection import Shapes, check_outputs, sizes_fixed_by
from fusewright.frontends.tensorflow.conditions import settle_conditions
from fusewright.frontends.tensorflow.dropout import DropoutFinder
from fusewright.frontends.tensorflow.graph_file import Port, SourceNode, parse, port
from fusewright.frontends.tensorflow_common.contents import contents
from fusewright.frontends.tensorflow_common.failures import converting
from fusewright.ir import Array, Graph, Shape, Value, unknown
from fusewright.ir.dimensions import substitute

Converter = Callable[..., Any]
CONVERTERS: dict[str, Converter] = {}
PLACEHOLDERS = ("Placeholder", "PlaceholderV2", "PlaceholderWithDefault")
NO_RESULTS = (*PLACEHOLDERS, "Const", "NoOp", "Assert")
VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
QUANTISED_PREFIXES = ("Quantize", "Dequantize", "Requantiz")
SCALAR_SHAPES_SINCE = 22
"""Before this version, an empty shape on a placeholder meant an unknown one."""


def converts(*kinds: str) -> Callable[[Converter], Converter]:
    """Decorates `converter(node, *inputs)`, which returns a value, or a list of them."""

    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(kinds, converter))
        return converter

    return register


def read(path: Any, shapes: Shapes | None = None, outputs: Sequence[str] | None = None) -> Graph:
    """The graph of a .pb or .pbtxt file. By default its outputs are the nodes that nothing reads."""
    nodes, version = parse(Path(path))
    outputs = _unread(nodes) if outputs is None else outputs
    check_outputs([port(str(name))[0] for name in outputs], nodes)
    with converting("the graph", str(path)):
        settle_conditions(nodes)
    _remove_dropout(nodes)
    order = _needed(nodes, (port(name)[0] for name in outputs))
    _check_supported(order, path)
    needed = set(order)
    placeholders = [node for node in nodes.values() if node.kind in PLACEHOLDERS and node in needed]
    inputs = _inputs(placeholders, shapes or {}, version)
    values: dict[Port, Value] = {(value.name, 0): value for value in inputs}
    defaults: dict[str, Array] = {}
    for node in order:
        with converting(node.kind, node.name):
            operands = [_look_up(values, item) for item in node.inputs]
            if node.kind not in PLACEHOLDERS:
                _record(node, CONVERTERS[node.kind](node, *operands), values)
            elif operands and (default := contents(operands[0])) is not None and default.dtype != object:
                defaults[node.name] = default
    results = {name: _look_up(values, port(name)) for name in outputs}
    return Graph(inputs, results, name=Path(path).stem, defaults=defaults)


def _unread(nodes: Mapping[str, SourceNode]) -> list[str]:
    """The nodes that nothing reads, but for the markers that a condition leaves after its Switch."""
    used = {name for node in nodes.values() for name, _ in node.inputs}
    switches = {name for name, node in nodes.items() if node.kind == "Switch"}
    markers = {name for name, node in nodes.items() if any(source in switches for source, _ in node.inputs)}
    found = [
        name for name, node in nodes.items() if name not in used and name not in markers and node.kind not in NO_RESULTS
    ]
    if not found:
        raise Error("the graph has no node that could be a result")
    return found


def _look_up(values: Mapping[Port, Value], at: Port) -> Value:
    if at not in values:
        raise GraphError(f"the node {at[0]!r} has no output {at[1]}")
    return values[at]


def _record(node: SourceNode, result: Any, values: dict[Port, Value]) -> None:
    for index, value in enumerate([result] if isinstance(result, Value) else result):
        value.name = value.name or (f"{node.name}:{index}" if index else node.name)
        values[node.name, index] = value


def _remove_dropout(nodes: Mapping[str, SourceNode]) -> None:
    finder = DropoutFinder(nodes)
    for node in nodes.values():
        with converting(node.kind, node.name):
            if source := finder.undropped(node):
                node.kind, node.inputs = "Identity", [source]


def _needed(nodes: Mapping[str, SourceNode], results: Iterable[str]) -> list[SourceNode]:
    """The nodes that the results depend on, each after its inputs. A file may list them in any order."""
    sources: dict[str, list[str]] = {}
    pending = list(results)
    while pending:
        if (name := pending.pop()) not in sources:
            if name not in nodes:
                raise GraphError(f"a node reads {name!r}, which is not in the graph")
            # A loop's way back is left out, so that the loop is refused by the names of its ops.
            sources[name] = [] if nodes[name].kind == "NextIteration" else [item for item, _ in nodes[name].inputs]
            pending.extend(sources[name])
    try:
        return [nodes[name] for name in graphlib.TopologicalSorter(sources).static_order()]
    except graphlib.CycleError as cycle:
        raise GraphError(f"the node {cycle.args[1][0]!r} depends on itself") from None


def _check_supported(nodes: Sequence[SourceNode], path: Any) -> None:
    missing = sorted({node.kind for node in nodes} - {*CONVERTERS, *PLACEHOLDERS})
    if quantised := [kind for kind in missing if kind.startswith(QUANTISED_PREFIXES)]:
        raise UnsupportedError(
            f"{path} uses TensorFlow 1's quantised ops with min and max tensors ({', '.join(quantised)}); "
            "load the float graph that it was made from, and run `fusewright quantize` on that"
        )
    if any(kind in VARIABLES for kind in missing):
        raise UnsupportedError(f"{path} has variables; freeze them into constants, or choose results with outputs=")
    if missing:
        raise UnsupportedError(f"{path} uses TensorFlow ops that are not supported: {', '.join(missing)}")


def _inputs(placeholders: Sequence[SourceNode], shapes: Shapes, version: int) -> list[Value]:
    declared: dict[str, Shape] = {}
    dtypes = {}
    for node in placeholders:
        with converting(node.kind, node.name):
            shape, dtypes[node.name] = node.attribute("shape", None), node.attribute("dtype")
            if not isinstance(dtypes[node.name], np.dtype) or not (
                shape is None or node.fields["shape"].HasField("shape")
            ):
                raise GraphError("its dtype or its shape is an attribute of another kind")
            given = shapes.get(node.name) if isinstance(shapes, Mapping) else None
            if given is not None and (shape is None or (shape == () and version < SCALAR_SHAPES_SINCE)):
                shape = (-1,) * len(given)
        if shape is None:
            raise Error(f"the file gives no shape for the input {node.name!r}; pass one in shapes=")
        declared[node.name] = tuple(unknown(f"{node.name}[{axis}]") if n < 0 else n for axis, n in enumerate(shape))
    sizes = sizes_fixed_by(shapes, declared)
    return [
        ops.input(name, [substitute(size, sizes) for size in shape], dtypes[name]) for name, shape in declared.items()
    ]
