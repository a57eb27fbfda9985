"""Spellings of the ops that pick some elements of a tensor.

Where data decides how many, our op fills its result up to a fixed size and a slice drops the filling. ONNX's op gives
just that slice.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusewright import ops
from fusewright.frontends.onnx_export.movement import zeros
from fusewright.frontends.onnx_export.steps import Wire
from fusewright.frontends.onnx_export.writer import Spelled, Writer, expect, spells
from fusewright.ir import STRING, Dimension, Node, Value
from fusewright.ir.dimensions import at_most
from fusewright.ops.movement import replaced
from fusewright.ops.sampling import grid_sample
from fusewright.ops.selection import packed_suppression, packed_unique, top_k

UNIQUE_DTYPES = (np.float32, np.float64, np.int8, np.int64, STRING)
"""Those that ONNX Runtime has a kernel for."""


@spells(top_k)
def _(writer: Writer, node: Node) -> Spelled:
    axis, count = node.attributes["axis"], node.attributes["count"]
    largest = None if node.attributes["largest"] else 0
    return writer.emit_several("TopK", 2, node.inputs[0], writer.vector([count]), axis=axis, largest=largest)


@spells(grid_sample)
def _(writer: Writer, node: Node) -> Spelled:
    options = {**node.attributes, "align_corners": int(node.attributes["align_corners"])}
    if writer.opset < 20:
        if node.output.rank != 4:
            return None
        options["mode"] = {"linear": "bilinear", "cubic": "bicubic"}.get(options["mode"], options["mode"])
    return writer.emit("GridSample", *node.inputs, **options)


def _packed(writer: Writer, node: Node, wires: Sequence[Wire], axes: Sequence[int | None]) -> Spelled:
    """The node's results, given ONNX's, which lack the filling along these axes. The last result is their length."""
    place, axis = next((place, axis) for place, axis in enumerate(axes) if axis is not None)
    count = writer.emit("Gather", writer.emit("Shape", wires[place]), np.array(axis, np.int64))
    symbol = next((symbol for symbol, source in writer.sizes.sources.items() if source is node.outputs[-1]), None)
    size: Dimension = symbol.dimension if symbol else ops.as_size(writer.value(count, ()))
    results: list[Value | Wire] = []
    for value, wire, filled_axis in zip(node.outputs, wires, axes, strict=False):
        if filled_axis is None:
            results.append(wire)
            continue
        exact = writer.notes[_packed, value] = writer.value(wire, replaced(value.shape, filled_axis, size))
        writer.sizes.notice(exact)
        filling = ops.full(value.shape, zeros((), value.dtype))
        joined = ops.concatenate(exact, filling, axis=filled_axis)
        results.append(ops.slice_axis(joined, filled_axis, 0, value.shape[filled_axis]))
    return [*results, count]


@spells(ops.slice, first=True)
def without_filling(writer: Writer, node: Node) -> Spelled:
    if (exact := writer.notes.get((_packed, node.inputs[0]))) is None:
        return None
    spans = zip(*(node.attributes[name] for name in ("starts", "sizes", "steps")), exact.shape, strict=True)
    inside = all(step == 1 and at_most(start + size, length) for start, size, step, length in spans)
    return node.with_inputs([exact]).output if inside else None


@spells(ops.packed_positions)
def _(writer: Writer, node: Node) -> Spelled:
    return _packed(writer, node, [writer.emit("Squeeze", writer.emit("NonZero", node.inputs[0]), axes=[0])], [0])


@spells(packed_unique)
def _(writer: Writer, node: Node) -> Spelled:
    (x,), axis, order = node.inputs, node.attributes["axis"], None if node.attributes["ascending"] else 0
    expect(x.dtype in UNIQUE_DTYPES, f"Unique for {x.dtype.name}")
    wires = writer.emit_several("Unique", 4, x, axis=axis if x.rank > 1 else None, sorted=order)
    return _packed(writer, node, wires, [axis, 0, None, 0])


@spells(packed_suppression)
def _(writer: Writer, node: Node) -> Spelled:
    rows = writer.emit("NonMaxSuppression", *node.inputs, center_point_box=1 if node.attributes["centred"] else None)
    return _packed(writer, node, [rows], [0])
