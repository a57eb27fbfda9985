"""A whole model: its opset, its interface and its metadata."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx

from fusewright.errors import Error, GraphError, UnsupportedError
from fusewright.frontends.onnx_blocks import with_activation_bits_listed
from fusewright.frontends.onnx_export.protos import Functions, Layout, Store
from fusewright.frontends.onnx_export.schemas import NEWEST_OPSET, OLDEST_OPSET, element_type
from fusewright.frontends.onnx_export.steps import Unspellable
from fusewright.frontends.onnx_export.writer import Writer
from fusewright.frontends.onnx_import.structure import every_node, function_key
from fusewright.frontends.onnx_state import with_state_listed
from fusewright.ir import Array, Graph, TensorType, Type
from fusewright.ir.dimensions import symbols_of
from fusewright.version import __version__

DEFAULT_OPSET = 21
"""For a graph that came from no ONNX file."""

DTYPES_SINCE = {17: 9, 21: 10, 23: 11, 24: 12, 25: 13, 27: 14}
"""The version of the format that brought each code of a dtype, and those after it."""

KEPT_FIELDS = ("producer_name", "producer_version", "domain", "model_version", "doc_string")


class Draft:
    """A model that lacks only the data of its initializers."""

    def __init__(self, graph: Graph, opset: int | None) -> None:
        if not isinstance(graph, Graph):
            raise Error(f"only a Graph can be saved, not {type(graph).__name__}; get one from `load`")
        source = graph.metadata.get("onnx", {})
        self.proto, self.arrays = _in_first_opset(graph, _candidates(opset, source.get("opsets", {}).get("")))
        _describe(self.proto, graph, source)
        kept = (
            source.get("ir_version", 0) if opset is None else 0
        )  # An older opset is asked for to suit an older runtime.
        self.proto.ir_version = _ir_version(self.proto, self.arrays.values(), kept)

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
    places = {name: place for place, name in enumerate(graph.metadata.get("onnx", {}).get("input_order", ()))}
    ordered = sorted(graph.inputs, key=lambda value: places.get(value.name, len(places)))
    inputs = {value.name: writer.parameter(value.type) for value in ordered}
    fixed = {wire: name for name, wire in inputs.items()}
    for name, wire in zip(
        graph.outputs, writer.write(graph, [inputs[value.name] for value in graph.inputs]), strict=True
    ):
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
    ours = {"producer_name": "fusewright", "producer_version": __version__}
    for field in KEPT_FIELDS:
        if item := (source or ours).get(field):
            setattr(proto, field, item)
    if source.get("graph_doc_string"):
        proto.graph.doc_string = source["graph_doc_string"]
    entries = with_state_listed(source.get("metadata_props", {}), graph)
    onnx.helper.set_model_props(proto, with_activation_bits_listed(entries, graph))
    types = {value.name: value.type for value in graph.inputs}
    for port in proto.graph.input:
        _name_dimensions(port, types[port.name], ())
    declared = source.get("declared_shapes", {}) if graph.input_symbols or graph.sizes else {}
    for port, value in zip(proto.graph.output, graph.outputs.values(), strict=True):
        _name_dimensions(port, value.type, declared.get(port.name) or ())
    _add_imports(proto, source)


def _ir_version(proto: onnx.ModelProto, arrays: Iterable[Array], original: int) -> int:
    """The source's version of the format, or the first that has all that the model uses."""
    codes = {port.type.tensor_type.elem_type for port in proto.graph.input}
    codes |= {element_type(array.dtype) for array in arrays}
    for_dtypes = (since for first_code, since in DTYPES_SINCE.items() if max(codes, default=0) >= first_code)
    for_opsets = onnx.helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True)
    # Version 4 frees initializers from being inputs, and version 8 has functions.
    return max(min(original, onnx.IR_VERSION), for_opsets, 8 if proto.functions else 4, *for_dtypes)


def _name_dimensions(port: onnx.ValueInfoProto, type: Type, declared: tuple[int | str | None, ...]) -> None:
    """Each size gets the name that the source gave it, or else its own if it is made of named ones."""
    if not isinstance(type, TensorType):
        return
    names = declared if len(declared) == len(type.shape) else (None,) * len(type.shape)
    for dimension, size, name in zip(port.type.tensor_type.shape.dim, type.shape, names, strict=True):
        if isinstance(name, str) and name not in ("", "?"):
            dimension.dim_param = name
        elif not isinstance(size, int) and all(symbol.named for symbol in symbols_of(size)):
            dimension.dim_param = str(size)


def _add_imports(proto: onnx.ModelProto, source: Mapping[str, Any]) -> None:
    """The domains that are in use, and those of the source's functions that opaque nodes still call."""
    theirs = {(item.domain, item.name, item.overload): item for item in source.get("functions", ())}
    ours = [node for function in proto.functions for node in function.node]
    called = dict.fromkeys(map(function_key, every_node([*proto.graph.node, *ours], theirs)))
    proto.functions.extend(theirs[key] for key in called if key in theirs)
    versions = {item.domain: item.version for function in proto.functions for item in function.opset_import}
    for domain in sorted({domain for domain, _, _ in called} - {""}):
        proto.opset_import.add(domain=domain, version=(versions | source.get("opsets", {})).get(domain, 1))
