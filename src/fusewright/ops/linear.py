"""Matrix products."""

from __future__ import annotations

import numpy as np

from fusewright.errors import GraphError
from fusewright.ir import Node, TensorType, Value, broadcast_shapes, primitive, require
from fusewright.ir.dimensions import product
from fusewright.ops.elementwise import common_dtype
from fusewright.ops.movement import move_axis, reshape, squeeze, unsqueeze


@primitive
def matmul(a: Value, b: Value) -> TensorType:
    """NumPy's `matmul`: leading axes broadcast, and a vector counts as a row on the left, a column on the right."""
    if not a.rank or not b.rank:
        raise GraphError("a scalar is no matrix")
    require(a.shape[-1], "equal", b.shape[-min(2, b.rank)], f"the inner sizes of {list(a.shape)} and {list(b.shape)}")
    columns = b.shape[-1:] if b.rank > 1 else ()
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return TensorType(common_dtype(a, b, kind="numbers"), (*batch, *a.shape[-2:-1], *columns))


matmul.means(np.matmul)
Value.operators["matmul"] = matmul


@matmul.differentiates
def _(node: Node, gradient: Value) -> list[Value]:
    a, b = node.inputs
    if b.rank == 1:
        b, gradient = unsqueeze(b, -1), unsqueeze(gradient, -1)
    if a.rank == 1:
        a, gradient = unsqueeze(a, 0), unsqueeze(gradient, -2)
    to_a = matmul(gradient, move_axis(b, -1, -2))
    if b.rank == 2 < a.rank:
        # One product over all rows, instead of one for each batch entry and then their sum.
        a, gradient = (reshape(x, shape=(product(a.shape[:-1]), x.shape[-1])) for x in (a, gradient))
    to_b = matmul(move_axis(a, -1, -2), gradient)
    return [to_a, squeeze(to_b, -1) if node.inputs[1].rank == 1 else to_b]
