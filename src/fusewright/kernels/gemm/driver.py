"""The one GEMM driver. It shares blocks among threads, packs their rows, and runs a microkernel and the epilogue."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from fusewright.codegen.language import Buffer, Expression, below, flatten, let, loop, mark, unflatten, vectors
from fusewright.ir import Dimension, DType, Node, Shape, TensorType, Value, primitive
from fusewright.ir.dimensions import ceil_divide, maximum, product
from fusewright.kernels.context import KernelContext, Source, kernel
from fusewright.kernels.fusion.views import stretched
from fusewright.kernels.gemm.blocks import BlockMultiplier, most_rows
from fusewright.kernels.gemm.microkernel import Microkernel
from fusewright.kernels.gemm.product import Depth, Product
from fusewright.kernels.gemm.tiles import pairing, product_dtype
from fusewright.kernels.gemm.unpacked import Packing
from fusewright.kernels.tasks import Part, Split, each, moved_by_bands, share, size_if, split, tasks_wanted, threads_of
from fusewright.kernels.transpose import REGISTER_TRANSPOSE, transpose_range
from fusewright.machine import costs
from fusewright.machine.costs import gemm_cycles, size_hint
from fusewright.machine.variants import variant

IN_PLACE = variant("transposed_rows_in_place", "Reads a transposed left operand where it lies, without packing it.")
WEIGHTS = (1, 2, 3)
"""The operands of a product that its microkernel reads."""


@primitive
def gemm(a: Value, *weights: Value, columns: Dimension, microkernel: Microkernel) -> TensorType:
    """[*batch, *rows, depth] times packed matrices, whose batch axes stretch to those of `a`."""
    return TensorType(product_dtype(a.dtype), (*a.shape[:-1], columns))


@primitive
def gemm_of_unpacked(a: Value, b: Value, *, columns: Dimension, microkernel: Microkernel) -> TensorType:
    """The same for a microkernel that packs `b` itself: [*batch, blocks of the depth, depth, columns]."""
    return TensorType(a.dtype, (*a.shape[:-1], columns))


class LeftOperand(NamedTuple):
    """Matrices of `rows` by `depth`, one for each index into `batch`.

    A row that lies in memory is found by `locate`, with its elements `step` apart. Otherwise `pack` copies a
    block of rows to a buffer.
    """

    batch: Shape
    rows: Dimension
    depth: Dimension
    dtype: DType
    locate: Callable[[Shape, Dimension], Buffer] | None
    pack: Callable[[Shape, Part, Buffer], None]
    step: Dimension = 1


def rows_of(context: KernelContext, a: Source, batch_axes: int = 0) -> LeftOperand:
    """The last axis of `a` is the depth."""
    batch, rows, depth = a.shape[:batch_axes], a.shape[batch_axes:-1], a.shape[-1]

    def locate(matrix: Shape, row: Dimension) -> Buffer:
        return a.locate((*matrix, *unflatten(row, rows), 0))

    def read(matrix: Shape, row: Dimension, step: Dimension) -> Expression:
        return a[(*matrix, *unflatten(row, rows), step)]

    def pack(matrix: Shape, block: Part, target: Buffer) -> None:
        def write(row: Dimension, step: Dimension, element: Expression) -> None:
            target[(row - block[0]) * depth + step] = element

        if is_transposed and machine.lanes > 1 and REGISTER_TRANSPOSE.wanted(2 * size_hint(count) >= machine.lanes):
            ranges = (block[0], 0), (block[1], depth), (count, depth)
            return transpose_range(a.dtype, machine.lanes, *ranges, partial(read, matrix), write)
        for number in loop(block[1]):
            at = (*matrix, *unflatten(let(block[0] + number, count), rows))
            for start, part in a.parts():
                for step in vectors(part.shape[-1], part.lanes(machine)):
                    write(block[0] + number, start + step, part[(*at, step)])

    machine, count, strides = context.machine, product(rows), a.strides()
    is_transposed = strides is not None and len(rows) == 1 and strides[-2] == 1
    if a.is_dense(1):
        return LeftOperand(batch, count, depth, a.dtype, locate, pack)
    # Packing pays only if several panels then read the rows.
    microkernel = context.node.attributes["microkernel"]
    takes_steps = type(microkernel) in (Microkernel, Packing) and a.dtype.kind == "f"
    if (
        strides
        and is_transposed
        and takes_steps
        and IN_PLACE.wanted(size_hint(context.shape[-1]) <= microkernel.tile.width)
    ):
        mark(IN_PLACE)
        return LeftOperand(batch, count, depth, a.dtype, locate, pack, strides[-1])
    return LeftOperand(batch, count, depth, a.dtype, None, pack)


def _flops(node: Node) -> Dimension:
    return 2 * node.output.size * node.inputs[0].shape[-1]


@kernel(gemm, in_memory=WEIGHTS, flops=_flops)
@kernel(gemm_of_unpacked, read_once=(0, 1), flops=_flops)
def multiply(context: KernelContext, *, columns: Dimension, microkernel: Microkernel) -> None:
    a, panels = context.inputs[:2]
    run_gemm(context, microkernel, rows_of(context, a, len(panels.shape) - 3))


def run_gemm(context: KernelContext, microkernel: Microkernel, a: LeftOperand) -> None:
    machine, tile, columns = context.machine, microkernel.tile, context.shape[-1]
    batch, panel_batch = product(a.batch), context.inputs[1].shape[: len(a.batch)]
    cycles = batch * gemm_cycles(tile.lanes, a.rows, a.depth // pairing(a.dtype), columns)
    most = most_rows(machine, tile, a.depth // (microkernel.depth_blocks if a.locate else 1) * a.dtype.itemsize)
    row_parts = split_rows(context, cycles, batch, a.rows, 1, tile.rows, most)
    panel_parts = split_panels(context, microkernel, cycles, batch * row_parts.parts, a.locate is None)
    packed = None if a.locate else context.thread_scratch(a.dtype, row_parts.largest * a.depth)
    multiply_block = BlockMultiplier(context, microkernel, row_parts.largest, a.depth)
    moved = moved_by_bands(machine, () if a.batch else context.shape, 4 * batch * a.rows * (a.depth + columns))
    for (matrix, _), panels, (first, height) in share(
        machine, cycles, each(batch), panel_parts, row_parts, moved=moved
    ):
        at = unflatten(matrix, a.batch)

        def locate(row: Dimension) -> Buffer:
            return packed + row * a.depth if packed else a.locate(at, first + row)  # type: ignore[misc]

        if packed:
            a.pack(at, (first, height), packed)
        multiply_block(
            Product(tile, height, locate, Depth(a.depth, step=a.step), remainder=row_parts.remainder),
            flatten(stretched(at, a.batch, panel_batch), panel_batch),
            panels,
            lambda row: (matrix * a.rows + let(first + row, a.rows)) * columns,
        )


def split_rows(
    context: KernelContext,
    cycles: Dimension,
    batch: Dimension,
    count: Dimension,
    rows_each: Dimension,
    unit: int,
    most: Dimension,
    always: bool = False,
) -> Split:
    """Blocks of `count` items, each of so many rows. Every thread reads all of the operand that is not split, so the
    threads split the rows if there are more of them than columns, or so many that the weights hardly matter.
    """
    machine, threads, rows = context.machine, threads_of(context.machine), batch * count * rows_each
    is_tall = always or below(context.shape[-1], rows)
    enough = costs.ROWS_FOR_A_WEIGHT_BYTE * context.inputs[0].dtype.itemsize * maximum(threads, 2)
    wanted = size_if(below(rows, enough), 1, tasks_wanted(machine, cycles, batch, 1))
    wanted = let(maximum(size_if(is_tall, tasks_wanted(machine, cycles, batch), wanted), 1))
    return split(count, unit, wanted, most, 1 if wanted == 1 else threads)


def split_panels(
    context: KernelContext,
    microkernel: Microkernel,
    cycles: Dimension,
    blocks: Dimension,
    packs: bool,
    groups: Dimension = 1,
) -> Split:
    """The panels are split if the `blocks` cannot feed every thread. Parts are few if each task must first
    go over its rows, as one that `packs` them does.
    """
    rounds = 1 if packs or microkernel.prepares_rows else size_if(below(1, blocks), 1, 4)
    panels = ceil_divide(context.shape[-1] // groups, microkernel.tile.width)
    return split(panels, 1, tasks_wanted(context.machine, cycles, blocks, rounds))
