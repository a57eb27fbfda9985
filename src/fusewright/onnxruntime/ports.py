"""A model's inputs, outputs and metadata, as ONNX Runtime describes them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fusewright.ir import STRING, OptionalType, SequenceType, TensorType, Type
from fusewright.ir.dimensions import as_symbol
from fusewright.targets.model import Model

Sizes = list[int]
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


def describe(model: Model, types: Mapping[str, Type], inferred: Callable[[], Mapping[str, Sizes]]) -> list[NodeArg]:
    """A size is called what the file calls it, unless the compiler and ONNX's inference both find it fixed."""
    ports = []
    for name, type in types.items():
        declared = model.metadata.get("onnx", {}).get("declared_shapes", {}).get(name)
        sizes = type.shape if isinstance(type, TensorType) else ()
        shape = [None] * len(sizes) if declared is None else list(declared)
        for axis, size in enumerate(sizes if len(sizes) == len(shape) else ()):
            if not isinstance(size, int):
                own = symbol.name if (symbol := as_symbol(size)) and symbol.named else None
                shape[axis] = own if shape[axis] is None else shape[axis]
            elif name in model.inputs or not isinstance(shape[axis], str) or inferred()[name][axis:][:1] == [size]:
                shape[axis] = size
        ports.append(NodeArg(name, type_name(type), shape))
    return ports


def inferred_sizes(source: str | bytes, fixed: Mapping[str, int]) -> dict[str, Sizes]:
    """By output, the sizes that ONNX's own shape inference finds, with the named sizes of inputs `fixed`."""
    import onnx  # A cached model seldom needs it.

    from fusewright.frontends.onnx_import.files import parse

    model, _ = parse(Path(source) if isinstance(source, str) else source)
    for size in (size for port in model.graph.input for size in port.type.tensor_type.shape.dim):
        if size.dim_param in fixed:
            size.dim_value = fixed[size.dim_param]
    with suppress(onnx.shape_inference.InferenceError):
        model = onnx.shape_inference.infer_shapes(model)
    return {port.name: [size.dim_value for size in port.type.tensor_type.shape.dim] for port in model.graph.output}


def type_name(type: Type) -> str:
    if isinstance(type, TensorType):
        return f"tensor({ELEMENT_NAMES.get(type.dtype.name, type.dtype.name.replace('_', ''))})"
    if isinstance(type, OptionalType):
        return f"optional({type_name(type.element)})"
    if isinstance(type, SequenceType):
        return f"seq({type_name(type.element or TensorType(type.dtype or np.float32, ()))})"
    from fusewright.frontends.onnx_import import tensors  # It imports onnx, which a cached model does not need.

    return tensors.type_name(tensors.type_proto(type))
