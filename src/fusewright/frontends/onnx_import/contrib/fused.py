"""Contrib ops that fuse a few standard ones: activations, products and convolutions."""

from __future__ import annotations

from collections.abc import Callable

from fusewright import ops
from fusewright.frontends.onnx_import.contrib import DOMAIN
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.registry import convert_as, converts
from fusewright.ir import Value


def plus(x: Value, addend: Value | None) -> Value:
    return x if addend is None else x + addend


@converts("Gelu", "BiasGelu", "FastGelu", domain=DOMAIN)
def _(node: OnnxNode, x: Value, bias: Value | None = None) -> Value:
    return ops.gelu(plus(x, bias), approximate=node.op_type == "FastGelu")


@converts("GemmFastGelu", domain=DOMAIN)
def _(node: OnnxNode, x: Value, weights: Value, bias: Value | None = None) -> Value:
    return ops.gelu(plus(x @ weights, bias), approximate=True)


@converts("QuickGelu", domain=DOMAIN)
def _(node: OnnxNode, x: Value) -> Value:
    alpha = node.number("alpha", 1.702)
    return ops.silu(x) if alpha == 1 else x * ops.sigmoid(x * alpha)


@converts("BiasSplitGelu", domain=DOMAIN)
def _(node: OnnxNode, x: Value, bias: Value) -> Value:
    x, half = x + bias, x.shape[-1] // 2
    return ops.slice_axis(x, -1, 0, half) * ops.gelu(ops.slice_axis(x, -1, half, 2 * half))


@converts("BiasAdd", domain=DOMAIN)
def _(node: OnnxNode, x: Value, bias: Value, skip: Value) -> Value:
    return x + bias + skip


@converts("FusedMatMul", "TransposeMatMul", domain=DOMAIN)
def _(node: OnnxNode, a: Value, b: Value) -> Value:
    def operand(x: Value, moves_batch: bool, transposed: bool) -> Value:
        x = ops.move_axis(x, 0, -2) if moves_batch else x
        return ops.move_axis(x, -1, -2) if transposed and x.rank > 1 else x

    a = operand(a, node.flag("transBatchA"), node.flag("transA"))
    result, alpha = a @ operand(b, node.flag("transBatchB"), node.flag("transB")), node.number("alpha", 1.0)
    return result if alpha == 1 else result * alpha


ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "": lambda x, *_: x,
    "Relu": lambda x, *_: ops.relu(x),
    "Tanh": lambda x, *_: ops.tanh(x),
    "Sigmoid": lambda x, *_: ops.sigmoid(x),
    "Softplus": lambda x, *_: ops.softplus(x),
    "HardSwish": lambda x, *_: ops.hard_swish(x),
    "Softsign": lambda x, *_: x / (ops.absolute(x) + 1),
    "Clip": ops.clip,
    "LeakyRelu": lambda x, alpha=0.01, *_: ops.leaky_relu(x, alpha),
    "Elu": lambda x, alpha=1.0, *_: ops.elu(x, alpha=alpha),
    "Selu": lambda x, alpha=1.67326319, gamma=1.05070102: ops.elu(x, alpha=alpha) * gamma,
    "ThresholdedRelu": lambda x, alpha=1.0, *_: ops.where(x > alpha, x, 0),
    "ScaledTanh": lambda x, alpha, beta: ops.tanh(x * beta) * alpha,
    "ParametricSoftplus": lambda x, alpha, beta: ops.softplus(x * beta) * alpha,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: ops.hard_sigmoid(x, alpha=alpha, beta=beta),
}


@converts("FusedConv", domain=DOMAIN)
def _(node: OnnxNode, x: Value, weights: Value, bias: Value | None = None, addend: Value | None = None) -> Value:
    result = plus(convert_as("Conv", node, x, weights, bias), addend)
    return ACTIVATIONS[node.choice("activation", *ACTIVATIONS)](result, *node.numbers("activation_params", ()))


@converts("NhwcConv", domain=DOMAIN)
def _(node: OnnxNode, x: Value, weights: Value, bias: Value | None = None) -> Value:
    return ops.move_axis(convert_as("Conv", node, ops.move_axis(x, -1, 1), ops.move_axis(weights, -1, 1), bias), 1, -1)


@converts("CDist", domain=DOMAIN)
def _(node: OnnxNode, a: Value, b: Value) -> Value:
    difference = ops.unsqueeze(a, 1) - b  # Expanding the square would lose the distance between near points.
    squares = ops.reduce_sum(difference * difference, axes=2)
    return squares if node.choice("metric", "sqeuclidean", "euclidean") == "sqeuclidean" else ops.sqrt(squares)


@converts("FusedGemm", domain=DOMAIN)
def _(node: OnnxNode, a: Value, b: Value, c: Value | None = None) -> Value:
    names = {"alpha": "activation_alpha", "beta": "activation_beta", "gamma": "activation_gamma"}
    parameters = {keyword: node.number(name) for keyword, name in names.items() if node.has(name)}
    return ACTIVATIONS[node.choice("activation", *ACTIVATIONS)](convert_as("Gemm", node, a, b, c), **parameters)
