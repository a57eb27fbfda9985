"""Spellings of `resize`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusewright import ops
from fusewright.frontends.onnx_export.writer import Spelled, Writer, expect, spells
from fusewright.ir import Node, Value
from fusewright.ops.resize import resize

COORDINATES_SINCE = {"half_pixel_symmetric": 19}


def _for_all_axes(entries: Value, places: Sequence[int], others: Sequence[float]) -> Value:
    """The vector `others` with `entries` at `places`."""
    table = np.array(others, entries.dtype)
    if entries.constant is not None:
        table[list(places)] = entries.constant
        return ops.constant(table)
    if list(places) == list(range(len(table))):
        return entries
    order = np.arange(len(table)) + len(places)
    order[list(places)] = range(len(places))
    return ops.gather(ops.concatenate(entries, table, axis=0), order)


def _scales(node: Node) -> Value | None:
    """One scale for every axis, if the node has scales or whole ones give its sizes."""
    (x, scales, _), axes, sizes = node.inputs, node.attributes["axes"], node.attributes["sizes"]
    if scales is None and node.attributes["keep_aspect_ratio_policy"] == "stretch":
        factors = [size // x.shape[axis] for axis, size in zip(axes, sizes, strict=True)]
        spans = zip(axes, sizes, factors, strict=True)
        if all(isinstance(n, int) and 0 < n < 2**10 and size == n * x.shape[axis] for axis, size, n in spans):
            scales = ops.constant(factors, np.float32)
    return scales and _for_all_axes(ops.as_dtype(scales, np.float32), axes, [1] * x.rank)


@spells(resize)
def _(writer: Writer, node: Node) -> Spelled:
    (x, _, roi), options = node.inputs, dict(node.attributes)
    axes, sizes, coordinates = options.pop("axes"), options.pop("sizes"), options["coordinate_transformation_mode"]
    known = writer.opset >= COORDINATES_SINCE.get(coordinates, 11)
    if coordinates == "tf_half_pixel_for_nn":  # It would shift the other axes too.
        known = known and writer.opset < 13 and len(axes) == x.rank
    expect(known, f"Resize by {coordinates}")
    attributes = {
        name: int(item) if isinstance(item, bool) else item if isinstance(item, str) else float(item)
        for name, item in options.items()
        if item != resize.defaults[name]
    }
    scales = _scales(node)
    if scales is None and options["keep_aspect_ratio_policy"] != "stretch":
        return writer.emit("Resize", x, roi, None, writer.vector(sizes), axes=axes, **attributes)
    attributes.pop("keep_aspect_ratio_policy", None)
    roi = roi and _for_all_axes(roi, [*axes, *(axis + x.rank for axis in axes)], [0] * x.rank + [1] * x.rank)
    absent = np.zeros(0, np.float32) if writer.opset < 13 else None
    shape = None if scales else writer.vector(node.output.shape)
    return writer.emit("Resize", x, roi or absent, scales or absent, shape, **attributes)


@spells(resize)
def upsample(writer: Writer, node: Node) -> Spelled:
    """Before opset 11 there is one rule for the places of the samples."""
    x, options, scales = node.inputs[0], node.attributes, _scales(node)
    suits = options["mode"] == "linear" or (options["mode"], options["nearest_mode"]) == ("nearest", "floor")
    plain = options["coordinate_transformation_mode"] == "asymmetric" and not options["antialias"]
    if writer.opset > 10 or not (suits and plain) or scales is None:
        return None
    if scales.constant is None or (scales.constant < 1).any():
        return None  # The old ops do not shrink, or do so by another rule.
    factors = scales if writer.opset >= 9 else scales.constant.tolist()
    return writer.emit("Resize" if writer.opset == 10 else "Upsample", x, scales=factors, mode=options["mode"])
