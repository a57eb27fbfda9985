"""A model's inputs, outputs and metadata, as ONNX Runtime describes them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fusewright.ir import STRING, OptionalType, SequenceType, TensorType, Type, unknown
from fusewright.ir.dimensions import as_symbol
from fusewright.targets.model import Model

ELEMENT_NAMES = {"float32": "float", "float64": "double", STRING.name: "string"}


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. In its shape, a string is a size's name and None is a size without one."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    custom_metadata_map: dict[str, str]
    version: int
    description: str
    domain: str
    graph_description: str
    graph_name: str
    producer_name: str

    @classmethod
    def of(cls, model: Model) -> ModelMetadata:
        fields = model.metadata.get("onnx", {})
        texts = ("doc_string", "domain", "graph_doc_string", "graph_name", "producer_name")
        entries, version = dict(fields.get("metadata_props", {})), fields.get("model_version", 0)
        return cls(entries, version, *(fields.get(name, "") for name in texts))


def describe(model: Model, types: Mapping[str, Type]) -> list[NodeArg]:
    """A size that the compiler could fix is a number. Any other is called what the file calls it."""
    ports = []
    for name, type in types.items():
        declared = model.metadata.get("onnx", {}).get("declared_shapes", {}).get(name, ())
        sizes = type.shape if isinstance(type, TensorType) else [unknown() for _ in declared]
        shape: list[int | str | None] = []
        for size, stated in zip(sizes, declared if len(declared) == len(sizes) else [None] * len(sizes), strict=True):
            own = symbol.name if (symbol := as_symbol(size)) and symbol.named else None
            shape.append(size if isinstance(size, int) else own if stated is None else stated)
        ports.append(NodeArg(name, type_name(type), shape))
    return ports


def type_name(type: Type) -> str:
    if isinstance(type, TensorType):
        return f"tensor({ELEMENT_NAMES.get(type.dtype.name, type.dtype.name.replace('_', ''))})"
    if isinstance(type, OptionalType):
        return f"optional({type_name(type.element)})"
    if isinstance(type, SequenceType):
        return f"seq({type_name(type.element or TensorType(type.dtype or np.float32, ()))})"
    from fusewright.frontends.onnx_import import tensors  # It imports onnx, which a cached model does not need.

    return tensors.type_name(tensors.type_proto(type))
