"""Float layers with int8 weights. Scaling the sums in place of the weights lets these stay bytes in flash."""

from __future__ import annotations

import numpy as np

from fusewright import ops
from fusewright.evaluate import run_node
from fusewright.ir import Array, Node, Op, Value
from fusewright.lower.passes import Lowering
from fusewright.ops.quantisation import Quantisation, compact


def _codes_and_scales(weights: Value, filter_axis: int) -> tuple[Array, Array] | None:
    """If the weights are a view of dequantised int8 without a zero point: their codes, and each filter's scale."""
    views = []
    while weights.node and weights.op in (ops.transpose, ops.reshape):
        views.append(weights.node)
        weights = weights.node.inputs[0]
    if not weights.node or weights.op is not ops.dequantize or weights.dtype != np.float32 or not weights.size:
        return None
    codes, found = weights.node.inputs[0].constant, Quantisation.of(weights.node)
    if codes is None or found is None or found.zero_point.any() or codes.dtype != np.int8:
        return None
    arrays = list(np.broadcast_arrays(codes.astype(np.float32), found.scale))
    for view in reversed(views):
        arrays = [run_node(view, [array])[0] for array in arrays]
    scales = compact(arrays[1])
    return None if scales.ndim and scales.size != scales.shape[filter_axis] else (arrays[0], scales.ravel())


def _dense(_: Node, x: Value, weights: Value) -> Value | None:
    found = _codes_and_scales(weights, 1) if weights.rank == 2 else None
    return (x @ found[0]) * found[1] if found else None


def _conv(node: Node, x: Value, weights: Value, bias: Value | None) -> Value | None:
    if not (found := _codes_and_scales(weights, 0)):
        return None
    total = ops.conv(x, found[0], **node.attributes) * found[1].reshape(-1, *[1] * (x.rank - 2))
    return total + ops.along_axis(bias, 1, total.rank) if bias else total


HYBRID_LAYERS: dict[Op, Lowering] = {ops.conv: _conv, ops.matmul: _dense}


def as_int8_if_exact(weights: Array) -> Array:
    is_exact = np.all(np.abs(weights) <= 128) and np.array_equal(weights.clip(max=127).astype(np.int8), weights)
    return np.ascontiguousarray(weights, np.int8 if is_exact else np.float32)
