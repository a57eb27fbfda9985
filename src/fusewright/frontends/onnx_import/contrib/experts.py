"""Mixtures of experts: each token goes through the few feed-forward blocks that a router picks for it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.contrib import DOMAIN
from fusewright.frontends.onnx_import.contrib.fused import plus
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.ops.linear import by_groups
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import Value
from fusewright.ir.dimensions import product

Layer = Callable[[Value, Value], Value]
"""Maps some tokens and the index of their expert to what that expert's dense layer gives."""

ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "relu": ops.relu,
    "gelu": lambda x: ops.gelu(x, approximate=True),
    "geglu": lambda x: ops.gelu(x, approximate=True),
    "silu": ops.silu,
    "relu2": lambda x: ops.relu(x) * ops.relu(x),
    "identity": lambda x: x,
}


def _activated(node: OnnxNode, gate: Value, linear: Value | None) -> Value:
    """The activation of `gate`, times `linear`. A fused layer gives both in one tensor."""
    kind, fusion = node.choice("activation_type", *ACTIVATIONS, "swiglu"), node.integer("swiglu_fusion", 0)
    alpha, beta = node.number("activation_alpha", 1.0), node.number("activation_beta", 0.0)
    limit, limit_late = node.number("swiglu_limit", math.inf), node.flag("swiglu_limit_after_activation")
    if kind in ("swiglu", "geglu") and linear is None:
        width = gate.shape[1]
        halves = ((0, width // 2, 1), (width // 2, width, 1)) if fusion == 2 else ((0, width, 2), (1, width, 2))
        gate, linear = (ops.slice_axis(gate, 1, *half) for half in halves)
    if kind != "swiglu":
        return ACTIVATIONS[kind](gate) if linear is None else ACTIVATIONS[kind](gate) * linear
    gate = gate if limit_late else ops.minimum(gate, limit)
    gate = gate * ops.sigmoid(gate * alpha)
    return (ops.minimum(gate, limit) if limit_late else gate) * (ops.clip(linear, -limit, limit) + beta)


def _mixture(node: OnnxNode, x: Value, experts: Value, shares: Value, layers: Sequence[Layer | None]) -> Value:
    """`experts` and `shares` are [tokens, k]. The layers are the first, the second, and perhaps the first's partner."""
    node.refuse(use_sparse_mixer=node.flag("use_sparse_mixer"))
    first, second, partner = layers

    def feed_forward(rows: Value, expert: Value) -> Value:
        assert first and second
        return second(_activated(node, first(rows, expert), partner(rows, expert) if partner else None), expert)

    tokens = ops.reshaped(x, (product(x.shape[:-1]), x.shape[-1]))
    results = by_groups(tokens, experts, x.shape[-1], feed_forward)
    return ops.reshaped(ops.reduce_sum(results * ops.unsqueeze(shares, 2), axes=1), x.shape)


def _normalised(shares: Value) -> Value:
    total = ops.reduce_sum(shares, axes=1, keepdims=True)
    return ops.where(ops.equal(total, 0), shares, shares / total)


def _dense(weights: Value | None, bias: Value | None) -> Layer | None:
    def layer(rows: Value, expert: Value) -> Value:
        return plus(rows @ ops.move_axis(ops.gather(weights, expert), 0, 1), bias and ops.gather(bias, expert))

    return layer if weights else None


@converts("MoE", domain=DOMAIN)
def _(node: OnnxNode, x: Value, logits: Value, *parameters: Value | None) -> Value:
    padded = [*parameters, *[None] * (6 - len(parameters))]
    shares, experts = ops.top_k(ops.softmax(logits), count=node.integer("k", 1))
    shares = _normalised(shares) if node.flag("normalize_routing_weights") else shares
    return _mixture(node, x, experts, shares, [*map(_dense, padded[::2], padded[1::2])])


def _quantised_dense(
    weights: Value | None, scales: Value | None, bias: Value | None, zero_points: Value | None, bits: int
) -> Layer | None:
    """The scales are [experts, outputs] or [experts, outputs, blocks]. Zero points are packed along the last axis."""
    if weights is None:
        return None
    if scales is None:
        raise GraphError("quantised weights need their scales")
    outputs, blocks = weights.shape[1], product(scales.shape[2:])

    def layer(rows: Value, expert: Value) -> Value:
        codes = ops.reshape(ops.gather(weights, expert), shape=(outputs, blocks, weights.shape[2] // blocks))
        zeros = zero_points and ops.unpack_bits(ops.gather(zero_points, expert), bits, scales.shape[-1])
        steps, zeros = (
            item and ops.reshaped(ops.as_dtype(item, rows.dtype), (outputs, blocks))
            for item in (ops.gather(scales, expert), zeros)
        )
        return plus(ops.packed_matmul(rows, codes, steps, zeros, bits=bits), bias and ops.gather(bias, expert))

    return layer


@converts("QMoE", domain=DOMAIN)
def _(node: OnnxNode, x: Value, logits: Value, *parameters: Value | None) -> Value:
    padded = [*parameters, *[None] * (13 - len(parameters))]
    layers, zero_points, stated_shares, float_scales = padded[:9], padded[9:12], padded[12], padded[13:]
    node.refuse(
        quant_type=node.text("quant_type", "int") != "int",
        weights_prepacked=node.integer("weights_prepacked", -1) == 1,
        fc1_global_scale=any(float_scales),
    )
    node.ignore("accuracy_level", "block_size")  # The first allows less precision, and the scales show the second.
    names = ("fc1_expert_weight_bits", "fc2_expert_weight_bits", "fc3_expert_weight_bits")
    bits = [node.integer(name, node.integer("expert_weight_bits", 4)) for name in names]
    best, experts = ops.top_k(logits, count=node.integer("k", 1))
    normalise = node.flag("normalize_routing_weights")
    if stated_shares is None:
        shares = ops.softmax(best)  # ONNX Runtime normalises these whatever the attribute says.
    else:
        shares = ops.gather_elements(stated_shares, experts, axis=1)
        shares = _normalised(shares) if normalise else shares
    dense = map(_quantised_dense, layers[::3], layers[1::3], layers[2::3], zero_points, bits)
    return _mixture(node, x, experts, shares, [*dense])
