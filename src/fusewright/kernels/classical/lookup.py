"""Binary search, without jumps."""

from __future__ import annotations

from fusewright.codegen.language import let, lift, select, unflatten
from fusewright.kernels.context import KernelContext, kernel
from fusewright.kernels.tasks import each_row
from fusewright.ops.classical.lookup import find_sorted


@kernel(find_sorted, in_memory=(1,))
def search(context: KernelContext) -> None:
    (x, keys), size = context.inputs, context.node.output.size
    (count,) = keys.shape
    for offset in each_row(context.machine, size, size * 4 * count.bit_length()):
        wanted, position, remaining = x[unflatten(offset, x.shape)], lift(0), count
        while half := remaining // 2:
            position = select(keys.memory[let(position + half, count)] <= wanted, position + half, position)
            remaining -= half
        context.write(offset, select(keys.memory[let(position, count)].equals(wanted), position, count))
