"""Optional values. Each is built by a host node, which dies unused if its readers can see what it holds."""

from __future__ import annotations

import numpy as np

from fusewright import ops
from fusewright.errors import InputError
from fusewright.frontends.onnx_import.host import run_on_host
from fusewright.frontends.onnx_import.node import Converted, OnnxNode
from fusewright.frontends.onnx_import.ops.sequences import as_itself
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import OptionalType, TensorType, Value


@converts("Optional", runs="either")
def optional(node: OnnxNode, content: Value | None = None) -> Converted:
    node.ignore("type")  # Inference reads it where there is no content.
    return run_on_host(node, types=[OptionalType(content.type)] if content else None, run=as_itself)


def _held(optional: Value | None) -> list[Value] | None:
    """A list of the one value that is there or of none, or None if that is not known yet."""
    if optional is None or not isinstance(optional.type, OptionalType):
        return [optional] if optional else []
    return optional.node.operands if optional.node and optional.node.attributes.get("kind") == "Optional" else None


@converts("OptionalHasElement", runs="either")
def has_element(node: OnnxNode, optional: Value | None = None) -> Converted:
    if (held := _held(optional)) is not None:
        return ops.constant(bool(held))
    return run_on_host(node, types=[TensorType(np.bool_, ())], run=_is_present)


@converts("OptionalGetElement", runs="either")
def get_element(node: OnnxNode, optional: Value) -> Converted:
    return _held(optional) or run_on_host(node, run=_required)


def _is_present(content: object) -> list[object]:
    return [np.array(content is not None)]


def _required(content: object) -> list[object]:
    if content is None:
        raise InputError("the optional value is absent")
    return [content]
