"""A whole model: its opset, its interface and its metadata."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from importlib.metadata import version
from typing import Any

import numpy as np
import onnx

from fusewright.errors import Error, GraphError, UnsupportedError
from fusewright.frontends.onnx_export.foreign import nested_nodes
from fusewright.frontends.onnx_export.protos import Functions, Layout, Store
from fusewright.frontends.onnx_export.schemas import NEWEST_OPSET, OLDEST_OPSET
from fusewright.frontends.onnx_export.steps import Unspellable
from fusewright.frontends.onnx_export.writer import Writer
from fusewright.ir import Array, Graph, TensorType, Type
from fusewright.ir.dimensions import symbols_of

DEFAULT_OPSET = 21
"""For a graph that came from no ONNX file."""

KEPT_FIELDS = ("producer_name", "producer_version", "domain", "model_version", "doc_string")


class Draft:
    """A model that lacks only the data of its initializers."""

    def __init__(self, graph: Graph, opset: int | None) -> None:
        if not isinstance(graph, Graph):
            raise Error(f"only a Graph can be saved, not {type(graph).__name__}; get one from `load`")
        source = graph.metadata.get("onnx", {})
        self.proto, self.arrays = _in_first_opset(graph, _candidates(opset, source.get("opsets", {}).get("")))
        _describe(self.proto, graph, source)

    def completed(self, store: Store) -> onnx.ModelProto:
        for name, array in self.arrays.items():
            store(self.proto.graph.initializer.add(name=name), array)
        return self.proto


def _candidates(wanted: int | None, original: int | None) -> range:
    if wanted is None:
        return range(min(max(original or DEFAULT_OPSET, OLDEST_OPSET), NEWEST_OPSET), NEWEST_OPSET + 1)
    if not isinstance(wanted, (int, np.integer)) or not OLDEST_OPSET <= wanted <= NEWEST_OPSET:
        raise Error(f"the opset must be an integer from {OLDEST_OPSET} to {NEWEST_OPSET}, not {wanted!r}")
    return range(wanted, wanted + 1)


def _in_first_opset(graph: Graph, opsets: Iterable[int]) -> tuple[onnx.ModelProto, dict[str, Array]]:
    problems = []
    for opset in opsets:
        try:
            return _in_opset(graph, opset)
        except Unspellable as lack:
            problems.append(f"{lack} in opset {opset}")
    raise UnsupportedError(f"the graph cannot be saved as ONNX: {problems[0]}")


def _in_opset(graph: Graph, opset: int) -> tuple[onnx.ModelProto, dict[str, Array]]:
    writer = Writer(opset)
    writer.body.name = graph.name or "graph"
    inputs = {value.name: writer.parameter(value.type) for value in graph.inputs}
    fixed = {wire: name for name, wire in inputs.items()}
    for name, wire in zip(graph.outputs, writer.write(graph, list(inputs.values())), strict=True):
        if not name or "" in inputs:
            raise GraphError("the graph cannot be saved: ONNX needs a name for each input and output")
        if name in inputs and inputs[name] is not wire:
            raise GraphError(f"the graph cannot be saved: {name!r} names both an input and a different output")
        type = graph.outputs[name].type
        if name not in inputs and (wire in fixed or wire.step is None):
            wire = writer.copy(wire, type)
        fixed[wire] = name
        writer.body.outputs.append((wire, type))
    functions = Functions(opset)
    layout = Layout(writer.body, fixed, functions)
    proto = onnx.ModelProto(opset_import=[{"domain": "", "version": opset}])
    layout.fill(proto.graph, writer.body)
    proto.functions.extend(functions.protos)
    constants = {layout.name(wire): wire.array for wire in layout.constants if wire.array is not None}
    return proto, {**{name: np.asarray(array) for name, array in graph.defaults.items() if name in inputs}, **constants}


def _describe(proto: onnx.ModelProto, graph: Graph, source: Mapping[str, Any]) -> None:
    """Add all that is neither a node nor a constant."""
    ours = {"producer_name": "fusewright", "producer_version": version("fusewright")}
    for field in KEPT_FIELDS:
        if item := (source or ours).get(field):
            setattr(proto, field, item)
    if source.get("graph_doc_string"):
        proto.graph.doc_string = source["graph_doc_string"]
    onnx.helper.set_model_props(proto, source.get("metadata_props", {}))
    for port, value in zip(proto.graph.input, graph.inputs, strict=True):
        _name_dimensions(port, value.type, ())
    declared = source.get("output_shapes", {}) if graph.input_symbols or graph.sizes else {}
    for port, value in zip(proto.graph.output, graph.outputs.values(), strict=True):
        _name_dimensions(port, value.type, declared.get(port.name) or ())
    _add_functions(proto, source.get("functions", ()))
    nodes = nested_nodes([*proto.graph.node, *(node for function in proto.functions for node in function.node)])
    for domain in sorted({node.domain for node in nodes} - {""}):
        proto.opset_import.add(domain=domain, version=source.get("opsets", {}).get(domain, 1))
    # Version 4 frees initializers from being inputs, and version 8 has functions.
    least = onnx.helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True)
    kept = source.get("ir_version", 0) if source.get("opsets", {}).get("", 0) <= proto.opset_import[0].version else 0
    proto.ir_version = max(least, kept, 8 if proto.functions else 4)


def _name_dimensions(port: onnx.ValueInfoProto, type: Type, declared: tuple[Any, ...]) -> None:
    """Each size gets the name that the source gave it, or else its own if it is made of named ones."""
    if not isinstance(type, TensorType):
        return
    names = declared if len(declared) == len(type.shape) else (None,) * len(type.shape)
    for dimension, size, name in zip(port.type.tensor_type.shape.dim, type.shape, names, strict=True):
        if isinstance(name, str) and name not in ("", "?"):
            dimension.dim_param = name
        elif not isinstance(size, int) and all(symbol.named for symbol in symbols_of(size)):
            dimension.dim_param = str(size)


def _add_functions(proto: onnx.ModelProto, available: Iterable[onnx.FunctionProto]) -> None:
    """Those of the source's functions that opaque nodes still call."""
    unused = {(function.domain, function.name, function.overload): function for function in available}
    pending = list(nested_nodes(proto.graph.node)) if unused else []
    while pending:
        node = pending.pop()
        if (function := unused.pop((node.domain, node.op_type, node.overload), None)) is not None:
            proto.functions.append(function)
            pending.extend(nested_nodes(function.node))
