"""The operators that move elements, where TFLite differs from TensorFlow or has no counterpart there."""

from __future__ import annotations

import numpy as np

from fusewright import ops
from fusewright.frontends.shape_arithmetic import integers, sizes
from fusewright.frontends.tensorflow_common.resizing import integer_bilinear
from fusewright.frontends.tflite.conversion import CONVERTERS
from fusewright.frontends.tflite.model import Operator, Tensor
from fusewright.frontends.tflite.scaling import activated, as_stored, real_value, same_scaling
from fusewright.ir import Value, is_float, require
from fusewright.ops.movement import replaced
from fusewright.ops.patches import unfold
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
    return activated(operator, ops.concatenate(*values, axis=operator.option("axis", 0)))


@CONVERTERS("RESIZE_BILINEAR")
def _resize(operator: Operator, x: Tensor, size: Tensor) -> Value | None:
    return None if is_float(x.dtype) else integer_bilinear(operator, x.value, size.value)


@CONVERTERS("EMBEDDING_LOOKUP")
def _embedding(operator: Operator, indices: Tensor, table: Tensor) -> Value:
    return ops.gather(table.value if operator.output.quantised else real_value(table), indices.value)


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
