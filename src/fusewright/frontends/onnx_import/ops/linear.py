"""Linear algebra: products, Einstein sums, determinants, triangles and diagonals."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import Dimension, Value, is_float
from fusewright.ops.algebra import determinant, einsum
from fusewright.ops.selection import unique


@converts("MatMul")
def matmul(node: OnnxNode, a: Value, b: Value) -> Value:
    return ops.matmul(a, b)


@converts("Gemm")
def gemm(node: OnnxNode, a: Value, b: Value, c: Value | None = None) -> Value:
    if b.rank != 2 or (a.rank != 2 and node.opset < 29):
        raise GraphError(f"it multiplies matrices, not {a.type} and {b.type}")
    a, b = (
        ops.move_axis(x, -2, -1) if node.flag(name) and x.rank > 1 else x for x, name in ((a, "transA"), (b, "transB"))
    )
    alpha, beta = node.number("alpha", 1.0), node.number("beta", 1.0)
    wide = a.dtype if is_float(a.dtype) or not (alpha % 1 or beta % 1) else np.dtype(np.float64)

    def scaled(x: Value, factor: float) -> Value:
        return ops.as_dtype(x, wide) if factor == 1 else ops.as_dtype(x, wide) * factor

    result = scaled(ops.matmul(a, b), alpha)
    if c is not None:
        if c.dtype != a.dtype:
            raise GraphError(f"the operands differ in dtype: {a.type}, {c.type}")
        c = _addend(node, c, result)
        # As in BLAS, a beta of 0 means that C is not read, even if it holds NaN.
        result = result + scaled(c, beta) if beta else result
    return ops.as_dtype(result, a.dtype)


def _addend(node: OnnxNode, c: Value, product: Value) -> Value:
    """C may stretch to the product, but never the product to C."""
    if node.opset < 7 and not node.flag("broadcast"):
        return ops.assume_shape(c, shape=product.shape)
    fits = all(size in (1, wanted) for size, wanted in zip(c.shape[::-1], product.shape[::-1], strict=False))
    return c if fits and c.rank <= product.rank else ops.broadcast_to(c, shape=product.shape)


@converts("Einsum")
def _(node: OnnxNode, *operands: Value) -> Value:
    return einsum(node.text("equation"), *operands)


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
    kept = _diagonals(x) >= edge if node.flag("upper", True) else _diagonals(x) <= edge
    return ops.where(kept, x, np.array("" if x.dtype == object else 0, x.dtype))


@converts("EyeLike")
def _(node: OnnxNode, x: Value) -> Value:
    return ops.as_dtype(ops.equal(_diagonals(x), node.integer("k", 0)), node.dtype("dtype", x.dtype))


def by_groups(x: Value, groups: Value, width: Dimension, function: Callable[[Value, Value], Value]) -> Value:
    """[rows, choices, width]: each row of `x` through `function(rows, group)` for each of its `groups`.

    The function runs once for each group that is used, on all that group's rows.
    """
    rows, choices = groups.shape
    x, chosen = ops.assume_shape(x, shape=(rows, x.shape[-1])), ops.flattened(groups)
    used = unique(chosen)[0]

    def step(number: Value, result: Value) -> tuple[Value, ...]:
        group = ops.gather(used, number)
        places = ops.true_positions(ops.equal(chosen, group))
        return ops.as_value(True), ops.scatter(result, places, function(ops.gather(x, places / choices), group))

    (result,) = ops.while_loop(step, [ops.full((rows * choices, width), 0, x.dtype)], used.size)
    return ops.reshape(result, shape=(rows, choices, width))


@converts("GroupedMatMul")
def _(node: OnnxNode, x: Value, weights: Value, groups: Value, bias: Value | None = None) -> Value:
    """The op's own definition would copy a matrix for every row."""
    transposed = node.flag("transB")

    def dense(rows: Value, group: Value) -> Value:
        matrix = ops.gather(weights, group)
        result = rows @ (ops.move_axis(matrix, 0, 1) if transposed else matrix)
        return result if bias is None else result + ops.gather(bias, group)

    return by_groups(x, groups, weights.shape[1 if transposed else 2], dense)
