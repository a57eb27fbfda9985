"""Einstein sums, grouped products, determinants, triangles and diagonals."""

from __future__ import annotations

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import Value
from fusewright.ops.algebra import determinant, einsum
from fusewright.ops.selection import flattened, unique


@converts("Einsum")
def _(node: OnnxNode, *operands: Value) -> Value:
    return einsum(node.attribute("equation"), *operands)


@converts("Det")
def _(node: OnnxNode, x: Value) -> Value:
    return determinant(x)


def _diagonals(x: Value) -> Value:
    """For each element of a matrix, how far to the right of the main diagonal it lies."""
    if x.rank < 2:
        raise GraphError(f"{x.type} holds no matrix")
    return ops.iota(size=x.shape[-1]) - ops.unsqueeze(ops.iota(size=x.shape[-2]), 1)


@converts("Trilu")
@converts("Trilu", domain="com.microsoft")
def _(node: OnnxNode, x: Value, shift: Value | None = None) -> Value:
    edge = 0 if shift is None else ops.reshape(shift, shape=())
    kept = _diagonals(x) >= edge if node.attribute("upper", 1) else _diagonals(x) <= edge
    return ops.where(kept, x, np.array("" if x.dtype == object else 0, x.dtype))


@converts("EyeLike")
def _(node: OnnxNode, x: Value) -> Value:
    return ops.as_dtype(ops.equal(_diagonals(x), node.attribute("k", 0)), node.dtype("dtype", x.dtype))


@converts("GroupedMatMul")
def _(node: OnnxNode, x: Value, weights: Value, groups: Value, bias: Value | None = None) -> Value:
    """One product for each group that is used. The op's own definition would copy a matrix for every row."""
    transposed, (rows, choices) = node.attribute("transB", 0), groups.shape
    width = weights.shape[1 if transposed else 2]
    x, chosen = ops.assume_shape(x, shape=(rows, x.shape[-1])), flattened(groups)
    used = unique(chosen)[0]

    def step(number: Value, result: Value) -> tuple[Value, ...]:
        group = ops.gather(used, number)
        places, matrix = ops.true_positions(ops.equal(chosen, group)), ops.gather(weights, group)
        part = ops.gather(x, places / choices) @ (ops.move_axis(matrix, 0, 1) if transposed else matrix)
        return ops.as_value(True), ops.scatter(result, places, part if bias is None else part + ops.gather(bias, group))

    (result,) = ops.while_loop(step, [ops.full((rows * choices, width), 0, x.dtype)], used.size)
    return ops.reshape(result, shape=(rows, choices, width))
