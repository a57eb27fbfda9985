"""Winograd convolution on channels-last images.

Patches of the input are transformed, each place in a patch gets a matrix product over the channels, and a second
transform gives a block of results. This goes through the image in runs of patches that fit the cache.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fusewright.codegen.language import let, loop
from fusewright.ir import Array, Dimension, Node, Shape, TensorType, Value, primitive
from fusewright.ir.dimensions import maximum, product
from fusewright.kernels.context import KernelContext, kernel, size_hint
from fusewright.kernels.conv.input_bands import Placement
from fusewright.kernels.conv.winograd.patches import Patches, lookahead, patch_grid
from fusewright.kernels.conv.winograd.transforms import Transform
from fusewright.kernels.gemm.driver import product_cycles
from fusewright.kernels.gemm.microkernel import Tile, product_dtype
from fusewright.kernels.tasks import each, share, split, tasks_wanted

Transforms = tuple[Transform, ...]

MOST_REPEATS = 4
"""So many threads that split the filters each transform all the patches, which beats passing them between caches."""


@primitive
def transform_filters(weights: Value, *, transforms: Transforms) -> TensorType:
    """Constant weights of [filters, channels, *window], as a matrix of [channels, filters] for each place."""
    return TensorType(weights.dtype, (product(item.span for item in transforms), weights.shape[1], weights.shape[0]))


@transform_filters.means
def _(weights: Array, *, transforms: Transforms) -> Array:
    matrix: Any = np.ones((1, 1))
    for transform in transforms:
        matrix = np.kron(matrix, transform.filter_matrix())
    filters, channels = weights.shape[:2]
    return (matrix @ weights.reshape(filters, channels, -1).T.reshape(-1, channels * filters)).reshape(
        -1, channels, filters
    )


@primitive
def winograd_conv(
    x: Value,
    panels: Value,
    corrections: Value | None = None,
    signs: Value | None = None,
    *,
    shape: Shape,
    placement: Placement,
    tile: Tile,
    transforms: Transforms,
    segments: int = 1,
    phases: tuple[int, ...] = (),
    fill: int = 0,
) -> Any:
    """`panels` is [panels, places, channels, tile width], in the dtype of transformed data.

    The padding holds `fill`. A long filter of one axis comes in `segments`, one after the other along the
    channels, each of which applies to the next patch. A tile that crosses needs `corrections` of
    [panels, places, tile width]. Floats need `signs` from `pack_signs`, and the strides whose `phases`
    are now channels.
    """
    return TensorType(product_dtype(panels.dtype), shape)


def _flops(node: Node) -> Dimension:
    places = product(item.span for item in node.attributes["transforms"])
    return (
        2
        * product(patch_grid(node))
        * places
        * node.attributes["segments"]
        * node.inputs[0].shape[-1]
        * node.output.shape[-1]
    )


@kernel(winograd_conv, in_memory=[1, 2, 3], bytes_in_memory=True, flops=_flops)
def convolve(context: KernelContext, *, tile: Tile, **others: Any) -> None:
    machine, (panels, places, steps, _), channels = (
        context.machine,
        context.inputs[1].shape,
        context.inputs[0].shape[-1],
    )
    grid = patch_grid(context.node)
    total, usual = let(product(grid)), size_hint(grid[0], 1) * math.prod(size_hint(size, 12) for size in grid[1:])
    cycles = places * product_cycles(tile, total, steps, context.shape[-1])
    most = maximum(machine.level2_bytes // 2 // (4 * places * channels), 4 * tile.rows)
    by_rows = usual >= 3 * tile.rows * machine.threads
    if by_rows or machine.threads <= MOST_REPEATS:
        runs = split(
            total,
            tile.rows,
            tasks_wanted(machine, cycles, each=1) if by_rows else 1,
            most if by_rows else maximum(most, usual),
            machine.threads if by_rows else 1,
        )
        panel_parts = split(panels, 1, tasks_wanted(machine, cycles, runs.parts, 1))
        patches = Patches(context, runs.largest, shared=False)
        for (first_panel, panel_count), (first, count) in share(machine, cycles, panel_parts, runs):
            for slot in loop(count + lookahead(context.node)):
                patches.transform(first + slot, slot)
            for panel in loop(panel_count):
                patches.finish(first, count, let(first_panel + panel, panels))
        return
    # Many threads and few patches: the threads transform the patches together, and split the filters.
    runs = split(total, tile.rows, 1, 3 * tile.rows * machine.threads + tile.rows)
    patches = Patches(context, runs.largest, shared=True)
    for run in loop(runs.parts):
        first, count = runs.part(run)
        for ((slot, _),) in share(machine, count * places * channels, each(count + lookahead(context.node))):
            patches.transform(first + slot, slot)
        for ((panel, _),) in share(machine, cycles, each(panels)):
            patches.finish(first, count, panel)
