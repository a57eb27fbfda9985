"""Spellings of the ops that move elements, and of those that make sizes into tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import numpy as np

from fusewright import ops
from fusewright.frontends.onnx_export.elementwise import is_scalar
from fusewright.frontends.onnx_export.slices import sliced_axes, split_containing
from fusewright.frontends.onnx_export.steps import Wire
from fusewright.frontends.onnx_export.writer import Spelled, Writer, expect, spells
from fusewright.ir import STRING, Array, Dimension, DType, Node, Shape, Value
from fusewright.ir.attributes import symbols_in
from fusewright.ir.dimensions import at_most, maximum, minimum, product
from fusewright.ops.movement import replaced

LONGEST_STORED_RANGE = 512
LARGEST_COPIED = 2**14


def zeros(shape: Sequence[Dimension], dtype: DType) -> Array:
    fixed = cast(Sequence[int], shape)
    return np.full(fixed, "", dtype) if dtype == STRING else np.zeros(fixed, dtype)


def _empty(writer: Writer, like: Value) -> Wire | Array:
    """A tensor without elements. Reshape and Expand both give a size of 0 another meaning."""
    seed = zeros([int(size != 0) for size in like.shape], like.dtype)
    if not writer.sizes.vary(like.shape):
        return zeros(like.shape, like.dtype)
    return writer.emit("Expand", seed, writer.vector(like.shape))


@spells(ops.dimensions)
def _(writer: Writer, node: Node) -> Spelled:
    values, shape = node.attributes["values"], node.attributes["shape"]
    if not node.symbols:
        return np.array(values, np.int64).reshape(shape)
    if not shape:
        return writer.sizes.value(values[0])
    return ops.reshape(writer.value(writer.vector(values), [len(values)]), shape=shape)


@spells(ops.iota)
def _(writer: Writer, node: Node) -> Spelled:
    size = node.attributes["size"]
    if isinstance(size, int) and size <= LONGEST_STORED_RANGE:
        return np.arange(size, dtype=np.int64)
    if writer.opset >= 11:
        return writer.emit("Range", *map(writer.sizes.value, (0, size, 1)))
    if isinstance(size, int):
        rows = np.arange(0, size, LONGEST_STORED_RANGE, dtype=np.int64)[:, None]
        table = ops.constant(rows) + ops.iota(size=LONGEST_STORED_RANGE)
        return ops.slice_axis(ops.reshape(table, shape=[-1]), 0, 0, size)
    return writer.emit("Squeeze", writer.emit("NonZero", ops.full([size], 1.0)), axes=[0])


@spells(ops.assume_shape)
def _(writer: Writer, node: Node) -> Spelled:
    return node.inputs[0]


@spells(ops.reshape)
def selection(writer: Writer, node: Node) -> Spelled:
    """A slice of length one, without that axis."""
    part = writer.absorbable(node.inputs[0], ops.slice)
    if part is None or len(axes := sliced_axes(part)) != 1 or split_containing(writer, part):
        return None
    (axis,), shape = axes, part.output.shape
    if shape[axis] != 1 or replaced(shape, axis) != node.output.shape:
        return None
    index = part.attributes["starts"][axis]
    if not isinstance(index, int) and isinstance(index - part.inputs[0].shape[axis], int) and writer.opset >= 11:
        index -= part.inputs[0].shape[axis]
    return writer.emit("Gather", part.inputs[0], writer.sizes.value(index), axis=axis)


@spells(ops.reshape)
def _(writer: Writer, node: Node) -> Spelled:
    x, shape = node.inputs[0], node.output.shape
    while x.op is ops.reshape and (x.node.inputs[0].op is not ops.slice or x.node.inputs[0].shape == shape):
        x = x.node.inputs[0]
    if x.shape == shape:
        return x
    if x.constant is not None and not node.symbols and (x.size <= LARGEST_COPIED or len(writer.readers(x)) < 2):
        return x.constant.reshape(shape)
    if 0 in (x.size, node.output.size):
        return _empty(writer, node.output)
    return _emit_reshape(writer, x, shape)


def _emit_reshape(writer: Writer, x: Value, shape: Shape) -> Wire:
    wanted = _relative_shape(x.shape, shape)
    if writer.sizes.vary(wanted):
        if axes := _extra_ones(shape, x.shape):
            return writer.emit("Unsqueeze", x, axes=axes)
        if axes := _extra_ones(x.shape, shape):
            return writer.emit("Squeeze", x, axes=axes)
        if len(shape) == 2 and (cuts := [n for n in range(x.rank + 1) if _is_cut(x.shape, n, shape)]):
            return writer.emit("Flatten", x, axis=cuts[0])
        if writer.opset >= 14 and not all(isinstance(size, int) or at_most(1, size) for size in wanted):
            return writer.emit("Reshape", x, writer.vector(shape), allowzero=1)
        if any(symbol.source for symbol in symbols_in(wanted)) and not at_most(1, x.size):
            # Data often leaves nothing, and a size of 0 means "as the input", so an empty input must be 0 on all axes.
            ones = (1,) * (len(shape) - 1)
            column = writer.value(writer.emit("Reshape", x, writer.vector([-1, *ones])), (x.size, *ones))
            hollow = ops.broadcast_to(column, shape=(x.size, *(minimum(x.size, 1) for _ in ones)))
            return writer.emit("Reshape", hollow, writer.vector(shape))
    return writer.emit("Reshape", x, writer.vector(wanted))


def _relative_shape(old: Shape, new: Shape) -> Shape:
    """`new`, with 0 for each symbolic size that stays in place, and -1 for one that the others surely decide."""
    shape = [
        0 if not isinstance(size, int) and old[axis : axis + 1] == (size,) else size for axis, size in enumerate(new)
    ]
    for axis, size in enumerate(shape):
        if not isinstance(size, int) and all(at_most(1, other) for other in replaced(new, axis)):
            return replaced(shape, axis, -1)
    return tuple(shape)


def _extra_ones(long: Shape, short: Shape) -> list[int]:
    """The axes of length one without which `long` is `short`, if there are such."""
    axes: list[int] = []
    for axis, size in enumerate(long):
        if short[axis - len(axes) :][:1] != (size,):
            axes.append(axis)
    return axes if len(long) - len(axes) == len(short) and all(long[axis] == 1 for axis in axes) else []


def _is_cut(old: Shape, axis: int, new: Shape) -> bool:
    return (product(old[:axis]), product(old[axis:])) == new


@spells(ops.transpose)
def _(writer: Writer, node: Node) -> Spelled:
    x, order = node.inputs[0], node.attributes["permutation"]
    while x.op is ops.transpose or x.op is ops.assume_shape:
        if x.op is ops.transpose:
            order = tuple(x.node.attributes["permutation"][axis] for axis in order)
        x = x.node.inputs[0]
    return x if order == tuple(range(x.rank)) else writer.emit("Transpose", x, perm=order)


@spells(ops.broadcast_to)
def _(writer: Writer, node: Node) -> Spelled:
    (x,), shape = node.inputs, node.output.shape
    if x.shape == shape:
        return x
    if 0 in shape:
        return _empty(writer, node.output)
    old = (1,) * (len(shape) - x.rank) + x.shape
    if old == shape:
        return ops.reshape(x, shape=shape)
    pairs = list(zip(old, shape, strict=True))
    if writer.opset >= 8:
        return writer.emit("Expand", x, writer.vector([1 if had == size else size for had, size in pairs]))
    repeats = [1 if had == size else size // maximum(had, 1) for had, size in pairs]
    return writer.emit("Tile", ops.reshape(x, shape=old), writer.vector(repeats))


@spells(ops.concatenate)
def _(writer: Writer, node: Node) -> Spelled:
    return writer.emit("Concat", *node.inputs, axis=node.attributes["axis"])


@spells(ops.pad)
def _(writer: Writer, node: Node) -> Spelled:
    (x, fill), mode = node.inputs, node.attributes["mode"]
    pads = node.attributes["low"] + node.attributes["high"]
    if all(size == 0 for size in pads):
        return x
    expect(mode != "wrap" or writer.opset >= 19, "Pad that wraps")
    for size, *ends in zip(x.shape, node.attributes["low"], node.attributes["high"], strict=True):
        if mode in ("reflect", "wrap") and any(end != 0 and at_most(size, end) for end in ends):
            return None  # Runtimes go over the axis only once.
    if mode != "constant" or fill is None:
        return writer.emit("Pad", x, pads=pads, mode=None if mode == "constant" else mode)
    if writer.opset >= 11:
        return writer.emit("Pad", x, pads=pads, constant_value=fill)
    exact = is_scalar(fill) and fill.constant == np.float32(fill.constant)
    return writer.emit("Pad", x, pads=pads, value=float(fill.constant)) if exact else None


@spells(ops.pad)
def _(writer: Writer, node: Node) -> Spelled:
    (x, fill), mode = node.inputs, node.attributes["mode"]
    for axis, ends in enumerate(zip(node.attributes["low"], node.attributes["high"], strict=True)):
        if ends == (0, 0):
            continue
        if mode == "constant":
            before, after = (ops.full(replaced(x.shape, axis, end), fill or zeros((), x.dtype)) for end in ends)
            x = ops.concatenate(*[before] * (ends[0] != 0), x, *[after] * (ends[1] != 0), axis=axis)
        else:
            places = ops.iota(size=x.shape[axis] + sum(ends)) - ends[0]
            x = ops.gather(x, _folded(places, x.shape[axis], mode), axis=axis)
    return x


def _folded(places: Value, length: Dimension, mode: str) -> Value:
    """For each place on a padded axis, the element that it shows."""
    if mode == "edge":
        return ops.clip(places, 0, length - 1)
    if mode == "wrap":
        return ops.modulo(places, maximum(length, 1))
    return (length - 1) - ops.absolute(ops.modulo(places, maximum(2 * length - 2, 1)) - (length - 1))
