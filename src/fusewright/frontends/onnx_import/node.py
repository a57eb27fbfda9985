"""What a converter is given, which is one node of the file, and what it may answer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import AttributeProto, NodeProto

from fusewright.errors import GraphError, UnsupportedError
from fusewright.frontends.onnx_import.scope import Scope
from fusewright.frontends.onnx_import.structure import domain_of
from fusewright.frontends.onnx_import.tensors import dtype_of
from fusewright.ir import Array, Dimension, DType, Value

REQUIRED = object()
Item = TypeVar("Item")


@dataclass(frozen=True)
class Branch:
    """A converter's answer when a boolean decides at run time which of two other converters applies."""

    condition: Value
    then: Converter
    otherwise: Converter


@dataclass(frozen=True)
class FunctionCall:
    """A converter's answer when other nodes stand for this one. `outputs` names their results, by position."""

    scope: Scope
    nodes: Sequence[NodeProto]
    outputs: Mapping[int, str]


Converted: TypeAlias = Value | Sequence[Value | None] | Branch | FunctionCall
Converter: TypeAlias = Callable[..., Converted]


class OnnxNode:
    """One node. `opset` is the version of its own domain that the model imports.

    `attribute` reads an attribute of any type, and the methods that are named after a type check it too. The node
    notes which were asked for, and the reader refuses it if another is set. So none can be overlooked.
    """

    def __init__(self, proto: NodeProto, inputs: Sequence[Value | None], scope: Scope) -> None:
        self.proto, self.inputs, self.scope = proto, list(inputs), scope
        self.op_type, self.domain, self.output_count = proto.op_type, domain_of(proto), len(proto.output)
        self.opset = scope.opsets.get(self.domain, 1)
        self.attributes = {attribute.name: attribute for attribute in proto.attribute}
        self.unread = set(self.attributes)

    def wants(self, position: int) -> bool:
        """Whether the node asks for this output."""
        return position < self.output_count and bool(self.proto.output[position])

    def has(self, name: str) -> bool:
        return name in self.attributes

    def ignore(self, *names: str) -> None:
        """State that these attributes make no difference to this node's results."""
        self.unread.difference_update(names)

    def refuse(self, **options: object) -> None:
        """Fail if any of these inputs is present, or any of these attributes' values is true."""
        for name, option in options.items():
            if option:
                raise UnsupportedError(f"{name} is not supported")

    def attribute(self, name: str, default: object = REQUIRED) -> Any:
        """A number, a string, an array, a `GraphProto`, or a tuple of these. Without a default it is required."""
        if name not in self.attributes:
            if default is REQUIRED:
                raise GraphError(f"the attribute {name!r} is missing")
            return default
        self.unread.discard(name)
        value = onnx.helper.get_attribute_value(self.attributes[name])
        return tuple(map(self._decoded, value)) if isinstance(value, list) else self._decoded(value)

    def _decoded(self, item: object) -> object:
        if isinstance(item, (onnx.TensorProto, onnx.SparseTensorProto)):
            return self.scope.tensors.array(item)
        return item.decode() if isinstance(item, bytes) else item

    def _typed(self, name: str, default: Item | None, *types: int) -> Item:
        if self.has(name) and (actual := self.attributes[name].type) not in types:
            expected, found = map(AttributeProto.AttributeType.Name, (types[0], actual))
            raise GraphError(f"the attribute {name!r} must be {expected}, not {found}")
        return self.attribute(name, REQUIRED if default is None else default)

    def integer(self, name: str, default: int | None = None) -> int:
        return self._typed(name, default, AttributeProto.INT)

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self.integer(name, default))

    def number(self, name: str, default: float | None = None) -> float:
        return self._typed(name, default, AttributeProto.FLOAT, AttributeProto.INT)

    def text(self, name: str, default: str | None = None) -> str:
        return self._typed(name, default, AttributeProto.STRING)

    def integers(self, name: str, default: Sequence[int] | None = None) -> tuple[int, ...]:
        return tuple(self._typed(name, default, AttributeProto.INTS))

    def numbers(self, name: str, default: Sequence[float] | None = None) -> tuple[float, ...]:
        return tuple(self._typed(name, default, AttributeProto.FLOATS))

    def texts(self, name: str, default: Sequence[str] | None = None) -> tuple[str, ...]:
        return tuple(self._typed(name, default, AttributeProto.STRINGS))

    def array(self, name: str) -> Array:
        return self._typed(name, None, AttributeProto.TENSOR, AttributeProto.SPARSE_TENSOR)

    def graph(self, name: str) -> onnx.GraphProto:
        return self._typed(name, None, AttributeProto.GRAPH)

    def choice(self, name: str, *allowed: str) -> str:
        """A string attribute that must be one of `allowed`, of which the first is the default."""
        if (given := self.text(name, allowed[0])) not in allowed:
            raise GraphError(f"the attribute {name!r} is {given!r}, but must be one of {list(allowed)}")
        return given

    def dtype(self, name: str, default: DTypeLike | None = None) -> DType:
        """An attribute that names an element type."""
        if self.has(name) and self.attributes[name].type == AttributeProto.STRING:
            return dtype_of(onnx.TensorProto.DataType.Value(self.text(name)))
        return dtype_of(self.integer(name)) if default is None or self.integer(name, 0) else np.dtype(default)

    def known(self, value: Value | None) -> Array | None:
        """The array of a constant, or of a small tensor that follows from constants. Otherwise None."""
        return None if value is None else self.scope.shapes.constant(value)

    def sizes(self, value: Value, *, signed: bool = False) -> list[Dimension]:
        """The elements of an integer tensor as sizes. Those that depend on data go through `ops.as_size`."""
        return self.scope.shapes.sizes(value, signed)

    def size(self, value: Value, *, signed: bool = False) -> Dimension:
        """Like `sizes`, for a tensor of one element."""
        if value.size != 1:
            raise GraphError(f"expected one number, got {value.type}")
        return self.sizes(value, signed=signed)[0]
