"""The operators that move elements, where TFLite differs from TensorFlow or has no counterpart there."""

from __future__ import annotations

import numpy as np

from fusewright import ops
from fusewright.frontends.shape_arithmetic import integers, is_less, sizes
from fusewright.frontends.tensorflow_common.resizing import integer_bilinear
from fusewright.frontends.tflite.conversion import CONVERTERS
from fusewright.frontends.tflite.model import Operator, Tensor
from fusewright.frontends.tflite.scaling import activated, as_stored, real_value, same_scaling
from fusewright.ir import Value, is_float, require
from fusewright.ir.dimensions import as_symbol, symbols_of
from fusewright.ops.movement import replaced
from fusewright.ops.patches import unfold
from fusewright.ops.quantised import dequantize_blocks
from fusewright.ops.windows import window_counts

WINDOW_FUNCTIONS = {
    1: (ops.reduce_sum, ops.add),
    2: (ops.reduce_product, ops.multiply),
    **dict.fromkeys((3, 5), (ops.reduce_min, ops.minimum)),
    **dict.fromkeys((4, 6), (ops.reduce_max, ops.maximum)),
}
"""For REDUCE_WINDOW's ADD, MUL, MINIMUM and ALL, and MAXIMUM and ANY."""


@CONVERTERS("RESHAPE")
def _reshape(operator: Operator, x: Tensor, shape: Tensor | None = None) -> Value:
    stated = operator.option("new_shape", None) or operator.output.shape
    return ops.reshape(x.value, shape=sizes(shape.value) if shape and shape.value.rank == 1 else stated)


@CONVERTERS("DENSIFY")
def _densify(_: Operator, x: Tensor) -> Value:
    """A sparse tensor is made dense as the file is read."""
    return x.value


@CONVERTERS("CONCATENATION")
def _concatenate(operator: Operator, *parts: Tensor) -> Value:
    output = operator.output
    values = [
        as_stored(real_value(part), output) if output.quantised and not same_scaling(part, output) else part.value
        for part in parts
    ]
    axis = operator.option("axis", 0)
    updated = _with_one_row_replaced(*values) if len(values) == 3 and axis == 0 else None
    return activated(operator, updated or ops.concatenate(*values, axis=axis))


def _with_one_row_replaced(before: Value, row: Value, after: Value) -> Value | None:
    """A loop collects its results as `concatenate(x[:i], row, x[i + 1:])`. As a scatter, that has fixed sizes."""
    if not (before.node and after.node and before.op is after.op is ops.slice):
        return None
    x, start = before.node.inputs[0], after.node.attributes["starts"][0]
    ends, resumes = symbols_of(before.shape[0]), as_symbol(start)
    if after.node.inputs[0] is not x or len(ends) != 1 or resumes is None or row.shape != (1, *x.shape[1:]):
        return None
    (end,), rest = ends, (0,) * (x.rank - 1)
    count = end.dimension + is_less(end.dimension, 0) * (x.shape[0] + 1)  # How SLICE reads a count that may be -1.
    wanted = [((0, *rest), (count, *x.shape[1:])), ((start, *rest), (x.shape[0] - start, *x.shape[1:]))]
    if [(node.attributes["starts"], node.output.shape) for node in (before.node, after.node)] != wanted:
        return None
    if not isinstance(end.source, Value) or not isinstance(resumes.source, Value):
        return None
    index, following = _unwrapped(end.source), _unwrapped(resumes.source).node
    if not following or following.op is not ops.add or _unwrapped(following.inputs[0]) is not index:
        return None
    is_next = following.inputs[1].constant is not None and following.inputs[1].constant.item() == 1
    return ops.scatter(x, ops.reshape(index, shape=(1,)), row) if is_next else None


def _unwrapped(scalar: Value) -> Value:
    """The integer before it was reshaped or widened."""
    while scalar.node and scalar.op in (ops.reshape, ops.cast) and np.can_cast(scalar.node.inputs[0].dtype, np.int64):
        scalar = scalar.node.inputs[0]
    return scalar


@CONVERTERS("RESIZE_BILINEAR")
def _resize(operator: Operator, x: Tensor, size: Tensor) -> Value | None:
    return None if is_float(x.dtype) else integer_bilinear(operator, x.value, size.value)


@CONVERTERS("EMBEDDING_LOOKUP")
def _embedding(operator: Operator, indices: Tensor, table: Tensor) -> Value:
    """Only the rows that are picked are dequantised, so the table stays small."""
    rows = ops.gather(table.value, indices.value)
    if operator.output.quantised or not table.quantisation:
        return rows
    codes = table.quantisation
    scale, zero_point = (
        ops.gather(item, indices.value) if item.ndim == len(table.shape) else item
        for item in (codes.scale, codes.zero_point)
    )
    if codes.blocks:
        return dequantize_blocks(rows, scale, zero_point, axis=-1, block_size=codes.blocks.size)
    return ops.dequantize(rows, scale, zero_point)


@CONVERTERS("DYNAMIC_UPDATE_SLICE")
def _update_slice(_: Operator, x: Tensor, update: Tensor, starts: Tensor) -> Value:
    """Each start is moved so that the update fits."""
    spread, inside = update.value, None
    for axis, (size, length) in enumerate(zip(x.value.shape, spread.shape, strict=True)):
        if size != length:
            require(length, "be at most", size, "a size of the update")
            start = ops.clip(ops.as_dtype(ops.gather(starts.value, np.array(axis)), np.int64), 0, size - length)
            places = ops.iota(size=size) - start
            covered = ops.along_axis((places >= 0) & (places < length), axis, spread.rank)
            spread = spread if length == 1 else ops.gather(spread, ops.clip(places, 0, length - 1), axis=axis)
            inside = inside & covered if inside else covered
    return x.value if 0 in update.value.shape else ops.where(inside, spread, x.value) if inside else spread


@CONVERTERS("DILATE")
def _dilate(_: Operator, x: Tensor, dilations: Tensor, fill: Tensor) -> Value:
    result = x.value
    for axis, gap in enumerate(integers(dilations.value, "the dilations")):
        size, none = result.shape[axis], (0,) * (result.rank + 1)
        high = replaced(none, axis + 1, gap - 1)
        spaced = ops.pad(ops.unsqueeze(result, axis + 1), ops.reshape(fill.value, shape=()), low=none, high=high)
        merged = ops.reshape(spaced, shape=replaced(result.shape, axis, size * gap))
        result = ops.slice_axis(merged, axis, 0, (size - 1) * gap + 1)
    return result


@CONVERTERS("REDUCE_WINDOW")
def _reduce_window(operator: Operator, x: Tensor, initial: Tensor, *geometry: Tensor) -> Value:
    window, strides, dilations = (tuple(integers(item.value, "the window")) for item in geometry)
    (reduce, combine), shape, none = (
        WINDOW_FUNCTIONS[operator.option("reduce_function")],
        x.value.shape,
        (0,) * len(window),
    )
    counts = window_counts(shape, window, strides, dilations, none, none)
    image = ops.reshape(x.value, shape=(1, 1, *shape))
    taps = unfold(image, counts, 0, window=window, strides=strides, dilations=dilations, low=none, high=none)
    return combine(reduce(taps, axes=(0, *range(1, taps.rank, 2))), ops.reshape(initial.value, shape=()))
