"""What the ONNX standard says of each op."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import onnx
from onnx.defs import OpSchema

from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.node import OnnxNode


@lru_cache(maxsize=4096)
def schema_of(domain: str, op_type: str, opset: int) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def has_function(schema: Any) -> bool:
    return schema.has_function or schema.has_context_dependent_function


@dataclass(frozen=True)
class Signature:
    """The part of a schema that nodes are checked against, kept because a schema is slow to read."""

    required_inputs: dict[int, str]
    most_inputs: int
    attribute_types: dict[str, int]


@lru_cache(maxsize=4096)
def _signature(schema: Any) -> Signature:
    optional = OpSchema.FormalParameterOption.Optional
    formals = enumerate(schema.inputs[: schema.min_input])
    required = {position: formal.name for position, formal in formals if formal.option != optional}
    return Signature(required, schema.max_input, {name: item.type.value for name, item in schema.attributes.items()})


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
            if not name.startswith("__"):  # ONNX leaves such names to tools.
                raise GraphError(f"it has no attribute {name!r} in opset {node.opset}")
        elif attribute.type != (expected := signature.attribute_types[name]):
            kind = onnx.AttributeProto.AttributeType.Name
            raise GraphError(f"the attribute {name!r} must be {kind(expected)}, not {kind(attribute.type)}")
