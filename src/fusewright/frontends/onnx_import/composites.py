"""ONNX ops that take many primitives stay one composite node, so that a saved model has the op itself again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import onnx

from fusewright import ops
from fusewright.frontends.onnx_import.host import Source
from fusewright.frontends.onnx_import.node import Converted, OnnxNode
from fusewright.frontends.onnx_import.registry import converters
from fusewright.frontends.onnx_import.scope import Scope
from fusewright.frontends.onnx_import.tensors import Tensors
from fusewright.frontends.shape_arithmetic import tensor_of_sizes
from fusewright.ir import Op, Shape, Value, is_integer
from fusewright.ir.attributes import symbols_in
from fusewright.ir.types import LARGEST_RANK


def _definition(*inputs: Value | None, source: Source, sizes: tuple[Shape | None, ...]) -> Converted:
    """`sizes` holds the elements of each input that may be a list of sizes, since its node may be out of sight."""
    operands = [
        ops.reshaped(tensor_of_sizes(known, value.dtype), value.shape) if value and known is not None else value
        for value, known in zip(inputs, sizes, strict=True)
    ]
    node = OnnxNode(source.proto, operands, Scope({"": source.opset}, {}, Tensors()))
    return converters()["", node.op_type].convert(node, *operands)


def _composite(name: str) -> Op:
    op = globals()[name] = Op(_definition, name)  # Pickle finds an op by its name in its module.
    op.definition = _definition
    return op


COMPOSITES = {
    "AffineGrid": _composite("affine_grid"),
    "Celu": _composite("celu"),
    "Col2Im": _composite("col2im"),
    "DeformConv": _composite("deform_conv"),
    "DepthToSpace": _composite("depth_to_space"),
    "Det": _composite("determinant"),
    "GatherND": _composite("gather_nd"),
    "Hardmax": _composite("hardmax"),
    "LRN": _composite("local_response_norm"),
    "MaxPool": _composite("max_pool_with_indices"),
    "MaxRoiPool": _composite("max_roi_pool"),
    "MaxUnpool": _composite("max_unpool"),
    "ReverseSequence": _composite("reverse_sequence"),
    "RoiAlign": _composite("roi_align"),
    "ScatterElements": _composite("scatter_elements"),
    "ScatterND": _composite("scatter_nd"),
    "SpaceToDepth": _composite("space_to_depth"),
    "ThresholdedRelu": _composite("thresholded_relu"),
}
"""ONNX Runtime takes at least twice as long over the parts of these as over the op."""


def is_composite(node: OnnxNode) -> bool:
    return not node.domain and node.op_type in COMPOSITES and (node.op_type != "MaxPool" or node.wants(1))


def convert_to_composite(node: OnnxNode, *inputs: Value | None) -> Converted:
    """A composite's type cannot depend on data, so a conversion whose type does is left as it is."""
    made = converters()["", node.op_type].convert(node, *inputs)
    if not isinstance(made, (Value, Sequence)):
        return made
    sizes = tuple(value and _listed_sizes(node, value) for value in inputs)
    results = [made] if isinstance(made, Value) else cast(Sequence[Value], made)
    given = symbols_in((*sizes, *(value.type for value in inputs if value)))
    if not {*symbols_in(tuple(value.type for value in results))} <= {*given}:
        return made
    proto = onnx.NodeProto.FromString(node.proto.SerializeToString())  # A part of the model would keep all of it alive.
    return COMPOSITES[node.op_type](*inputs, source=Source(proto, node.opset), sizes=sizes)


def _listed_sizes(node: OnnxNode, value: Value) -> Shape | None:
    short = is_integer(value.dtype) and isinstance(value.size, int) and value.size <= LARGEST_RANK
    sizes = node.scope.shapes.dimensions(value) if short else None
    return None if sizes is None else tuple(sizes)
