"""Matrix products."""

from __future__ import annotations

import numpy as np

from fusewright.errors import GraphError
from fusewright.ir import TensorType, Value, broadcast_shapes, primitive, require
from fusewright.ops.elementwise import common_dtype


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
