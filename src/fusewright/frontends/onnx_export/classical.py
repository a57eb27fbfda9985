"""The ops of ai.onnx.ml are saved as the nodes that they were read from."""

from __future__ import annotations

from fusewright.frontends.onnx_export.writer import Spelled, Writer, spells
from fusewright.frontends.onnx_import.ml import encoders, linear, preprocessing, svm, trees
from fusewright.frontends.onnx_import.ml.composites import CLASSICAL_OPS
from fusewright.ir import Node

__all__ = ["encoders", "linear", "preprocessing", "svm", "trees"]  # Importing them fills CLASSICAL_OPS.


@spells(*CLASSICAL_OPS)
def _(writer: Writer, node: Node) -> Spelled:
    proto = node.attributes["source"].proto
    attributes, dtypes = {item.name: item for item in proto.attribute}, [value.dtype for value in node.outputs]
    step = writer.step(proto.op_type, [writer.wire(value) for value in node.operands], attributes, dtypes)
    step.domain = proto.domain
    wires = [*filter(None, step.outputs)]
    for wire, value in zip(wires, node.outputs, strict=True):
        wire.declared = value.type
    return wires
