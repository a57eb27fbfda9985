"""Activation functions and dropout."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fusewright import ops
from fusewright.frontends.onnx_import.host import run_on_host
from fusewright.frontends.onnx_import.node import Branch, Converted, OnnxNode
from fusewright.frontends.onnx_import.ops.precision import in_floats
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import TensorType, Value

PLAIN: dict[str, Callable[[Value], Value]] = {
    "HardSwish": ops.hard_swish,
    "Mish": lambda x: x * ops.tanh(ops.softplus(x)),
    "Relu": ops.relu,
    "Sigmoid": ops.sigmoid,
    "Softplus": ops.softplus,
    "Softsign": lambda x: x / (ops.absolute(x) + 1),
    "Tanh": ops.tanh,
}


@converts(*PLAIN)
def plain(node: OnnxNode, x: Value) -> Value:
    return PLAIN[node.op_type](x)


@converts("Clip")
def clip(node: OnnxNode, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    if node.opset < 11:
        return ops.clip(
            x, node.number("min") if node.has("min") else None, node.number("max") if node.has("max") else None
        )
    return ops.clip(x, low and ops.reshaped(low, ()), high and ops.reshaped(high, ()))


@converts("LeakyRelu")
def leaky_relu(node: OnnxNode, x: Value) -> Value:
    return ops.leaky_relu(x, node.number("alpha", 0.01))


@converts("PRelu")
def parametric_relu(node: OnnxNode, x: Value, slope: Value) -> Value:
    if node.opset < 7 and slope.rank == 1 and x.rank > 1:
        slope = ops.along_axis(slope, 1, x.rank)
    return ops.leaky_relu(x, slope)


@converts("Elu")
def elu(node: OnnxNode, x: Value) -> Value:
    return ops.elu(x, alpha=node.number("alpha", 1.0))


@converts("Selu")
def selu(node: OnnxNode, x: Value) -> Value:
    return ops.elu(x, alpha=node.number("alpha", 1.6732631921768188)) * node.number("gamma", 1.0507010221481323)


@converts("Celu")
def celu(node: OnnxNode, x: Value) -> Value:
    alpha = node.number("alpha", 1.0)
    return ops.where(x < 0, ops.expm1(x / alpha) * alpha, x)


@converts("HardSigmoid")
def hard_sigmoid(node: OnnxNode, x: Value) -> Value:
    return ops.hard_sigmoid(x, alpha=node.number("alpha", 0.2), beta=node.number("beta", 0.5))


@converts("Gelu")
def gelu(node: OnnxNode, x: Value) -> Value:
    return ops.gelu(x, approximate=node.choice("approximate", "none", "tanh") == "tanh")


@converts("Swish")
def swish(node: OnnxNode, x: Value) -> Value:
    alpha = node.number("alpha", 1.0)
    return ops.silu(x) if alpha == 1 else x * ops.sigmoid(x * alpha)


@converts("ThresholdedRelu")
def thresholded_relu(node: OnnxNode, x: Value) -> Value:
    return ops.where(x > node.number("alpha", 1.0), x, 0)


@converts("Shrink")
def shrink(node: OnnxNode, x: Value) -> Value:
    limit, bias = node.number("lambd", 0.5), node.number("bias", 0.0)
    return in_floats(lambda x: ops.where(x < -limit, x + bias, ops.where(x > limit, x - bias, 0)), x)


@converts("Dropout")
def dropout(node: OnnxNode, x: Value, ratio: Value | None = None, training: Value | None = None) -> Converted:
    def unchanged(*_: object) -> list[Value]:
        return [x, ops.full(x.shape, 1, np.bool_ if node.opset >= 10 else x.dtype)][: node.output_count]

    def dropped(*_: object) -> Converted:
        return run_on_host(node, types=[x.type, TensorType(np.bool_, x.shape)][: node.output_count])

    node.ignore("is_test", "ratio", "seed")  # Only the training input turns dropout on, and the host then reads them.
    if training is None or any((known := node.known(item)) is not None and not known for item in (training, ratio)):
        return unchanged()
    return Branch(training, dropped, unchanged)
