"""A convolution of wide integers, such as TFLite's on 16 bits. ONNX Runtime's Conv takes only floats."""

from __future__ import annotations

from fusewright import ops
from fusewright.frontends.onnx_export.writer import Writer, spells
from fusewright.ir import Node, Value, is_integer
from fusewright.ir.dimensions import product
from fusewright.ops.patches import unfold


@spells(ops.conv, first=True)
def _(writer: Writer, node: Node) -> Value | None:
    """The product of the filters and the patches (im2col), for each group."""
    (x, weights, bias), placement = node.inputs, dict(node.attributes)
    if not is_integer(x.dtype):
        return None
    (batch, filters, *counts), groups = node.output.shape, placement.pop("groups")
    taps, depth = unfold(x, tuple(counts), 0, window=weights.shape[2:], **placement), product(weights.shape[1:])
    taps = ops.transpose(taps, permutation=(0, *range(1, taps.rank, 2), *range(2, taps.rank, 2)))
    patches = ops.reshape(taps, shape=(batch, groups, depth, product(counts)))
    total = ops.reshape(
        ops.reshape(weights, shape=(groups, filters // groups, depth)) @ patches, shape=node.output.shape
    )
    return total + ops.along_axis(bias, 1, total.rank) if bias else total
