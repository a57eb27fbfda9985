"""Kernels in place of the composites that select, sample or transform. Without vectors, their definitions serve."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from fusewright import ops
from fusewright.ir import Graph, Node, Op, Value, is_float, topological_order
from fusewright.ir.dimensions import minimum
from fusewright.kernels.elementwise import stored
from fusewright.kernels.fourier import radices_of, transformed_rows
from fusewright.kernels.gather import gathered_from_rows
from fusewright.kernels.interleave import interleaved_pairs
from fusewright.kernels.roi_align import aligned_bins
from fusewright.kernels.sampling import interpolated_points
from fusewright.kernels.selection.compaction import compacted_positions
from fusewright.kernels.selection.sorting import partial_argsort
from fusewright.kernels.selection.suppression import NO_BOX, kept_boxes
from fusewright.lower.passes import Lowering, by_op
from fusewright.lower.simplify import expand_composites
from fusewright.machine import Machine, costs
from fusewright.machine.costs import size_hint
from fusewright.machine.variants import variant
from fusewright.ops.fourier import fourier_rows, in_two_steps, power_of_two_rows, roots_of_unity
from fusewright.ops.resize import weighted_taps
from fusewright.ops.sampling import align_regions, sample_points
from fusewright.ops.selection import filled_up, packed_suppression, unravel

COMPACTION = variant("compaction", "Finds the positions of true elements eight at a time, by a table.")
GREEDY_SUPPRESSION = variant("greedy_suppression", "Suppresses the boxes of each class in one kernel.")
PREFETCHED_GATHER = variant("prefetched_gather", "Fetches the next row while it gathers elements from this one.")
SAMPLING = variant("sampling", "Interpolates all channels at a vector of points in one kernel.")
NHWC_SAMPLING = variant("nhwc_sampling", "Samples an image with its channels last, so that taps are whole vectors.")
COPIED_IMAGE = variant("copied_image", "Each thread samples its own NHWC copy of an image of few channels.")
ROI_ALIGN = variant("roi_align", "Pools each bin of a region in one kernel, with its own number of samples.")
FFT = variant("fft", "Transforms by butterflies, with a row in each lane, instead of by matrix products.")
TRANSPOSED_FILTER = variant("transposed_filter", "Resamples the last axis of an image between two transposes.")
INTERLEAVED_PAIRS = variant("interleaved_pairs", "Stacks two tensors along a new last axis by shuffles.")

FLOATS = (np.float32, np.float64)


def _top_k(node: Node, x: Value) -> list[Value] | None:
    axis, largest = node.attributes["axis"], node.attributes["largest"]
    count = node.outputs[0].shape[axis]
    if count == 1 and (largest or not is_float(x.dtype)):  # The definition makes it an argmax or an argmin.
        return None
    indices = partial_argsort(x, axis=axis, descending=largest, count=count)
    return [ops.gather_elements(x, indices, axis=axis), indices]


def _positions(node: Node, mask: Value) -> list[Value] | None:
    return list(compacted_positions(mask)) if COMPACTION.chosen() else None


def _suppression(
    node: Node, boxes: Value, scores: Value, limit: Value, overlap: Value, threshold: Value | None = None
) -> list[Value] | None:
    if boxes.dtype not in FLOATS or scores.dtype not in FLOATS or not GREEDY_SUPPRESSION.chosen():
        return None
    batch, _, length = scores.shape
    if limit.constant is None:
        most = ops.as_size(ops.clip(ops.as_dtype(ops.reshape(limit, shape=()), np.int64), 0, length))
    else:
        most = minimum(min(max(int(limit.constant.item()), 0), np.iinfo(np.int32).max), length)
    overlap, threshold = ops.reshape(overlap, shape=()), threshold and ops.reshape(threshold, shape=())
    boxes = ops.assume_shape(boxes, shape=(batch, length, 4))
    kept = kept_boxes(boxes, scores, overlap, threshold, centred=node.attributes["centred"], limit=most)
    packed, count = compacted_positions(ops.flattened(kept) > NO_BOX)
    positions = ops.slice_axis(packed, 0, 0, ops.as_size(count))
    numbers = ops.as_dtype(ops.gather(ops.flattened(kept), positions), np.int64)
    return [filled_up(ops.stack([*unravel(positions, kept.shape)[:2], numbers], 1), 0, scores.size), count]


def _gather_in_rows(node: Node, x: Value, indices: Value) -> Value | None:
    shape = node.output.shape
    if node.attributes["axis"] != x.rank - 1 or x.rank < 2 or len(shape) != x.rank:
        return None
    length, picked = size_hint(x.shape[-1]), size_hint(shape[-1])
    is_dense = costs.SHORT_ROW <= length <= costs.LONGEST_PREFETCHED_ROW and 16 * picked >= length
    is_large = math.prod(map(size_hint, x.shape)) >= costs.SMALLEST_PREFETCHED_GATHER
    if not PREFETCHED_GATHER.chosen(is_dense and is_large and (node.op is ops.gather_elements or _may_jump(indices))):
        return None
    return gathered_from_rows(x, ops.broadcast_to(indices, shape=shape))


def _may_jump(indices: Value) -> bool:
    """Indices that come from sizes, as those of a resize do, go along the row, and are better fused."""
    if indices.constant is not None:
        return bool((np.asarray(indices.constant)[1:] < np.asarray(indices.constant)[:-1]).any())
    nodes = topological_order([indices], lambda value: value.node is None, lambda symbol: None)
    return any(value.node is None for value in (indices, *(item for node in nodes for item in node.operands)))


def _all_of_one_float(*values: Value) -> bool:
    return values[0].dtype in FLOATS and all(value.dtype == values[0].dtype for value in values)


def _sample_points(node: Node, x: Value, *places: Value) -> Value | None:
    if not _all_of_one_float(x, *places) or 0 in x.shape or not SAMPLING.chosen():
        return None
    pixels = math.prod(size_hint(size, costs.USUAL_SIDE) for size in x.shape[2:])
    has_channels = size_hint(x.shape[1], costs.USUAL_CHANNELS) >= costs.FEWEST_SAMPLED_CHANNELS
    has_points = costs.PIXELS_FOR_A_SAMPLE * size_hint(places[0].shape[1], pixels) >= pixels
    if not NHWC_SAMPLING.chosen(has_channels and has_points):
        return interpolated_points(x, *places, channels_last=False, **node.attributes)
    # Reading at random what another core has just written is slow, and a copy of few channels is cheap.
    has_few = isinstance(x.shape[1], int) and 1 < x.shape[1] <= costs.LONGEST_INTERLEAVED_AXIS
    copies = has_few and COPIED_IMAGE.chosen(pixels * size_hint(x.shape[1]) <= costs.LARGEST_COPIED_IMAGE)
    image = x if copies else ops.move_axis(x, 1, -1)
    sampled = interpolated_points(image, *places, channels_last=True, copies=copies, **node.attributes)
    return ops.move_axis(sampled, -1, 1)


def _align_regions(node: Node, x: Value, images: Value, *edges: Value) -> Value | None:
    if not _all_of_one_float(x, *edges) or 0 in x.shape or not ROI_ALIGN.chosen():
        return None
    return ops.move_axis(aligned_bins(ops.move_axis(x, 1, -1), images, *edges, **node.attributes), -1, 1)


def _weighted_taps(node: Node, x: Value, taps: Value, weights: Value) -> Value | None:
    """Along the last axis each lane would read its own taps. With that axis moved, a tap is a whole vector."""
    if node.attributes["axis"] != x.rank - 1 or x.rank < 2:
        return None
    if not TRANSPOSED_FILTER.chosen(size_hint(x.shape[-2]) >= costs.SHORT_ROW // 4):
        return None
    return ops.move_axis(weighted_taps(stored(ops.move_axis(x, -1, -2)), taps, weights, axis=x.rank - 2), -1, -2)


def _by_butterflies(real: Value, imaginary: Value) -> list[Value]:
    length = real.shape[1]
    if isinstance(length, int):
        roots = ops.constant(np.exp(-2j * np.pi * np.arange(length) / length).view(np.float64).reshape(length, 2))
    else:
        roots = ops.stack(roots_of_unity(length), 1)
    parts = transformed_rows(real, imaginary, roots)
    return [ops.squeeze(ops.slice_axis(parts, 0, part, part + 1), 0) for part in (0, 1)]


def _fourier_rows(node: Node, real: Value, imaginary: Value) -> Sequence[Value] | None:
    rows, length = real.shape
    if not isinstance(length, int):
        if not FFT.chosen():
            return None
        if node.op is power_of_two_rows:
            return _by_butterflies(real, imaginary)
        size = ops.as_value(length, np.int64)
        return ops.if_else(
            ops.equal(size & size - 1, 0),
            lambda: _by_butterflies(real, imaginary),
            lambda: node.op.expand(node, (real, imaginary)),
        )
    if length < 2 or math.prod(radices := radices_of(length)) != length or not FFT.chosen():
        return None
    if length > (costs.LONGEST_FFT if size_hint(rows) > 2 else costs.LONGEST_LONE_FFT):
        return in_two_steps((real, imaginary), math.prod(radices[::2]))
    return _by_butterflies(real, imaginary)


def _concatenate(node: Node, *parts: Value) -> Value | None:
    result = node.output
    if len(parts) != 2 or node.attributes["axis"] != result.rank - 1 or any(part.shape[-1] != 1 for part in parts):
        return None
    is_large = math.prod(map(size_hint, result.shape)) >= costs.FEWEST_INTERLEAVED
    applies = (
        result.dtype in FLOATS and parts[0].shape == parts[1].shape and all(part.constant is None for part in parts)
    )
    return interleaved_pairs(*parts) if applies and INTERLEAVED_PAIRS.chosen(is_large) else None


LOWERINGS: dict[Op, Lowering] = {
    ops.top_k: _top_k,
    ops.packed_positions: _positions,
    packed_suppression: _suppression,
    sample_points: _sample_points,
    align_regions: _align_regions,
    fourier_rows: _fourier_rows,
    power_of_two_rows: _fourier_rows,
    weighted_taps: _weighted_taps,
}
LAST_LOWERINGS: dict[Op, Lowering] = {
    ops.gather: _gather_in_rows,
    ops.gather_elements: _gather_in_rows,
    ops.concatenate: _concatenate,
}
"""For primitives, which stay as they are where these do not apply."""


def lower_data_dependent(graph: Graph, machine: Machine, keep: Callable[[Node], bool]) -> Graph:
    """Also spells out the composites around them, but for those to `keep`."""
    if machine.lanes == 1:
        return graph

    def lowered(node: Node, *inputs: Value | None) -> Sequence[Value] | Value:
        return LOWERINGS[node.op](node, *inputs) or node.op.expand(node, inputs)

    while True:  # A lowering or a definition may hold more of them.
        graph = expand_composites(graph, lambda node: node.op in LOWERINGS or keep(node))
        if not any(node.op in LOWERINGS for node in graph.nodes):
            return by_op(LAST_LOWERINGS)(graph)
        graph = by_op(dict.fromkeys(LOWERINGS, lowered))(graph)
