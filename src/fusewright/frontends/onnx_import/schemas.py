"""What the ONNX standard says of each op, and the checks that nothing in a node goes unheeded."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import cast

import onnx
from onnx.defs import OpSchema

from fusewright.errors import GraphError, UnsupportedError
from fusewright.frontends.onnx_import.node import Converter, OnnxNode


@lru_cache(maxsize=4096)
def schema_of(domain: str, op_type: str, opset: int) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def has_function(schema: OpSchema) -> bool:
    return schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Signature:
    """The part of a schema that nodes are checked against, kept because a schema is slow to read."""

    required_inputs: dict[int, str]
    most_inputs: int
    attribute_types: dict[str, int]


@lru_cache(maxsize=4096)
def _signature(schema: OpSchema) -> Signature:
    optional = OpSchema.FormalParameterOption.Optional
    formals = enumerate(schema.inputs[: schema.min_input])
    required = {position: formal.name for position, formal in formals if formal.option != optional}
    types = {name: int(cast(int, item.type)) for name, item in schema.attributes.items()}
    return Signature(required, schema.max_input, types)


def check_signature(node: OnnxNode) -> None:
    if (schema := schema_of(node.domain, node.op_type, node.opset)) is None:
        return
    signature = _signature(schema)
    if any(node.inputs[signature.most_inputs :]):
        raise GraphError(f"it has {len(node.inputs)} inputs, but takes at most {signature.most_inputs}")
    for position, name in signature.required_inputs.items():
        if position >= len(node.inputs) or node.inputs[position] is None:
            raise GraphError(f"the input {name} is missing")
    for name, attribute in node.attributes.items():
        if name not in signature.attribute_types:
            if not _is_annotation(name):
                raise GraphError(f"it has no attribute {name!r} in opset {node.opset}")
        elif attribute.type != (expected := signature.attribute_types[name]):
            kind = onnx.AttributeProto.AttributeType.Name
            raise GraphError(f"the attribute {name!r} must be {kind(expected)}, not {kind(attribute.type)}")


def _is_annotation(name: str) -> bool:
    """ONNX leaves names that start with two underscores to tools. The other is a hint about memory in old opsets."""
    return name.startswith("__") or name == "consumed_inputs"


@cache
def _most_inputs(converter: Converter) -> int | None:
    kinds = [parameter.kind for parameter in inspect.signature(converter).parameters.values()]
    return (
        None if inspect.Parameter.VAR_POSITIONAL in kinds else kinds.count(inspect.Parameter.POSITIONAL_OR_KEYWORD) - 1
    )


def check_inputs_taken(converter: Converter, count: int) -> None:
    if (most := _most_inputs(converter)) is not None and count > most:
        raise UnsupportedError(f"its input number {count} is not supported")


def check_attributes_read(node: OnnxNode) -> None:
    """Refuse an attribute that the converter did not ask for, unless it has the standard's default value."""
    for name in sorted(node.unread):
        schema, value_of = schema_of(node.domain, node.op_type, node.opset), onnx.helper.get_attribute_value
        formal = schema.attributes.get(name) if schema else None
        is_default = formal is not None and value_of(formal.default_value) == value_of(node.attributes[name])
        if not is_default and not _is_annotation(name):
            raise UnsupportedError(f"the attribute {name!r} is not supported")
