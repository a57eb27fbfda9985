"""Spellings of activation functions. Where ONNX has no op, they take the form that ONNX Runtime fuses."""

from __future__ import annotations

import math

import numpy as np

from fusewright import ops
from fusewright.frontends.onnx_export.elementwise import is_scalar
from fusewright.frontends.onnx_export.writer import Spelled, Writer, spells
from fusewright.ir import Node, Value
from fusewright.ir.dimensions import at_most

NAMES = {
    ops.relu: "Relu",
    ops.elu: "Elu",
    ops.hard_sigmoid: "HardSigmoid",
    ops.hard_swish: "HardSwish",
    ops.softplus: "Softplus",
}


def as_attribute(value: Value) -> float | None:
    """The value as a number, if it is a constant that an attribute, which is a float32, holds exactly."""
    if value.constant is None or not is_scalar(value):
        return None
    number = value.constant.item()
    with np.errstate(over="ignore"):
        return float(number) if float(np.float32(number)) == number else None


@spells(ops.relu)
def before_pooling(writer: Writer, node: Node) -> Spelled:
    """The order makes no difference, and ONNX Runtime gets a Relu for free only right after a Conv."""
    pool = writer.absorbable(node.inputs[0], ops.max_pool)
    if pool is None or not writer.absorbable(pool.inputs[0], ops.conv):
        return None
    padding = zip(pool.attributes["low"] + pool.attributes["high"], pool.attributes["window"] * 2, strict=True)
    if max(pool.attributes["dilations"]) > 1 or not all(at_most(size + 1, taps) for size, taps in padding):
        return None  # A window might hold nothing but padding.
    return pool.with_inputs([ops.relu(pool.inputs[0])]).output


@spells(*NAMES)
def _(writer: Writer, node: Node) -> Spelled:
    return writer.emit(NAMES[node.op], node.inputs[0], **{name: float(item) for name, item in node.attributes.items()})


@spells(ops.clip)
def _(writer: Writer, node: Node) -> Spelled:
    x, *ends = node.inputs
    if x.type != node.output.type or any(end and end.size != 1 for end in ends) or not all(ends):
        return None  # A bound that is left out is the largest finite number, so infinity would not pass.
    if writer.opset >= 11:
        return writer.emit("Clip", x, *(ops.reshape(end, shape=()) for end in ends))
    low, high = map(as_attribute, ends)
    return None if low is None or high is None or low > high else writer.emit("Clip", x, min=low, max=high)


@spells(ops.leaky_relu)
def _(writer: Writer, node: Node) -> Spelled:
    x, slope = node.inputs
    if x.type != node.output.type:
        return None
    if (alpha := as_attribute(slope)) is not None:
        return writer.emit("LeakyRelu", x, alpha=alpha)
    if writer.opset >= 7:
        return writer.emit("PRelu", x, slope)
    return ops.maximum(x, 0) + ops.minimum(x, 0) * slope


@spells(ops.gelu)
def _(writer: Writer, node: Node) -> Spelled:
    return writer.emit("Gelu", node.inputs[0], approximate="tanh" if node.attributes["approximate"] else None)


@spells(ops.gelu)
def _(writer: Writer, node: Node) -> Spelled:
    (x,) = node.inputs
    if node.attributes["approximate"]:
        return (x * 0.5) * (ops.tanh((x + x**3 * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * (ops.erf(x / math.sqrt(2)) + 1) * 0.5
