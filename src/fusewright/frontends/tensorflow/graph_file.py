"""A GraphDef file as nodes with plain attributes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from fusewright.errors import Error, UnsupportedError
from fusewright.frontends.tensorflow_common.operators import SourceOperator, optional_module
from fusewright.ir import Array, DType, TensorType

Message = Any
"""A protobuf message, whose class comes from an optional package."""
LARGEST_REPEAT = 2**26
TYPES: dict[int, tuple[DTypeLike, str]] = {
    1: (np.float32, "float_val"),
    2: (np.float64, "double_val"),
    3: (np.int32, "int_val"),
    4: (np.uint8, "int_val"),
    5: (np.int16, "int_val"),
    6: (np.int8, "int_val"),
    9: (np.int64, "int64_val"),
    10: (np.bool_, "bool_val"),
    14: (ml_dtypes.bfloat16, "half_val"),
    17: (np.uint16, "int_val"),
    19: (np.float16, "half_val"),
    22: (np.uint32, "uint32_val"),
    23: (np.uint64, "uint64_val"),
}
"""For each DataType: its dtype, and the field of a TensorProto that lists its elements."""

Port = tuple[str, int]
"""A node's name, and the index of one of its outputs."""


def port(reference: str) -> Port:
    name, colon, index = reference.rpartition(":")
    return (name, int(index)) if colon and index.isdecimal() else (reference, 0)


@dataclass(eq=False)
class SourceNode(SourceOperator):
    inputs: list[Port]
    controls: list[str]


@dataclass(eq=False)
class Attributes(Mapping[str, object]):
    """Decodes each when it is read. Types are dtypes, tensors are arrays, and a shape of unknown rank is None."""

    fields: Mapping[str, Message]

    def __getitem__(self, name: str) -> object:
        if name not in self.fields:  # A protobuf map would make the entry.
            raise KeyError(name)
        kind = self.fields[name].WhichOneof("value")
        item = getattr(self.fields[name], kind)
        if kind == "list":
            return (*item.i, *item.f, *item.s, *item.b)
        return DECODERS[kind](item) if kind in DECODERS else item

    def __iter__(self) -> Iterator[str]:
        """Names that start with an underscore are notes that TensorFlow's own tools leave."""
        return iter(sorted(name for name in self.fields if not name.startswith("_")))

    def __len__(self) -> int:
        return len(list(iter(self)))


def _dtype(code: int) -> DType:
    if code not in TYPES:
        raise UnsupportedError(f"TensorFlow's data type number {code} is not supported")
    return np.dtype(TYPES[code][0])


def _shape(shape: Message) -> list[int] | None:
    return None if shape.unknown_rank else [axis.size for axis in shape.dim]


def _array(tensor: Message) -> Array:
    dtype, shape, content = _dtype(tensor.dtype), _shape(tensor.tensor_shape) or [], tensor.tensor_content
    TensorType(dtype, shape)  # Refuses negative and enormous sizes.
    if content:
        return np.frombuffer(content, dtype).reshape(shape)
    field = TYPES[tensor.dtype][1]
    listed = np.array(list(getattr(tensor, field)) or [0], np.uint16 if field == "half_val" else dtype).view(dtype)
    if listed.size == 1:
        return np.broadcast_to(listed.reshape(()), shape)
    if math.prod(shape) - listed.size > LARGEST_REPEAT:
        raise UnsupportedError(f"a constant may repeat its last element at most {LARGEST_REPEAT} times")
    return np.pad(listed, (0, math.prod(shape) - listed.size), "edge").reshape(shape)  # The last element repeats.


DECODERS: dict[str, Callable[[Message], object]] = {
    "s": bytes.decode,
    "type": _dtype,
    "tensor": _array,
    "shape": _shape,
}


def _source_node(node: Message) -> SourceNode:
    inputs = [port(item) for item in node.input if not item.startswith("^")]
    controls = [item[1:] for item in node.input if item.startswith("^")]
    return SourceNode(node.name, node.op, Attributes(node.attr), inputs, controls)


def parse(path: Path) -> tuple[dict[str, SourceNode], int]:
    """The nodes by name, and the version of the program that wrote them."""
    proto = optional_module("tensorboard.compat.proto.graph_pb2", "tensorflow").GraphDef()
    from google.protobuf import message, text_format

    try:
        if path.suffix.lower() == ".pbtxt":
            text_format.Parse(path.read_text("utf-8"), proto, allow_unknown_field=True)
        else:
            proto.ParseFromString(path.read_bytes())
    except OSError as problem:
        raise Error(f"cannot read {path}: {problem.strerror}") from None
    except (message.DecodeError, text_format.ParseError, UnicodeDecodeError, RecursionError) as problem:
        raise Error(f"{path} is damaged, or is not a frozen TensorFlow graph: {str(problem)[:200]}") from None
    nodes = {node.name: _source_node(node) for node in proto.node}
    if not nodes or len(nodes) < len(proto.node):
        reason = "two nodes share a name" if nodes else "it has no nodes"
        raise Error(f"{path} is not a frozen TensorFlow graph: {reason}")
    return nodes, proto.versions.producer
