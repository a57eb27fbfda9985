"""Each numeric op of ai.onnx.ml is one composite, which remembers its ONNX node so as to be saved as that again."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike
from onnx import AttributeProto

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.ir import STRING, Array, Op, Value, composite


def classical(definition: Callable[..., Value | Sequence[Value]]) -> Op:
    """Like `composite`, with a further attribute `source` that the definition does not see."""
    op = composite(definition)
    op.defaults["source"] = None
    op.defined_as(lambda *inputs, source, **attributes: definition(*inputs, **attributes))
    CLASSICAL_OPS.append(op)
    return op


CLASSICAL_OPS: list[Op] = []


def as_rows(x: Value, dtype: DTypeLike | None = None) -> Value:
    """The input as [rows, features]. A vector is one row."""
    if x.rank not in (1, 2):
        raise GraphError(f"its input must be a row of features or a matrix of rows, not {x.type}")
    x = x if x.rank == 2 else ops.unsqueeze(x, 0)
    return x if dtype is None else ops.as_dtype(x, dtype)


def listed(node: OnnxNode, name: str) -> AttributeProto:
    """A list of any length, whose type the schema has checked. A forest's are too long to pass through Python."""
    node.ignore(name)
    return node.attributes[name]


def floats(node: OnnxNode, name: str, default: Sequence[float] | None = None) -> Array:
    return np.array(listed(node, name).floats if node.has(name) else node.numbers(name, default), np.float32)


def integers(node: OnnxNode, name: str, default: Sequence[int] | None = None) -> Array:
    return np.array(listed(node, name).ints if node.has(name) else node.integers(name, default), np.int64)


def strings(node: OnnxNode, name: str) -> Array:
    return np.array(node.texts(name, ()), STRING)


def shaped(array: Array, name: str, *shape: int) -> Array:
    """The attribute `name` in this shape, in which one size may be -1."""
    known = int(np.prod([size for size in shape if size != -1]))
    if not (known and array.size and array.size % known == 0 if -1 in shape else array.size == known):
        needed = f"a multiple of {known}" if -1 in shape else known
        raise GraphError(f"the attribute {name!r} has {array.size} values, but needs {needed}")
    return array.reshape(shape)
