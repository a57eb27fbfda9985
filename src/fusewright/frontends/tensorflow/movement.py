"""Ops that move elements or report shapes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.errors import UnsupportedError
from fusewright.frontends.tensorflow.conversion import CONVERTERS, converts
from fusewright.frontends.tensorflow.graph_file import SourceNode
from fusewright.frontends.tensorflow_common import arrays, resizing
from fusewright.frontends.tensorflow_common.contents import integers, sizes, tensor_of_sizes
from fusewright.ir import Value


def _axis(value: Value) -> int:
    (axis,) = integers(value, "the axis")
    return axis


def _sampling(node: SourceNode) -> tuple[bool, bool]:
    return node.attribute("align_corners", False), node.attribute("half_pixel_centers", False)


def _masks(node: SourceNode) -> dict[str, Any]:
    masks = {name: node.attribute(f"{name}_mask", 0) for name in ("begin", "end", "ellipsis", "new_axis")}
    return {**masks, "shrink": node.attribute("shrink_axis_mask", 0)}


def _block(node: SourceNode) -> int:
    if node.attribute("data_format", "NHWC") != "NHWC":
        raise UnsupportedError("it is supported only with channels last")
    return node.attribute("block_size")


def _sizes(node: SourceNode, *values: Any) -> Value:
    return tensor_of_sizes(values, node.attribute("out_type", np.int32))


MOVES: dict[str, Callable[..., Any]] = {
    "Shape": lambda node, x: _sizes(node, *x.shape),
    "Size": lambda node, x: ops.squeeze(_sizes(node, x.size), 0),
    "Rank": lambda node, x: ops.constant(x.rank, np.int32),
    "Reshape": lambda node, x, shape: ops.reshape(x, shape=sizes(shape)),
    "Squeeze": lambda node, x: arrays.squeeze(x, node.attribute("squeeze_dims", ())),
    "ExpandDims": lambda node, x, axis: ops.unsqueeze(x, _axis(axis)),
    "Transpose": lambda node, x, order: arrays.transpose(x, order),
    "Concat": lambda node, axis, *parts: ops.concatenate(*parts, axis=_axis(axis)),
    "ConcatV2": lambda node, *operands: ops.concatenate(*operands[:-1], axis=_axis(operands[-1])),
    "Pack": lambda node, *parts: arrays.stack(parts, node.attribute("axis", 0)),
    "Unpack": lambda node, x: arrays.unstack(x, node.attribute("axis", 0), node.attribute("num")),
    "Split": lambda node, axis, x: arrays.split(x, axis, node.attribute("num_split")),
    "SplitV": lambda node, x, lengths, axis: arrays.split(x, axis, sizes(lengths)),
    "Slice": lambda node, *operands: arrays.slice_from(*operands),
    "StridedSlice": lambda node, *operands: arrays.strided_slice(*operands, **_masks(node)),
    "Pad": lambda node, *operands: arrays.pad(*operands),
    "PadV2": lambda node, *operands: arrays.pad(*operands),
    "MirrorPad": lambda node, x, amounts: arrays.mirror_pad(x, amounts, node.attribute("mode") == "SYMMETRIC"),
    "Tile": lambda node, x, multiples: arrays.tile(x, multiples),
    "Gather": lambda node, x, indices: ops.gather(x, indices),
    "GatherV2": lambda node, x, at, axis: arrays.gather(x, at, _axis(axis), node.attribute("batch_dims", 0)),
    "ReverseV2": lambda node, x, axes: ops.flip(x, integers(axes, "the axes")),
    "BroadcastTo": lambda node, x, shape: ops.broadcast_to(x, shape=sizes(shape)),
    "Fill": lambda node, shape, fill: ops.full(sizes(shape), fill),
    "ZerosLike": lambda node, x: ops.full(x.shape, 0, x.dtype),
    "OnesLike": lambda node, x: ops.full(x.shape, 1, x.dtype),
    "DepthToSpace": lambda node, x: arrays.depth_to_space(x, _block(node)),
    "SpaceToDepth": lambda node, x: arrays.space_to_depth(x, _block(node)),
    "SpaceToBatchND": lambda node, *operands: arrays.space_to_batch(*operands),
    "BatchToSpaceND": lambda node, *operands: arrays.batch_to_space(*operands),
    "ResizeBilinear": lambda node, x, size: resizing.bilinear(ops.as_dtype(x, np.float32), size, *_sampling(node)),
    "ResizeNearestNeighbor": lambda node, x, size: resizing.nearest(x, size, *_sampling(node)),
}
CONVERTERS.update(MOVES)


@converts("Identity", "IdentityN", "Snapshot", "StopGradient", "PreventGradient", "CheckNumerics", "EnsureShape")
def _identity(node: SourceNode, *operands: Value) -> tuple[Value, ...]:
    return operands
