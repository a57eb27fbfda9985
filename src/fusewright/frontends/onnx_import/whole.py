"""Ops whose conversion is long stay one composite node, so that a saved model has ONNX's own op again."""

from __future__ import annotations

from typing import Any

import onnx

from fusewright.frontends.onnx_import.host import Source
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.registry import converters
from fusewright.frontends.onnx_import.tensors import Tensors
from fusewright.ir import Op, Value, topological_order
from fusewright.ir.node import serials


def _definition(*inputs: Value | None, source: Source) -> Any:
    from fusewright.frontends.onnx_import.scope import Scope  # The scope imports the converters.

    node = OnnxNode(source.proto, inputs, Scope({"": source.opset}, {}, Tensors()))
    return converters()["", node.op_type](node, *inputs)


def _composite(name: str) -> Op:
    op = globals()[name] = Op(_definition, name)  # Pickle finds an op by its name in its module.
    op.definition = _definition
    return op


WHOLE = {
    "DeformConv": _composite("deform_conv"),
    "GridSample": _composite("grid_sample"),
    "LRN": _composite("local_response_norm"),
    "MaxRoiPool": _composite("max_roi_pool"),
    "RoiAlign": _composite("roi_align"),
}


def keep_whole(node: OnnxNode, *inputs: Value | None) -> Any:
    """The converter of the ops in `WHOLE`. A composite cannot decide sizes, so a conversion that does is left open."""
    start = next(serials)
    result = converters()["", node.op_type](node, *inputs)
    made = topological_order([result], lambda value: value.serial < start)
    if any(symbol.source and symbol.source.serial > start for inner in made for symbol in inner.symbols):
        return result
    proto = onnx.NodeProto.FromString(node.proto.SerializeToString())  # A part of the model would keep all of it alive.
    return WHOLE[node.op_type](*inputs, source=Source(proto, node.opset))
