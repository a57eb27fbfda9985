"""What a converter is given: one node of the file, with its attributes decoded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import onnx
from onnx import AttributeProto

from fusewright.errors import GraphError, UnsupportedError
from fusewright.frontends.onnx_import.tensors import dtype_of
from fusewright.ir import Array, Dimension, DType, Value

if TYPE_CHECKING:
    from fusewright.frontends.onnx_import.scope import Scope

REQUIRED: Any = object()


def domain_of(proto: Any) -> str:
    """The default domain has two spellings."""
    return "" if proto.domain == "ai.onnx" else proto.domain


def label_of(proto: onnx.NodeProto) -> str:
    """A node's name, or else that of its first result."""
    name: str | bytes = proto.name or next(filter(None, proto.output), proto.op_type)
    return name.decode(errors="replace") if isinstance(name, bytes) else name  # Some exporters write no UTF-8.


@dataclass(frozen=True)
class Fork:
    """A converter's answer when a boolean decides at run time which of two other converters applies."""

    condition: Value
    then: Callable[..., Any]
    otherwise: Callable[..., Any]


class OnnxNode:
    """`opset` is the version of the node's own domain that the model imports."""

    def __init__(self, proto: onnx.NodeProto, inputs: Sequence[Value | None], scope: Scope) -> None:
        self.proto, self.inputs, self.scope = proto, list(inputs), scope
        self.op_type, self.domain, self.output_count = proto.op_type, domain_of(proto), len(proto.output)
        self.opset = scope.opsets.get(self.domain, 1)
        self.attributes = {attribute.name: attribute for attribute in proto.attribute}

    def wants(self, position: int) -> bool:
        """Whether the node asks for this output."""
        return position < self.output_count and bool(self.proto.output[position])

    def attribute(self, name: str, default: Any = REQUIRED) -> Any:
        """A number, a string, an array, a `GraphProto`, or a tuple of these. Without a default it is required."""
        if name not in self.attributes:
            if default is REQUIRED:
                raise GraphError(f"the attribute {name!r} is missing")
            return default
        value = onnx.helper.get_attribute_value(self.attributes[name])
        return tuple(map(self._decoded, value)) if isinstance(value, list) else self._decoded(value)

    def _decoded(self, item: Any) -> Any:
        if isinstance(item, (onnx.TensorProto, onnx.SparseTensorProto)):
            return self.scope.tensors.array(item)
        return item.decode() if isinstance(item, bytes) else item

    def choice(self, name: str, *allowed: str) -> str:
        """A string attribute that must be one of `allowed`, of which the first is the default."""
        if (given := self.attribute(name, allowed[0])) not in allowed:
            raise GraphError(f"the attribute {name!r} is {given!r}, but must be one of {list(allowed)}")
        return given

    def dtype(self, name: str, default: Any = REQUIRED) -> DType:
        """An attribute that names an element type."""
        if name in self.attributes and self.attributes[name].type == AttributeProto.STRING:
            return dtype_of(onnx.TensorProto.DataType.Value(self.attribute(name)))
        code = self.attribute(name, REQUIRED if default is REQUIRED else 0)
        return dtype_of(code) if code or default is REQUIRED else default

    def known(self, value: Value | None) -> Array | None:
        """The content of a constant, or of a small tensor that follows from constants. Otherwise None."""
        return None if value is None else self.scope.shapes.constant(value)

    def constant(self, value: Value, role: str) -> Array:
        """Like `known`, for an input that cannot be left until run time."""
        if (array := self.known(value)) is None:
            raise UnsupportedError(f"{role} must be known before the model runs")
        return array

    def sizes(self, value: Value, *, signed: bool = False) -> list[Dimension]:
        """The elements of an integer tensor as sizes. Those that depend on data go through `ops.as_size`."""
        return self.scope.shapes.sizes(value, signed)

    def size(self, value: Value, *, signed: bool = False) -> Dimension:
        """Like `sizes`, for a tensor of one element."""
        if value.size != 1:
            raise GraphError(f"expected one number, got {value.type}")
        return self.sizes(value, signed=signed)[0]
