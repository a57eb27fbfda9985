"""Ops that move blocks of pixels, or reverse sequences."""

from __future__ import annotations

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import Dimension, Value
from fusewright.ir.dimensions import minimum, product
from fusewright.ops.indexing import reverse_sequences
from fusewright.ops.movement import normal_axis
from fusewright.ops.windows import window_counts


def _image(node: OnnxNode, x: Value) -> tuple[Dimension, Dimension, Dimension, Dimension, int, bool]:
    if x.rank != 4 or node.integer("blocksize") < 1:
        raise GraphError(f"{x.type} cannot be rearranged in blocks of {node.integer('blocksize')}")
    batch, depth, height, width = x.shape
    return batch, depth, height, width, node.integer("blocksize"), node.choice("mode", "DCR", "CRD") == "DCR"


@converts("DepthToSpace")
def _(node: OnnxNode, x: Value) -> Value:
    batch, depth, height, width, block, depth_last = _image(node, x)
    channels = depth // block**2
    split = (block, block, channels) if depth_last else (channels, block, block)
    x = ops.reshape(x, shape=(batch, *split, height, width))
    x = ops.transpose(x, permutation=(0, 3, 4, 1, 5, 2) if depth_last else (0, 1, 4, 2, 5, 3))
    return ops.reshape(x, shape=(batch, channels, height * block, width * block))


@converts("SpaceToDepth")
def _(node: OnnxNode, x: Value) -> Value:
    batch, channels, height, width, block, depth_last = _image(node, x)
    x = ops.reshape(x, shape=(batch, channels, height // block, block, width // block, block))
    x = ops.transpose(x, permutation=(0, 3, 5, 1, 2, 4) if depth_last else (0, 1, 3, 5, 2, 4))
    return ops.reshape(x, shape=(batch, channels * block**2, height // block, width // block))


@converts("CenterCropPad")
def _(node: OnnxNode, x: Value, shape: Value) -> Value:
    axes, given = node.integers("axes", range(x.rank)), node.sizes(shape)
    if len(axes) != len(given):
        raise GraphError(f"it needs {len(axes)} sizes, but got {len(given)}")
    wanted = {normal_axis(axis, x.rank): size for axis, size in zip(axes, given, strict=True)}
    sizes = [wanted.get(axis, size) for axis, size in enumerate(x.shape)]
    kept = list(map(minimum, x.shape, sizes))
    x = ops.slice(x, starts=[(old - new) // 2 for old, new in zip(x.shape, kept, strict=True)], sizes=kept)
    missing = [size - have for size, have in zip(sizes, kept, strict=True)]
    return ops.pad(x, low=[size // 2 for size in missing], high=[size - size // 2 for size in missing])


@converts("ReverseSequence")
def _(node: OnnxNode, x: Value, lengths: Value) -> Value:
    return reverse_sequences(x, lengths, node.integer("time_axis", 0), node.integer("batch_axis", 1))


@converts("MaxUnpool")
def _(node: OnnxNode, x: Value, indices: Value, output_shape: Value | None = None) -> Value:
    if output_shape is None:
        window, rank = node.integers("kernel_shape"), x.rank - 2
        strides, pads = node.integers("strides", (1,) * rank), node.integers("pads", (0,) * 2 * rank)
        spans = zip(x.shape[2:], window, strides, pads[:rank], pads[rank:], strict=True)
        shape = [*x.shape[:2], *((size - 1) * step + taps - low - high for size, taps, step, low, high in spans)]
    else:
        node.ignore("kernel_shape", "strides", "pads")  # They only decide the shape.
        shape = node.sizes(output_shape)
    return ops.reshape(
        ops.scatter(ops.full([product(shape)], 0, x.dtype), ops.flattened(indices), ops.flattened(x)), shape=shape
    )


@converts("Col2Im")
def _(node: OnnxNode, columns: Value, image_shape: Value, block_shape: Value) -> Value:
    """Adds each element to its pixel in the padded image, then cuts the padding off."""
    space, window = tuple(node.sizes(image_shape)), tuple(node.sizes(block_shape))
    rank, batch, channels = len(space), columns.shape[0], columns.shape[1] // product(window)
    strides, dilations = node.integers("strides", (1,) * rank), node.integers("dilations", (1,) * rank)
    pads = node.integers("pads", (0,) * 2 * rank)
    counts = window_counts(space, window, strides, dilations, pads[:rank], pads[rank:])
    padded = [size + pads[axis] + pads[rank + axis] for axis, size in enumerate(space)]
    places = ops.constant(0, np.int64)
    for axis in range(rank):
        taps = ops.along_axis(ops.iota(size=window[axis]) * dilations[axis], axis, 2 * rank)
        starts = ops.along_axis(ops.iota(size=counts[axis]) * strides[axis], rank + axis, 2 * rank)
        places = places * padded[axis] + taps + starts
    updates = ops.move_axis(ops.reshape(columns, shape=(batch * channels, places.size)), 0, 1)
    blank = ops.full((product(padded), batch * channels), 0, columns.dtype)
    image = ops.move_axis(ops.scatter(blank, ops.flattened(places), updates, reduction="add"), 0, 1)
    image = ops.reshape(image, shape=(batch, channels, *padded))
    return ops.slice(image, starts=(0, 0, *pads[:rank]), sizes=(batch, channels, *space))
