"""From TensorFlow's nodes to a graph, through a table of converters."""

from __future__ import annotations

import graphlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from fusewright import ops
from fusewright.errors import Error, GraphError, UnsupportedError
from fusewright.frontends.selection import Shapes, check_outputs, sizes_fixed_by
from fusewright.frontends.shape_arithmetic import ShapeEvaluator
from fusewright.frontends.tensorflow.conditions import settle_conditions
from fusewright.frontends.tensorflow.dropout import DropoutFinder
from fusewright.frontends.tensorflow.graph_file import Port, SourceNode, parse, port
from fusewright.frontends.tensorflow_common import SHARED
from fusewright.frontends.tensorflow_common.operators import MALFORMED, Converters, Results, converting, listed
from fusewright.ir import Array, Graph, Shape, Value, unknown
from fusewright.ir.dimensions import substitute
from fusewright.ir.requirements import collecting

CONVERTERS: Converters[Callable[..., Results]] = Converters(SHARED)
WITHOUT_EFFECT = {
    *("N", "use_cudnn_on_gpu", "grad_a", "grad_b", "grad_x", "grad_y", "message", "debug_name", "validate_indices"),
    *("sorted", "incompatible_shape_error", "exponential_avg_factor"),
}
"""Attributes that count operands, are hints, ask for a check or an order that holds anyway, or concern training."""
PLACEHOLDERS = ("Placeholder", "PlaceholderV2", "PlaceholderWithDefault")
NO_RESULTS = (*PLACEHOLDERS, "Const", "NoOp", "Assert")
VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
QUANTISED_PREFIXES = ("Quantize", "Dequantize", "Requantiz")
SCALAR_SHAPES_SINCE = 22
"""Before this version, an empty shape on a placeholder meant an unknown one."""


@CONVERTERS("Const")
def _constant(node: SourceNode) -> Value:
    array = node.option("value")
    is_filled = array.size > 1 and not any(array.strides)
    return ops.full(array.shape, array.flat[0], array.dtype) if is_filled else ops.constant(array)


@CONVERTERS("Identity", "IdentityN", "Snapshot", "StopGradient", "PreventGradient", "CheckNumerics")
def _identity(_: SourceNode, *operands: Value) -> Results:
    return operands


@CONVERTERS("EnsureShape")
def _ensure_shape(node: SourceNode, x: Value) -> Value:
    if (stated := node.option("shape", None)) is None:
        return x
    return ops.assume_shape(x, shape=[own if size < 0 else size for own, size in zip(x.shape, stated, strict=True)])


def list_nodes(path: Path) -> list[tuple[str, str, dict[str, object]]]:
    """The name, the kind and the plain attributes of each node of the file."""

    def attributes(node: SourceNode) -> dict[str, object]:
        found = {}
        for name in set(node.options) - {"value"}:
            with suppress(Error, *MALFORMED):
                found[name] = node.options[name]
        return dict(sorted(found.items()))

    return [(node.name, node.kind, attributes(node)) for node in parse(Path(path))[0].values()]


def read(path: Path, shapes: Shapes | None, outputs: Sequence[str] | None) -> Graph:
    """The graph of a .pb or .pbtxt file. By default its outputs are the nodes that nothing reads."""
    nodes, version = parse(path)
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
    with collecting() as requirements:
        for node in order:
            with converting(node.kind, node.name):
                operands = [_look_up(values, item) for item in node.inputs]
                if node.kind not in PLACEHOLDERS:
                    values |= _converted(node, operands)
                elif operands and (default := ShapeEvaluator().constant(operands[0])) is not None:
                    defaults[node.name] = default
    results = {name: _look_up(values, port(name)) for name in outputs}
    return Graph(inputs, results, name=path.stem, defaults=defaults, requirements=requirements)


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


def _converted(node: SourceNode, operands: Sequence[Value]) -> dict[Port, Value]:
    results = listed(CONVERTERS[node.kind](node, *operands))
    dtypes = {value.dtype for value in (*operands, *results)}
    # Most attributes that hold a dtype only repeat that of an operand or a result.
    for name in set(node.options) - node.options_read - WITHOUT_EFFECT:
        if isinstance(node.options[name], np.dtype) and node.option(name) not in dtypes:
            raise UnsupportedError(f"the option {name} = {node.option(name)} is not supported")
    node.refuse_unread_options(WITHOUT_EFFECT)
    for index, value in enumerate(results):
        value.name = value.name or (f"{node.name}:{index}" if index else node.name)
    return {(node.name, index): value for index, value in enumerate(results)}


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


def _check_supported(nodes: Sequence[SourceNode], path: Path) -> None:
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
            shape, dtypes[node.name] = node.option("shape", None), node.option("dtype")
            if not isinstance(dtypes[node.name], np.dtype) or not isinstance(shape, list | None):
                raise GraphError("its dtype or its shape is an attribute of another kind")
            given = shapes.get(node.name) if isinstance(shapes, Mapping) else None
            if given is not None and (shape is None or (shape == [] and version < SCALAR_SHAPES_SINCE)):
                shape = (-1,) * len(given)
        if shape is None:
            raise Error(f"the file gives no shape for the input {node.name!r}; pass one in shapes=")
        declared[node.name] = tuple(unknown(f"{node.name}[{axis}]") if n < 0 else n for axis, n in enumerate(shape))
    sizes = sizes_fixed_by(shapes, declared)
    return [
        ops.input(name, [substitute(size, sizes) for size in shape], dtypes[name]) for name, shape in declared.items()
    ]
