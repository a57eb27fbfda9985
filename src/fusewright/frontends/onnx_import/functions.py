"""Functions, a model's own and the standard's, are written out where they are called."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto

from fusewright.errors import GraphError, UnsupportedError
from fusewright.frontends.onnx_import.node import FunctionCall, OnnxNode
from fusewright.frontends.onnx_import.schemas import schema_of
from fusewright.frontends.onnx_import.structure import captured_names, domain_of, every_node, function_key
from fusewright.frontends.onnx_import.tensors import type_proto
from fusewright.ir import Value


def call_local_function(node: OnnxNode, *inputs: Value | None) -> FunctionCall:
    function = node.scope.functions[function_key(node.proto)]
    return _call(node, function, function.attribute_proto, prefix=f"{node.scope.label(node.proto)}/")


def expand_schema_function(node: OnnxNode, *inputs: Value | None) -> FunctionCall:
    """The node's outputs by the standard's definition of its op."""
    schema: Any = schema_of(node.domain, node.op_type, node.opset)  # ONNX's type stubs lack these methods.
    if schema.has_context_dependent_function:
        version = _nearest(schema.context_dependent_function_opset_versions, node.opset)
        types = [(type_proto(value.type) if value else onnx.TypeProto()).SerializeToString() for value in node.inputs]
        body = schema.get_context_dependent_function_with_opset_version(version, node.proto.SerializeToString(), types)
    else:
        body = schema.get_function_with_opset_version(_nearest(schema.function_opset_versions, node.opset))
    if not body:
        raise UnsupportedError("ONNX does not define it for these inputs and attributes")
    defaults = [item.default_value for item in schema.attributes.values() if item.default_value.type]
    return _call(node, FunctionProto.FromString(body), defaults, origin=node.scope.label(node.proto))


def _nearest(versions: list[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _call(node: OnnxNode, function: FunctionProto, defaults: Iterable[AttributeProto], **naming: str) -> FunctionCall:
    if any(node.inputs[len(function.input) :]):
        raise GraphError(f"it has {len(node.inputs)} inputs, but its function takes {len(function.input)}")
    given = {name: value for name, value in zip(function.input, node.inputs, strict=False) if value}
    attributes = {attribute.name: attribute for attribute in defaults} | node.attributes
    node.ignore(*node.attributes)  # The body says what each means.
    inner = node.scope.child(
        opsets={**node.scope.opsets, **{domain_of(item): item.version for item in function.opset_import}},
        values=ChainMap(given, {name: node.scope.values[name] for name in captured_names(node.proto)}),
        declared=ChainMap({item.name: item.type for item in function.value_info}),
        shapes=node.scope.shapes,
        **naming,
    )
    nodes = _bound(function, attributes, set(function.input) - set(given))
    wanted = {position: name for position, name in enumerate(function.output) if node.wants(position)}
    return FunctionCall(inner, nodes, wanted)


def _bound(function: FunctionProto, attributes: Mapping[str, AttributeProto], absent: set[str]) -> list[NodeProto]:
    """The function's nodes, with the caller's attributes in place of references and no mention of absent inputs."""
    nodes = list(FunctionProto(node=function.node).node)
    for node in list(every_node(nodes, {})):
        node.input[:] = ["" if name in absent else name for name in node.input]
        for attribute in [item for item in node.attribute if item.ref_attr_name]:
            if (name := attribute.name) and attribute.ref_attr_name in attributes:
                attribute.CopyFrom(attributes[attribute.ref_attr_name])
                attribute.name = name
            else:
                node.attribute.remove(attribute)
    return nodes
