"""Kernels in place of the composites that select or sample by data. Without vectors, their definitions serve."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fusewright import ops
from fusewright.ir import Graph, Node, Op, Value, is_float
from fusewright.ir.dimensions import minimum
from fusewright.kernels.selection.compaction import compacted_positions
from fusewright.kernels.selection.sorting import partial_argsort
from fusewright.kernels.selection.suppression import NO_BOX, kept_boxes
from fusewright.lower.passes import Lowering, by_op
from fusewright.lower.simplify import expand_composites
from fusewright.machine import Machine
from fusewright.machine.variants import variant
from fusewright.ops.selection import filled_up, packed_suppression, unravel

COMPACTION = variant("compaction", "Finds the positions of true elements eight at a time, by a table.")
GREEDY_SUPPRESSION = variant("greedy_suppression", "Suppresses the boxes of each class in one kernel.")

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


LOWERINGS: dict[Op, Lowering] = {
    ops.top_k: _top_k,
    ops.packed_positions: _positions,
    packed_suppression: _suppression,
}


def lower_data_dependent(graph: Graph, machine: Machine, keep: Callable[[Node], bool]) -> Graph:
    """Also spells out the composites around them, but for those to `keep`."""
    if machine.lanes == 1:
        return graph
    return by_op(LOWERINGS)(expand_composites(graph, lambda node: node.op in LOWERINGS or keep(node)))
