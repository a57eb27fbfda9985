"""The com.microsoft ops that fuse a few standard ones: norms, activations and products."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.registry import converters, converts
from fusewright.ir import Value
from fusewright.ops.movement import normal_axis

DOMAIN = "com.microsoft"


def plus(x: Value, addend: Value | None) -> Value:
    return x if addend is None else x + addend


def standard(op_type: str, node: OnnxNode, *inputs: Value | None) -> Value:
    """The first result of an op of the default domain that shares this node's attributes."""
    like = copy.copy(node)
    like.op_type, like.opset, like.output_count = op_type, 19, 1
    result = converters()["", op_type](like, *inputs)
    return result if isinstance(result, Value) else result[0]


@converts("Gelu", "BiasGelu", "FastGelu", domain=DOMAIN)
def _(node: OnnxNode, x: Value, bias: Value | None = None) -> Value:
    return ops.gelu(plus(x, bias), approximate=node.op_type == "FastGelu")


@converts("GemmFastGelu", domain=DOMAIN)
def _(node: OnnxNode, x: Value, weights: Value, bias: Value | None = None) -> Value:
    return ops.gelu(plus(x @ weights, bias), approximate=True)


@converts("QuickGelu", domain=DOMAIN)
def _(node: OnnxNode, x: Value) -> Value:
    alpha = node.attribute("alpha", 1.702)
    return ops.silu(x) if alpha == 1 else x * ops.sigmoid(x * alpha)


@converts("BiasSplitGelu", domain=DOMAIN)
def _(node: OnnxNode, x: Value, bias: Value) -> Value:
    x, half = x + bias, x.shape[-1] // 2
    return ops.slice_axis(x, -1, 0, half) * ops.gelu(ops.slice_axis(x, -1, half, 2 * half))


@converts("BiasAdd", domain=DOMAIN)
def _(node: OnnxNode, x: Value, bias: Value, skip: Value) -> Value:
    return x + bias + skip


def _inverse_deviation(x: Value, axes: Any, epsilon: float) -> Value:
    return 1 / ops.sqrt(ops.reduce_mean(x * x, axes=axes, keepdims=True) + epsilon)


@converts("SimplifiedLayerNormalization")
@converts("SimplifiedLayerNormalization", domain=DOMAIN)
def _(node: OnnxNode, x: Value, scale: Value) -> Sequence[Value]:
    axes, epsilon = range(normal_axis(node.attribute("axis", -1), x.rank), x.rank), node.attribute("epsilon", 1e-5)
    result = ops.rms_norm(ops.as_dtype(x, scale.dtype), scale, axes=axes, epsilon=epsilon)
    return result, _inverse_deviation(ops.as_dtype(x, node.dtype("stash_type", np.float32)), axes, epsilon)


@converts("SkipLayerNormalization", domain=DOMAIN)
def _(
    node: OnnxNode, x: Value, skip: Value, scale: Value, shift: Value | None = None, bias: Value | None = None
) -> Sequence[Value]:
    total, epsilon = plus(x, bias) + skip, node.attribute("epsilon", 1e-12)
    wide = ops.as_dtype(total, np.float32)
    mean = ops.reduce_mean(wide, axes=-1, keepdims=True)
    return (
        ops.layer_norm(total, scale, shift, epsilon=epsilon),
        mean,
        _inverse_deviation(wide - mean, -1, epsilon),
        total,
    )


@converts("SkipSimplifiedLayerNormalization", domain=DOMAIN)
def _(node: OnnxNode, x: Value, skip: Value, scale: Value, bias: Value | None = None) -> Sequence[Value]:
    total, epsilon = plus(x, bias) + skip, node.attribute("epsilon", 1e-12)
    inverse = _inverse_deviation(ops.as_dtype(total, np.float32), -1, epsilon)
    return ops.rms_norm(total, scale, epsilon=epsilon), ops.full(inverse.shape, 0, np.float32), inverse, total


@converts("EmbedLayerNormalization", domain=DOMAIN)
def _(
    node: OnnxNode,
    tokens: Value,
    segments: Value | None,
    token_table: Value,
    position_table: Value,
    segment_table: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    positions: Value | None = None,
) -> Sequence[Value]:
    total = ops.gather(token_table, tokens) + ops.gather(position_table, positions or ops.iota(size=tokens.shape[1]))
    total = plus(total, segments and ops.gather(segment_table, segments))
    if mask is None:
        lengths = ops.full(tokens.shape[:1], 0, np.int32)
    else:
        lengths = ops.reduce_sum(ops.as_dtype(ops.equal(mask, 1), np.int32), axes=1)
    return ops.layer_norm(total, scale, shift, epsilon=node.attribute("epsilon", 1e-12)), lengths, total


@converts("FusedMatMul", "TransposeMatMul", domain=DOMAIN)
def _(node: OnnxNode, a: Value, b: Value) -> Value:
    def operand(x: Value, letter: str) -> Value:
        x = ops.move_axis(x, 0, -2) if node.attribute(f"transBatch{letter}", 0) else x
        return ops.move_axis(x, -1, -2) if node.attribute(f"trans{letter}", 0) and x.rank > 1 else x

    result, alpha = operand(a, "A") @ operand(b, "B"), node.attribute("alpha", 1.0)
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
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: ops.hard_sigmoid(x, alpha=alpha, beta=beta),
}


@converts("FusedConv", domain=DOMAIN)
def _(node: OnnxNode, x: Value, weights: Value, bias: Value | None = None, addend: Value | None = None) -> Value:
    result = plus(standard("Conv", node, x, weights, bias), addend)
    return ACTIVATIONS[node.choice("activation", *ACTIVATIONS)](result, *node.attribute("activation_params", ()))


@converts("FusedGemm", domain=DOMAIN)
def _(node: OnnxNode, a: Value, b: Value, c: Value | None = None) -> Value:
    names = (f"activation_{name}" for name in ("alpha", "beta", "gamma"))
    parameters = [node.attribute(name) for name in names if name in node.attributes]
    return ACTIVATIONS[node.choice("activation", *ACTIVATIONS)](standard("Gemm", node, a, b, c), *parameters)
