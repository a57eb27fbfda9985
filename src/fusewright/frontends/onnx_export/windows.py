"""Spellings of convolutions and pools."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.frontends.onnx_export.steps import Wire
from fusewright.frontends.onnx_export.writer import Spelled, Writer, expect, spells
from fusewright.ir import Array, Dimension, Node, Shape, Value, is_float
from fusewright.ir.dimensions import at_most, maximum, product
from fusewright.ops.reductions import identity_element
from fusewright.ops.windows import pool_placement, same_padding, window_counts


def window_attributes(x: Value, window: Shape, placement: Mapping[str, Any]) -> dict[str, Any]:
    """ONNX's attributes for where the windows lie. Padding that varies is `auto_pad` if it follows that rule."""
    strides, dilations, low, high = (placement[name] for name in ("strides", "dilations", "low", "high"))
    attributes = {
        "kernel_shape": window if _fixed(window) else None,
        "strides": strides,
        "dilations": dilations if max(dilations) > 1 else None,
    }
    if not _fixed(low + high) and max(dilations) == 1:  # ONNX Runtime has no automatic padding with dilations.
        halves = same_padding(x.shape[2:], window, strides, dilations)
        if (low, high) in (halves, halves[::-1]):
            return {**attributes, "auto_pad": "SAME_UPPER" if (low, high) == halves else "SAME_LOWER"}
    return {**attributes, "pads": low + high}


def _fixed(sizes: Shape) -> bool:
    return all(isinstance(size, int) for size in sizes)


def _padded(x: Value, placement: Mapping[str, Sequence[Dimension]], fill: Array | None = None) -> Value:
    return ops.pad(x, fill, low=(0, 0, *placement["low"]), high=(0, 0, *placement["high"]))


@spells(ops.conv)
def _(writer: Writer, node: Node) -> Spelled:
    x, weights, bias = node.inputs
    attributes = window_attributes(x, weights.shape[2:], node.attributes)
    if not _fixed(attributes.get("pads", ())):
        x, attributes["pads"] = _padded(x, node.attributes), None
    return writer.emit("Conv", x, weights, bias, group=node.attributes["groups"], **attributes)


@spells(ops.conv_transpose)
def _(writer: Writer, node: Node) -> Spelled:
    (x, weights, bias), low, high = node.inputs, node.attributes["low"], node.attributes["high"]
    attributes = window_attributes(x, weights.shape[2:], {**node.attributes, "low": (), "high": ()})
    attributes["group"] = node.attributes["groups"]
    extra = tuple(maximum(-size, 0) for size in high)
    cuts = tuple(maximum(size, 0) for size in low + high)
    if _fixed(low + high) and min(low) >= 0 and not any(map(at_most, node.attributes["strides"], extra)):
        attributes |= {"pads": cuts, "output_padding": extra if any(extra) else None}
        return writer.emit("ConvTranspose", x, weights, bias, **attributes)
    shape = node.output.shape
    full = (*shape[:2], *map(sum, zip(shape[2:], low, high, strict=True)))
    result = writer.value(writer.emit("ConvTranspose", x, weights, **{**attributes, "pads": None}), full)
    result = _padded(result, {"low": [maximum(-size, 0) for size in low], "high": extra})
    result = ops.slice(result, starts=(0, 0, *cuts[: len(low)]), sizes=shape)
    return result if bias is None else result + ops.along_axis(bias, 1, result.rank)


def _placement(node: Node) -> dict[str, Any]:
    """A pool's attributes with the overhang of `ceil_mode` as padding."""
    given = {name: item for name, item in node.attributes.items() if name != "count_padding"}
    return pool_placement(node.inputs[0].shape[2:], **given)


def _emit_pool(writer: Writer, op_type: str, node: Node, count_padding: bool = False) -> Wire | None:
    (x,), placement, ceil_mode = node.inputs, _placement(node), None
    overhangs = not all(map(at_most, placement["high"], node.attributes["high"]))
    if node.attributes["ceil_mode"] and (not _fixed(placement["high"]) or (overhangs and count_padding)):
        expect(not count_padding or writer.opset >= 22, "AveragePool that counts the padding but no overhang")
        placement, ceil_mode = dict(node.attributes), 1
        rounded_up = tuple(
            after + step - 1 for after, step in zip(placement["high"], placement["strides"], strict=True)
        )
        inferred = window_counts(x.shape[2:], **{**_placement(node), "high": rounded_up})
        if any(isinstance(n, int) and n != size for n, size in zip(inferred, node.output.shape[2:], strict=True)):
            expect(writer.opset >= 22, "pool that leaves out a window which starts in the padding")
    attributes = window_attributes(x, placement["window"], placement)
    pairs = zip(attributes.get("pads", ()), placement["window"] * 2, strict=False)
    if not all(at_most(size + 1, taps) for size, taps in pairs):
        return None  # ONNX Runtime wants the padding shorter than the window.
    return writer.emit(op_type, x, ceil_mode=ceil_mode, count_include_pad=1 if count_padding else None, **attributes)


@spells(ops.max_pool)
def _(writer: Writer, node: Node) -> Spelled:
    return _emit_pool(writer, "MaxPool", node)


@spells(ops.average_pool)
def _(writer: Writer, node: Node) -> Spelled:
    padded = any(size != 0 for size in node.attributes["low"] + node.attributes["high"])
    return _emit_pool(writer, "AveragePool", node, node.attributes["count_padding"] and padded)


@spells(ops.max_pool, ops.sum_pool)
def _(writer: Writer, node: Node) -> Spelled:
    """On an input that is padded beforehand: ONNX's pool, or else strided slices combined along each axis in turn."""
    (x,), placement, adds = node.inputs, _placement(node), node.op is ops.sum_pool
    x = _padded(x, placement, np.array(identity_element("add" if adds else "maximum", x.dtype), x.dtype))
    window, strides, dilations = placement["window"], placement["strides"], placement["dilations"]
    if is_float(x.dtype) and (max(dilations) == 1 or writer.opset >= (19 if adds else 10)):
        attributes = window_attributes(x, window, {**placement, "low": (), "high": ()}) | {"pads": None}
        pooled = writer.value(writer.emit("AveragePool" if adds else "MaxPool", x, **attributes), node.output.shape)
        return pooled * product(window) if adds else pooled
    for axis, (taps, step, gap) in enumerate(zip(window, strides, dilations, strict=True), 2):
        span = (node.output.shape[axis] - 1) * step + 1
        parts = [ops.slice_axis(x, axis, tap * gap, tap * gap + span, step) for tap in range(taps)]
        x = reduce(ops.add if adds else ops.maximum, parts)
    return x
