"""Winograd convolution on NHWC images.

Patches of the input are transformed, each place in a patch gets a matrix product over the channels, and a second
transform gives a block of results. This goes through the image in runs of patches that fit the cache.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from fusewright.codegen.language import BOOL, THREAD, all_of, below, choose, let, loop, mark, otherwise, same, when
from fusewright.ir import Array, Dimension, Node, Shape, TensorType, Value, primitive
from fusewright.ir.dimensions import maximum, product
from fusewright.kernels.context import KernelContext, kernel
from fusewright.kernels.conv.input_bands import Placement
from fusewright.kernels.conv.winograd.patches import WINOGRAD, Patches, lookahead, patch_grid
from fusewright.kernels.conv.winograd.transforms import Transform
from fusewright.kernels.gemm.tiles import Tile, product_dtype
from fusewright.kernels.tasks import Split, each, share, size_if, split, tasks_wanted, threads_of
from fusewright.machine.costs import MOST_REPEATED_TRANSFORMS, gemm_cycles
from fusewright.machine.variants import variant

SHARED_TRANSFORM = variant(
    "winograd_shared_transform", "Threads that split the filters transform the patches together."
)

Transforms = tuple[Transform, ...]


@primitive
def transform_filters(weights: Value, *, transforms: Transforms) -> TensorType:
    """Constant weights of [filters, channels, *window], as a matrix of [channels, filters] for each place."""
    return TensorType(weights.dtype, (product(item.span for item in transforms), weights.shape[1], weights.shape[0]))


@transform_filters.means
def _(weights: Array, *, transforms: Transforms) -> Array:
    matrix: Array = np.ones((1, 1))
    for transform in transforms:
        matrix = np.kron(matrix, transform.filter_matrix())
    filters, channels = weights.shape[:2]
    taps, result = weights.reshape(filters, channels, -1).T, np.empty((len(matrix), channels, filters), weights.dtype)
    step = max(2**13 // filters, 1)  # So that the float64 products stay in the cache.
    for start in range(0, channels, step):
        result[:, start : start + step] = np.tensordot(matrix, taps[:, start : start + step], 1)
    return result


@primitive
def winograd_conv(
    x: Value,
    panels: Value,
    corrections: Value | None = None,
    direct_panels: Value | None = None,
    channel_weights: Value | None = None,
    image: Value | None = None,
    *,
    shape: Shape,
    placement: Placement,
    tile: Tile,
    transforms: Transforms,
    segments: int = 1,
    fill: int = 0,
    saving: Dimension = 1,
) -> TensorType:
    """`panels` is [panels, places, channels, tile width], in the dtype of transformed data. The padding holds `fill`.

    Under a stride, `x` is padded already and has the stride's phases among its channels. A long filter of one axis
    comes in `segments`, one after the other along the channels, each of which applies to the next patch. A tile with
    the inner-product trick needs `corrections` of [panels, places, tile width].

    Floats need the guard's `channel_weights`, the filters packed for the direct form, and under a stride the `image`
    that `x` rearranges. They go directly throughout if the run's sizes leave no `saving` of cycles.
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


@kernel(winograd_conv, in_memory=[1, 2, 3, 4], bytes_in_memory=True, flops=_flops)
def convolve(context: KernelContext, *, tile: Tile, saving: Dimension, **others: object) -> None:
    (panels, places, steps, _), channels = context.inputs[1].shape, context.inputs[0].shape[-1]
    machine, threads, total = context.machine, threads_of(context.machine), let(product(patch_grid(context.node)))
    cycles = places * gemm_cycles(tile.lanes, total, steps, context.shape[-1])
    # Threads split the patches if each gets enough to pay for reading all the filters, and otherwise the filters.
    enough = 3 * tile.rows * threads
    most = maximum(machine.level2_bytes // 2 // (4 * places * channels), 4 * tile.rows)
    is_tall, for_threads = below(enough - 1, total), tasks_wanted(machine, cycles, each=1)
    wanted = size_if(is_tall, for_threads, tasks_wanted(machine, cycles, panels, 1))
    runs = split(total, tile.rows, wanted, size_if(is_tall, most, maximum(most, enough)), size_if(is_tall, threads, 1))
    panel_parts = split(panels, 1, tasks_wanted(machine, cycles, runs.parts, 1))
    # Many threads with the same patches transform them together, in a stage of its own.
    together = size_if(SHARED_TRANSFORM.wanted(below(MOST_REPEATED_TRANSFORMS, panel_parts.parts)), 1, 0)
    patches = Patches(context, runs.largest, size_if(same(together, 1), runs.parts, threads))
    multiplies = WINOGRAD.wanted(below(0, saving)) if patches.guard else True
    for stage in loop(1 + together):
        for (part, _), (run, _) in share(machine, cycles, each(panel_parts.parts), each(runs.parts)):
            (first, count), (first_panel, panel_count) = runs.part(run), panel_parts.part(part)
            store = size_if(same(together, 1), run, THREAD.dimension if machine.threaded else 0)
            with when(all_of(multiplies, same(stage, 0))):
                slots = Split(count + lookahead(context.node), 1, 1 + together * (panel_parts.parts - 1))
                start, length = slots.part(part * together)
                for step in loop(length):
                    patches.transform(store, first + start + step, start + step)
            with when(below(stage, together)):
                if together != 0:
                    mark(SHARED_TRANSFORM)
            with otherwise():
                worth = partial(patches.are_worth_multiplying, store, first, count)
                multiplied = choose(multiplies, worth, lambda: False, BOOL)
                for step in loop(panel_count):
                    panel = let(first_panel + step, panels)
                    with when(multiplied):
                        patches.multiply(store, count, runs.remainder, panel)
                    for slot in loop(count):
                        patches.finish(store, first + slot, slot, panel, multiplied)
