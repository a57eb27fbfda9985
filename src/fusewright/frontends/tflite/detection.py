"""Non-maximum suppression, alone and as the custom operator that ends an SSD detector.

The results have fixed sizes and are filled up with zeros, so they also work in C.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from fusewright import ops
from fusewright.frontends.shape_arithmetic import sizes
from fusewright.frontends.tflite.conversion import CONVERTERS
from fusewright.frontends.tflite.model import Operator, Tensor
from fusewright.frontends.tflite.scaling import real_value
from fusewright.ir import Dimension, Value
from fusewright.ops.movement import pad_axis

DROPPED = -math.inf
"""The score of a box that is no longer a candidate."""


def _columns(x: Value) -> list[Value]:
    return [ops.gather(x, np.array(column), axis=-1) for column in range(4)]


def _overlaps(corners: Sequence[Value], box: Value) -> Value:
    """The intersection over the union of each box with one of them. `corners` are the top, left, bottom and right."""
    top, left, bottom, right = corners

    def shared(low: Value, high: Value) -> Value:
        return ops.maximum(ops.minimum(high, ops.gather(high, box)) - ops.maximum(low, ops.gather(low, box)), 0)

    common, areas = shared(top, bottom) * shared(left, right), (bottom - top) * (right - left)
    return ops.where(common > 0, common / (areas + ops.gather(areas, box) - common), 0)


def _pick_greedily(
    corners: Sequence[Value],
    scores: Value,
    count: Dimension,
    suppress: Callable[[Value, Value], Value],
    per_class: Dimension,
) -> Sequence[Value]:
    """The classes, boxes and scores of the best `count` of `scores`, which are [classes, boxes].

    After each pick, `suppress(scores, overlaps)` lowers the scores of its class. Missing picks score `DROPPED`.
    """
    classes, boxes = scores.shape

    def step(_: Value, left: Value, taken: Value) -> list[Value]:
        best = ops.argmax(ops.flattened(left), axis=0)
        label, box = best / boxes, ops.remainder(best, boxes)
        is_own = ops.unsqueeze(ops.equal(ops.iota(size=classes), label), 1)
        taken = taken + ops.as_dtype(is_own, np.int64)
        is_out = ops.equal(ops.iota(size=boxes), box) | (taken >= per_class)
        lowered = ops.where(is_own, ops.where(is_out, DROPPED, suppress(left, _overlaps(corners, box))), left)
        return [ops.constant(True), lowered, taken, label, box, ops.gather(ops.flattened(left), best)]

    return ops.while_loop(step, [scores, ops.full((classes, 1), 0, np.int64)], count)[2:]


@CONVERTERS("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def _non_max_suppression(
    _: Operator,
    boxes: Tensor,
    scores: Tensor,
    limit: Tensor,
    overlap: Tensor,
    least: Tensor,
    sigma: Tensor | None = None,
) -> list[Value]:
    """With a positive `sigma`, boxes that overlap a pick by less than the limit lose some of their score."""

    def above_least(x: Value) -> Value:
        return ops.where(x > least.value, x, DROPPED)

    def suppress(x: Value, overlaps: Value) -> Value:
        if sigma:
            x = above_least(x * ops.exp(overlaps * overlaps * ops.where(sigma.value > 0, -0.5 / sigma.value, 0)))
        return ops.where(overlaps >= overlap.value, DROPPED, x)

    # A spare box that is never picked lets the list be empty.
    (y, x, other_y, other_x), (count,) = _columns(pad_axis(boxes.value, 0, 0, 1)), sizes(limit.value)
    corners = [extreme(*pair) for extreme in (ops.minimum, ops.maximum) for pair in ((y, other_y), (x, other_x))]
    candidates = ops.pad(above_least(scores.value), DROPPED, low=[0], high=[1])
    picks, picked_scores = _pick_greedily(corners, ops.unsqueeze(candidates, 0), count, suppress, count)[1:]
    found = picked_scores > DROPPED
    indices, total = ops.as_dtype(ops.where(found, picks, 0), np.int32), ops.reduce_sum(ops.as_dtype(found, np.int32))
    return [indices, ops.where(found, picked_scores, 0), total] if sigma else [indices, total]


def _decoded(operator: Operator, encodings: Value, anchors: Value) -> list[Value]:
    """Corners, from centres and sizes that are relative to those of the anchors."""
    y, x, h, w = (
        item / operator.option(f"{name}_scale") for item, name in zip(_columns(encodings), "yxhw", strict=True)
    )
    anchor_y, anchor_x, anchor_h, anchor_w = _columns(anchors)
    y, x, h, w = y * anchor_h + anchor_y, x * anchor_w + anchor_x, ops.exp(h) * anchor_h, ops.exp(w) * anchor_w
    return [y - h / 2, x - w / 2, y + h / 2, x + w / 2]


@CONVERTERS("CUSTOM TFLite_Detection_PostProcess")
def _detections(operator: Operator, encodings: Tensor, predictions: Tensor, anchors: Tensor) -> list[Value]:
    """Boxes, classes, scores and their number. Unless `use_regular_nms`, a box competes by its best class alone."""
    operator.options_read.update(("_output_quantized", "_output_types", "_output_shapes"))  # The converter's notes.
    operator.options_read.add("_support_output_type_float_in_quantized_op")
    corners = _decoded(operator, ops.squeeze(real_value(encodings), 0), real_value(anchors))
    count, classes = operator.option("max_detections"), operator.option("num_classes")
    per_box, per_class = operator.option("max_classes_per_detection"), operator.option("detections_per_class", 100)
    least, overlap = operator.option("nms_score_threshold"), operator.option("nms_iou_threshold")
    scores = ops.squeeze(real_value(predictions), 0)
    scores = ops.slice_axis(scores, 1, scores.shape[1] - classes, scores.shape[1])  # The background comes first.

    def pick(x: Value, limit: int) -> Sequence[Value]:
        candidates = ops.where(x >= least, x, DROPPED)
        return _pick_greedily(corners, candidates, count, lambda x, iou: ops.where(iou > overlap, DROPPED, x), limit)

    if operator.option("use_regular_nms", False):
        labels, boxes, best = pick(ops.move_axis(scores, 1, 0), per_class)
        labels, chosen, padded_axis = ops.unsqueeze(labels, 1), ops.unsqueeze(best, 1), 0
    else:
        _, boxes, best = pick(ops.unsqueeze(ops.reduce_max(scores, axes=1), 0), count)
        (chosen, labels), padded_axis = ops.top_k(ops.gather(scores, boxes), count=min(per_box, classes)), 1
    found = best > DROPPED

    def listed(x: Value) -> Value:
        """From [picks, classes of each, ...] to [1, count * per_box, ...]."""
        x = ops.where(ops.along_axis(found, 0, x.rank), ops.as_dtype(x, np.float32), 0)
        missing = per_box - x.shape[1] if padded_axis else count * (per_box - 1)
        return ops.reshape(pad_axis(x, padded_axis, 0, missing), shape=(1, count * per_box, *x.shape[2:]))

    places = ops.broadcast_to(ops.unsqueeze(ops.gather(ops.stack(corners, 1), boxes), 1), shape=(*labels.shape, 4))
    total = ops.reduce_sum(ops.as_dtype(found, np.float32), keepdims=True)
    return [listed(places), listed(labels), listed(chosen), total]
