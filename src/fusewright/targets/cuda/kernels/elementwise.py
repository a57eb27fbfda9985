"""The kernel for a group of nodes that are all fusible."""

from __future__ import annotations

from functools import reduce

from fusewright import ops
from fusewright.codegen.language import below, flatten, let, unflatten, when
from fusewright.codegen.triton.tiles import COLUMNS, lanes, tile_size
from fusewright.ir import Dimension
from fusewright.ir.dimensions import ceil_divide, maximum, product
from fusewright.kernels.fusion.views import keeps_order
from fusewright.ops.movement import replaced
from fusewright.targets.cuda.kernels.context import KernelContext

ELEMENTS = 512
"""Those of one program: 16 bytes of float32 for each of its threads."""


def each_element(context: KernelContext, count: Dimension) -> Dimension:
    """Shares `count` offsets among programs."""
    size = tile_size(count, ELEMENTS)
    (number,) = context.grid.spread(ceil_divide(count, size))
    return lanes(number, size, count, COLUMNS).at


def store_all(context: KernelContext) -> None:
    root, (target,), fusion = context.root, context.outputs, context.fusion
    while root not in fusion.buffers and root.node and keeps_order(root.node):
        root = root.node.inputs[0]
    if root in fusion.buffers or root.node is None or root.op is not ops.concatenate:
        offset = each_element(context, root.size)
        target[offset] = fusion.read(root, unflatten(offset, root.shape))
        return
    # Each program copies a tile of every part, so that no element has to look for its part.
    axis, start = root.node.attributes["axis"], 0
    shapes = [replaced(root.shape, axis, part.shape[axis]) for part in root.node.inputs]
    (number,) = context.grid.spread(ceil_divide(reduce(maximum, map(product, shapes)), ELEMENTS))
    for part, shape in zip(root.node.inputs, shapes, strict=True):
        count = product(shape)
        if count != 0:
            size = tile_size(count, ELEMENTS)
            with when(below(number * size, count)):
                at = unflatten(lanes(let(number, ceil_divide(count, size)), size, count, COLUMNS).at, shape)
                target[flatten(replaced(at, axis, at[axis] + start), root.shape)] = fusion.read(part, at)
        start += shape[axis]
