"""Matrix products."""

from __future__ import annotations

import numpy as np

from fusewright.errors import GraphError
from fusewright.ir import Node, TensorType, Value, broadcast_shapes, primitive, require
from fusewright.ir.dimensions import at_most, product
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
    to_b = to_matrix(a, gradient) if b.rank == 2 else matmul(move_axis(a, -1, -2), gradient)
    return [to_a, squeeze(to_b, -1) if node.inputs[1].rank == 1 else to_b]


def to_matrix(a: Value, gradient: Value) -> Value:
    """The gradient of a matrix `b`, given that of `a @ b`. It is one product over the rows of all batch entries."""
    a, gradient = (reshape(x, shape=(product(x.shape[:-1]), x.shape[-1])) for x in (a, gradient))
    # The first factor is read down its columns, which is faster the shorter its rows are.
    if at_most(gradient.shape[1] + 1, a.shape[1]):
        return move_axis(matmul(move_axis(gradient, 0, 1), a), 0, 1)
    return matmul(move_axis(a, 0, 1), gradient)
