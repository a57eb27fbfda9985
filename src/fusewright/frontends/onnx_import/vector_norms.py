"""Normalisations that have no weights."""

from __future__ import annotations

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.half_floats import in_full_precision
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import Value
from fusewright.ir.dimensions import product


@converts("LRN")
@in_full_precision
def _(node: OnnxNode, x: Value) -> Value:
    size = node.attribute("size")
    if x.rank < 2:
        raise GraphError(f"{x.type} has no channels")
    squares = ops.reshape(x * x, shape=(x.shape[0], 1, x.shape[1], product(x.shape[2:])))
    sums = ops.reshape(
        ops.sum_pool(squares, window=(size, 1), low=((size - 1) // 2, 0), high=(size // 2, 0)), shape=x.shape
    )
    base, exponent = (
        sums * (node.attribute("alpha", 1e-4) / size) + node.attribute("bias", 1.0),
        node.attribute("beta", 0.75),
    )
    return x / (ops.sqrt(base) * ops.sqrt(ops.sqrt(base)) if exponent == 0.75 else base**exponent)


@converts("LpNormalization")
def _(node: OnnxNode, x: Value) -> Value:
    order, axis = node.attribute("p", 2), node.attribute("axis", -1)
    if order not in (1, 2):
        raise GraphError(f"p must be 1 or 2, not {order}")
    total = ops.reduce_sum(x * x if order == 2 else ops.absolute(x), axes=axis, keepdims=True)
    return ops.where(ops.equal(total, 0), 0, x / (ops.sqrt(total) if order == 2 else total))


@converts("MeanVarianceNormalization")
@in_full_precision
def _(node: OnnxNode, x: Value) -> Value:
    axes = node.attribute("axes", () if node.attribute("across_channels", 0) else (0, 2, 3)) or None
    centred = x - ops.reduce_mean(x, axes=axes, keepdims=True)
    if not node.attribute("normalize_variance", 1):
        return centred
    deviation = ops.sqrt(ops.reduce_mean(centred * centred, axes=axes, keepdims=True))
    return centred / (deviation + node.attribute("epsilon", 1e-9))
