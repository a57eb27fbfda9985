"""Older opsets allow few dtypes. A node can often be computed exactly in a wider one, and cast back."""

from __future__ import annotations

from collections.abc import Iterator

import ml_dtypes
import numpy as np

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.ir import DType, Node, is_float, is_integer

SELECTING = {
    *(ops.maximum, ops.minimum, ops.equal, ops.less, ops.less_equal, ops.where, ops.sign),
    *(ops.reduce_max, ops.reduce_min, ops.argmax, ops.argmin, ops.argsort, ops.max_pool),
    *(ops.reshape, ops.transpose, ops.broadcast_to, ops.slice, ops.concatenate, ops.pad, ops.gather),
}
"""Ops that only pick or compare elements, so that any dtype which holds them all will do."""

SUMMING = {ops.conv, ops.conv_transpose, ops.matmul}
"""Ops whose sums of int32 products are exact in float64 unless they overflow."""

WRAPPING = {ops.negative, ops.bitwise_not, ops.where, ops.equal}
"""Ops for which uint64 may pass as int64."""


def widenings(node: Node) -> Iterator[Node]:
    """The node on operands of which one dtype is replaced by a wider."""
    if node.op in (ops.cast, ops.bitcast) or "types" in node.attributes:
        return
    for dtype in dict.fromkeys(value.dtype for value in node.operands):
        for wide in _wider(dtype, node):
            inputs = [ops.cast(item, dtype=wide) if item and item.dtype == dtype else item for item in node.inputs]
            try:
                yield node.with_inputs(inputs)
            except GraphError:
                continue


def _wider(dtype: DType, node: Node) -> list[type]:
    if is_float(dtype):
        quantised = node.op in (ops.quantize, ops.dequantize) and dtype.itemsize == 1
        return [np.float32] if dtype.itemsize < 4 and not quantised else []
    if node.op.definition is not None or not (is_integer(dtype) or (dtype == np.bool_ and node.op in SELECTING)):
        return []
    bits = 1 if dtype == np.bool_ else ml_dtypes.iinfo(dtype).bits
    wider: list[type] = [np.int32] * (bits < 32)
    if bits < 64 or (dtype == np.uint64 and node.op in WRAPPING):
        wider.append(np.int64)
    if node.op in SELECTING:
        wider += [np.float32] * (bits <= 16)
    return wider + [np.float64] * (bits <= 32 and node.op in SELECTING | SUMMING)
