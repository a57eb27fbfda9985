"""Spellings of gathers, scatters, sorting and reductions."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusewright import ops
from fusewright.frontends.onnx_export.slices import sliced_axes
from fusewright.frontends.onnx_export.steps import Wire
from fusewright.frontends.onnx_export.writer import Spelled, Writer, expect, spells
from fusewright.ir import Node, Value, is_float

REDUCTIONS = {
    ops.reduce_sum: "ReduceSum",
    ops.reduce_product: "ReduceProd",
    ops.reduce_max: "ReduceMax",
    ops.reduce_min: "ReduceMin",
    ops.reduce_mean: "ReduceMean",
}
SCATTER_REDUCTIONS = {None: None, "add": "add", "multiply": "mul", "maximum": "max", "minimum": "min"}


def _indices(indices: Value) -> Value:
    return indices if indices.dtype in (np.int32, np.int64) else ops.cast(indices, dtype=np.int64)


@spells(ops.checked_index)
def _(writer: Writer, node: Node) -> Spelled:
    """Gather counts from the end and checks the range, too."""
    return ops.gather(ops.iota(size=node.attributes["size"]), node.inputs[0])


@spells(ops.gather)
def _(writer: Writer, node: Node) -> Spelled:
    x, indices = node.inputs
    return writer.emit("Gather", x, _indices(indices), axis=node.attributes["axis"] or None)


def _top_k(writer: Writer, order: Value) -> tuple[Node, Sequence[Wire]] | None:
    """If `order` is all or the start of an `argsort`: that node, and TopK's values and indices."""
    sort, shape = order.node, order.shape
    if sort is not None and sort.op is ops.slice and (sorting := sort.inputs[0].node) and sorting.op is ops.argsort:
        axis = sorting.attributes["axis"]
        if sliced_axes(sort) == [axis] and (sort.attributes["starts"][axis], sort.attributes["steps"][axis]) == (0, 1):
            sort = sorting
    if sort is None or sort.op is not ops.argsort:
        return None
    axis, largest = sort.attributes["axis"], None if sort.attributes["descending"] else 0
    count = [shape[axis]] if writer.opset >= 10 else shape[axis]
    return sort, writer.emit_several("TopK", 2, sort.inputs[0], k=count, axis=axis, largest=largest)


@spells(ops.argsort, ops.slice, first=True)
def _(writer: Writer, node: Node) -> Spelled:
    found = _top_k(writer, node.output)
    return found and found[1][1]


@spells(ops.argsort)
def _(writer: Writer, node: Node) -> Spelled:
    (x,), axis = node.inputs, node.attributes["axis"]
    return (
        ops.argsort(-x, axis=axis, descending=True) if is_float(x.dtype) and not node.attributes["descending"] else None
    )


@spells(ops.gather_elements)
def sorted_values(writer: Writer, node: Node) -> Spelled:
    found = _top_k(writer, node.inputs[1])
    same = found and (found[0].inputs[0], found[0].attributes["axis"]) == (node.inputs[0], node.attributes["axis"])
    return found[1][0] if found and same else None


@spells(ops.gather_elements)
def _(writer: Writer, node: Node) -> Spelled:
    x, indices = node.inputs
    return writer.emit("GatherElements", x, _indices(indices), axis=node.attributes["axis"])


@spells(ops.gather_elements)
def _(writer: Writer, node: Node) -> Spelled:
    x, indices = node.inputs
    places: Value | int = 0
    for axis, size in enumerate(x.shape):
        along = ops.along_axis(ops.iota(size=indices.shape[axis]), axis, x.rank)
        places = places * size + (ops.checked_index(indices, size=size) if axis == node.attributes["axis"] else along)
    return ops.gather(ops.reshape(x, shape=[x.size]), places)


@spells(ops.scatter)
def _(writer: Writer, node: Node) -> Spelled:
    (x, indices, updates), reduction = node.inputs, SCATTER_REDUCTIONS[node.attributes["reduction"]]
    expect(reduction not in ("max", "min") or writer.opset >= 18, f"scatter that takes the {reduction}")
    if reduction is None and x.rank > 1 and writer.opset >= 11:
        return writer.emit("ScatterND", x, ops.unsqueeze(ops.as_dtype(indices, np.int64), 1), updates)
    # ONNX Runtime shares ScatterND's rows among threads, which is wrong if a reduction meets one twice.
    indices = ops.broadcast_to(ops.along_axis(_indices(indices), 0, x.rank), shape=updates.shape)
    return writer.emit("ScatterElements" if writer.opset >= 11 else "Scatter", x, indices, updates, reduction=reduction)


@spells(ops.reduce_mean)
def global_pool(writer: Writer, node: Node) -> Spelled:
    (x,), axes = node.inputs, node.attributes["axes"]
    if x.rank < 4 or axes != tuple(range(2, x.rank)):
        return None
    pooled = writer.value(writer.emit("GlobalAveragePool", x), (*x.shape[:2], *(1 for _ in axes)))
    return ops.reshape(pooled, shape=node.output.shape)


@spells(*REDUCTIONS)
def _(writer: Writer, node: Node) -> Spelled:
    (x,), axes = node.inputs, node.attributes["axes"]
    if not axes:
        return x
    return writer.emit(REDUCTIONS[node.op], x, axes=axes, keepdims=int(node.attributes["keepdims"]))


@spells(ops.argmax, ops.argmin)
def _(writer: Writer, node: Node) -> Spelled:
    (x,), axis, keepdims = node.inputs, node.attributes["axis"], node.attributes["keepdims"]
    if node.attributes["last"] and writer.opset < 12:
        return (x.shape[axis] - 1) - node.op(ops.flip(x, [axis]), axis=axis, keepdims=keepdims)
    op_type, last = "ArgMax" if node.op is ops.argmax else "ArgMin", 1 if node.attributes["last"] else None
    return writer.emit(op_type, x, axis=axis, keepdims=int(keepdims), select_last_index=last)


@spells(ops.cumulative)
def _(writer: Writer, node: Node) -> Spelled:
    op_type = "CumSum" if node.attributes["combiner"] == "add" else "CumProd"
    return writer.emit(op_type, node.inputs[0], np.array(node.attributes["axis"], np.int64))


@spells(ops.cumulative)
def by_doubling(writer: Writer, node: Node) -> Spelled:
    """Each round combines an element with the one twice as far back as the round before."""
    (x,), axis, adds = node.inputs, node.attributes["axis"], node.attributes["combiner"] == "add"
    length, reach = x.shape[axis], 1
    if not isinstance(length, int) or x.dtype.itemsize < 4:
        return None
    while reach < length:
        head, tail = ops.slice_axis(x, axis, 0, reach), ops.slice_axis(x, axis, reach, length)
        earlier = ops.slice_axis(x, axis, 0, length - reach)
        x, reach = ops.concatenate(head, tail + earlier if adds else tail * earlier, axis=axis), reach * 2
    return x
