"""Matrix products with a packed right operand."""

from __future__ import annotations

from fusewright.codegen.language import Buffer, flatten, let, loop, scratch, unflatten, vectors
from fusewright.ir import Dimension, Shape, TensorType, Value, primitive
from fusewright.ir.dimensions import ceil_divide, maximum, minimum, product
from fusewright.kernels.context import KernelContext, Source, kernel, size_hint
from fusewright.kernels.fusion.views import stretched
from fusewright.kernels.gemm.microkernel import Depth, Product, Tile, pairing, product_dtype, room_for_corrections
from fusewright.kernels.tasks import Split, each, moved_by_bands, share, split, tasks_wanted
from fusewright.machine import Machine

MANY_ROWS = 96


@primitive
def panel_matmul(a: Value, panels: Value, *, columns: Dimension, tile: Tile) -> TensorType:
    """[*batch, *rows, depth] times packed matrices whose batch axes stretch to those of `a`."""
    return TensorType(product_dtype(a.dtype), (*a.shape[:-1], columns))


def product_cycles(tile: Tile, rows: Dimension, depth: Dimension, columns: Dimension) -> Dimension:
    """Two multiply-adds a cycle, plus the reading of the weights and the writing of the results."""
    return ((rows + 2) * depth // 2 + 4 * rows) * ceil_divide(columns, tile.lanes)


def split_product(
    machine: Machine,
    tile: Tile,
    cycles: Dimension,
    batch: Dimension,
    rows: Dimension,
    unit: int,
    most: Dimension,
    columns: Dimension,
    by_rows: bool,
    staged: bool,
) -> tuple[Split, Split]:
    """Parts of the panels and of the rows. Threads share whichever operand is larger, as each reads all the other."""
    panels = ceil_divide(columns, tile.width)
    if by_rows:
        row_parts = split(rows, unit, tasks_wanted(machine, cycles, batch), most, machine.threads)
        few = size_hint(ceil_divide(rows, unit), 64) * size_hint(batch, 1) < 2 * machine.threads
        return split(panels, 1, tasks_wanted(machine, cycles, batch * row_parts.parts, 1) if few else 1), row_parts
    # With many rows each, threads hardly notice reading all the weights, and their rows stay in their own caches.
    many = let(minimum(batch * rows // (MANY_ROWS * machine.threads), 1)) if machine.threads > 1 else 0
    wanted = tasks_wanted(machine, cycles, batch, 1 if staged else 4)
    blocks = split(rows, unit, 1, most).parts
    shared = ceil_divide(blocks, machine.threads) * machine.threads
    return split(panels, 1, let(wanted - many * (wanted - 1))), split(
        rows, unit, let(blocks + many * (shared - blocks))
    )


@kernel(panel_matmul, in_memory=[1], flops=lambda node: 2 * node.output.size * node.inputs[0].shape[-1])
def multiply(context: KernelContext, *, columns: Dimension, tile: Tile) -> None:
    a, panels = context.inputs
    multiply_rows(context, a, panels.memory, panels.shape[:-3], columns, tile)


def multiply_rows(
    context: KernelContext, a: Source, panels: Buffer, panel_batch: Shape, columns: Dimension, tile: Tile
) -> None:
    machine, depth = context.machine, a.shape[-1]
    batch_shape, row_shape = a.shape[: len(panel_batch)], a.shape[len(panel_batch) : -1]
    batch, rows = product(batch_shape), product(row_shape)
    cycles = batch * product_cycles(tile, rows, depth // pairing(a.dtype), columns)
    staged, by_rows = not a.is_dense(1), size_hint(rows, 256) * size_hint(batch, 1) > size_hint(columns, 256)
    most = maximum(machine.level2_bytes // 3 // maximum(depth * a.dtype.itemsize, 1), 8 * tile.rows)
    panel_parts, row_parts = split_product(
        machine, tile, cycles, batch, rows, tile.rows, most, columns, by_rows, staged
    )
    room = scratch(a.dtype, row_parts.largest * depth, machine.threads > 1) if staged else None

    corrections = room_for_corrections(machine, tile, row_parts.largest)

    def run(matrix: Dimension, chosen: tuple[Dimension, Dimension], first: Dimension, height: Dimension) -> None:
        at = unflatten(matrix, batch_shape)

        def locate(row: Dimension) -> Buffer:
            return room + row * depth if room else a.locate((*at, *unflatten(first + row, row_shape), 0))

        for row in loop(height if staged else 0):
            position = unflatten(let(first + row, rows), row_shape)
            for step in vectors(depth, a.lanes(machine)):
                locate(row)[step] = a[(*at, *position, step)]
        number = flatten(stretched(at, batch_shape, panel_batch), panel_batch)
        own = panels + number * ceil_divide(columns, tile.width) * depth * tile.width
        products = Product(tile, height, locate, Depth(depth), corrections=corrections)
        products.finish_each(
            context, own, chosen, columns, lambda row: (matrix * rows + let(first + row, rows)) * columns
        )

    moved = moved_by_bands(machine, () if panel_batch else a.shape, 4 * batch * rows * (depth + columns))
    for (matrix, _), chosen, part in share(machine, cycles, each(batch), panel_parts, row_parts, moved=moved):
        run(matrix, chosen, *part)
