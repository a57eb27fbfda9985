"""Matrix products."""

from __future__ import annotations

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import Value, is_float


@converts("MatMul")
def matmul(node: OnnxNode, a: Value, b: Value) -> Value:
    return ops.matmul(a, b)


@converts("Gemm")
def gemm(node: OnnxNode, a: Value, b: Value, c: Value | None = None) -> Value:
    if b.rank != 2 or (a.rank != 2 and node.opset < 29):
        raise GraphError(f"it multiplies matrices, not {a.type} and {b.type}")
    a, b = (
        ops.move_axis(x, -2, -1) if node.attribute(name, 0) and x.rank > 1 else x
        for x, name in ((a, "transA"), (b, "transB"))
    )
    alpha, beta = node.attribute("alpha", 1.0), node.attribute("beta", 1.0)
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
    if node.opset < 7 and not node.attribute("broadcast", 0):
        return ops.assume_shape(c, shape=product.shape)
    fits = all(size in (1, wanted) for size, wanted in zip(c.shape[::-1], product.shape[::-1], strict=False))
    return c if fits and c.rank <= product.rank else ops.broadcast_to(c, shape=product.shape)
