"""Operators that move elements. Quantised ones keep their steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fusewright import ops
from fusewright.errors import UnsupportedError
from fusewright.frontends.tensorflow_common import arrays, resizing
from fusewright.frontends.tensorflow_common.contents import integers, sizes, tensor_of_sizes
from fusewright.frontends.tflite.conversion import converts
from fusewright.frontends.tflite.model import Operator, Tensor
from fusewright.frontends.tflite.scaling import activated, real_value
from fusewright.ir import Value

SYMMETRIC = 1


def _zero(operator: Operator) -> Value:
    return ops.constant(operator.output.zero_point, operator.output.dtype)


def _reshape(operator: Operator, x: Value, shape: Value | None = None) -> Value:
    listed = shape is not None and shape.rank == 1
    return ops.reshape(
        x, shape=sizes(shape) if shape and listed else operator.options.get("NewShape") or operator.output.shape
    )


def _strided_slice(operator: Operator, x: Value, begins: Value, ends: Value, strides: Value) -> Value:
    names = {"begin": "Begin", "end": "End", "ellipsis": "Ellipsis", "new_axis": "NewAxis", "shrink": "ShrinkAxis"}
    masks = {name: operator.options.get(f"{field}Mask", 0) for name, field in names.items()}
    return arrays.strided_slice(x, begins, begins + ends if operator.options.get("Offset") else ends, strides, **masks)


def _sampling(operator: Operator) -> tuple[bool, bool]:
    return operator.options.get("AlignCorners", False), operator.options.get("HalfPixelCenters", False)


ON_VALUES: dict[str, Callable[..., Any]] = {
    "RESHAPE": _reshape,
    "SQUEEZE": lambda op, x: arrays.squeeze(x, op.options.get("SqueezeDims", ())),
    "EXPAND_DIMS": lambda op, x, axis: ops.unsqueeze(x, *integers(axis, "the axis")),
    "TRANSPOSE": lambda op, x, order: arrays.transpose(x, order),
    "SHAPE": lambda op, x: tensor_of_sizes(x.shape, op.output.dtype),
    "SLICE": lambda op, *operands: arrays.slice_from(*operands),
    "STRIDED_SLICE": _strided_slice,
    "SPLIT": lambda op, axis, x: arrays.split(x, axis, len(op.outputs)),
    "SPLIT_V": lambda op, x, lengths, axis: arrays.split(x, axis, sizes(lengths)),
    "PACK": lambda op, *parts: arrays.stack(parts, op.options.get("Axis", 0)),
    "UNPACK": lambda op, x: arrays.unstack(x, op.options.get("Axis", 0), len(op.outputs)),
    "PAD": lambda op, x, amounts, fill=None: arrays.pad(x, amounts, fill or _zero(op)),
    "PADV2": lambda op, x, amounts, fill=None: arrays.pad(x, amounts, fill or _zero(op)),
    "MIRROR_PAD": lambda op, x, amounts: arrays.mirror_pad(x, amounts, op.options.get("Mode") == SYMMETRIC),
    "TILE": lambda op, x, multiples: arrays.tile(x, multiples),
    "GATHER": lambda op, x, at: arrays.gather(x, at, op.options.get("Axis", 0), op.options.get("BatchDims", 0)),
    "REVERSE_V2": lambda op, x, axes: ops.flip(x, integers(axes, "the axes")),
    "BROADCAST_TO": lambda op, x, shape: ops.broadcast_to(x, shape=sizes(shape)),
    "FILL": lambda op, shape, fill: ops.full(sizes(shape), fill),
    "ZEROS_LIKE": lambda op, x: ops.full(x.shape, 0, x.dtype),
    "DEPTH_TO_SPACE": lambda op, x: arrays.depth_to_space(x, op.options["BlockSize"]),
    "SPACE_TO_DEPTH": lambda op, x: arrays.space_to_depth(x, op.options["BlockSize"]),
    "SPACE_TO_BATCH_ND": lambda op, x, blocks, amounts: arrays.space_to_batch(x, blocks, amounts, _zero(op)),
    "BATCH_TO_SPACE_ND": lambda op, *operands: arrays.batch_to_space(*operands),
    "RESIZE_BILINEAR": lambda op, x, size: resizing.bilinear(x, size, *_sampling(op)),
    "RESIZE_NEAREST_NEIGHBOR": lambda op, x, size: resizing.nearest(x, size, *_sampling(op)),
}


@converts(*ON_VALUES)
def _move(operator: Operator, *operands: Tensor | None) -> Any:
    return ON_VALUES[operator.kind](operator, *(tensor and tensor.value for tensor in operands))


@converts("CONCATENATION")
def _concatenate(operator: Operator, *parts: Tensor) -> Value:
    output = operator.output
    if output.quantised and any((part.scale, part.zero_point) != (output.scale, output.zero_point) for part in parts):
        raise UnsupportedError("its inputs must have the scale and zero point of its output")
    return activated(operator, ops.concatenate(*(part.value for part in parts), axis=operator.options.get("Axis", 0)))


@converts("EMBEDDING_LOOKUP")
def _embedding(operator: Operator, indices: Tensor, table: Tensor) -> Value:
    return ops.gather(table.value if operator.output.quantised else real_value(table), indices.value)
