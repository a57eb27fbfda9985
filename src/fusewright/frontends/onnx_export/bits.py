"""Spellings of casts, logic and shifts."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from fusewright import ops
from fusewright.frontends.onnx_export.elementwise import emit_broadcasting, is_scalar
from fusewright.frontends.onnx_export.schemas import element_type
from fusewright.frontends.onnx_export.writer import Spelled, Writer, expect, spells
from fusewright.ir import Node, Value, is_float, is_integer

LOGIC = {ops.bitwise_and: "And", ops.bitwise_or: "Or", ops.bitwise_xor: "Xor", ops.bitwise_not: "Not"}


@spells(ops.cast)
def _(writer: Writer, node: Node) -> Spelled:
    (x,), dtype = node.inputs, node.output.dtype
    if x.dtype == dtype:
        return x
    if is_float(x.dtype) and is_integer(dtype) and dtype.itemsize < 4:
        x = _saturated(x, ml_dtypes.iinfo(dtype))  # ONNX leaves the result open out of range.
    saturate = 0 if dtype.name.startswith("float8") else None
    rounding = "nearest" if dtype == ml_dtypes.float8_e8m0fnu else None
    return writer.emit("Cast", x, to=element_type(dtype), saturate=saturate, round_mode=rounding)


def _saturated(x: Value, limits: ml_dtypes.iinfo) -> Value:
    if x.node is not None and x.op is ops.clip:
        ends = x.node.inputs[1:]
        if all(is_scalar(end) and limits.min <= end.constant.item() <= limits.max for end in ends):
            return x
    return ops.clip(ops.as_dtype(x, np.float32) if x.dtype.itemsize < 4 else x, int(limits.min), int(limits.max))


@spells(ops.bitcast)
def _(writer: Writer, node: Node) -> Spelled:
    (x,), dtype = node.inputs, node.output.dtype
    if x.dtype == dtype or (x.dtype.kind in "iu" and dtype.kind in "iu"):
        return ops.cast(x, dtype=dtype)
    return writer.emit("BitCast", x, to=element_type(dtype))


@spells(ops.bitwise_not)
def is_nan(writer: Writer, node: Node) -> Spelled:
    test = node.inputs[0].node
    return writer.emit("IsNaN", test.inputs[0]) if test and test.op is ops.equal and len({*test.inputs}) == 1 else None


@spells(*LOGIC)
def _(writer: Writer, node: Node) -> Spelled:
    return emit_broadcasting(writer, "Bitwise" * (node.output.dtype != np.bool_) + LOGIC[node.op], node)


@spells(ops.bitwise_not)
def _(writer: Writer, node: Node) -> Spelled:
    return np.array(-1).astype(node.output.dtype) - node.inputs[0]


@spells(ops.bitwise_and)
def low_bits(writer: Writer, node: Node) -> Spelled:
    for x, mask in (node.inputs, node.inputs[::-1]):
        if is_scalar(mask) and mask.dtype.kind in "iu":
            bits = mask.constant.item()
            if 0 <= bits < np.iinfo(mask.dtype).max and not bits & (bits + 1):
                return ops.modulo(x, np.asarray(mask.constant + 1, mask.dtype))
    return None


@spells(ops.shift_left, ops.shift_right)
def _(writer: Writer, node: Node) -> Spelled:
    return emit_broadcasting(writer, "BitShift", node, direction=node.op.name.removeprefix("shift_").upper())


@spells(ops.shift_left, ops.shift_right)
def by_arithmetic(writer: Writer, node: Node) -> Spelled:
    x, count = node.inputs
    if count.constant is None or x.dtype.kind not in "iu":
        return None
    if not ((count.constant >= 0) & (count.constant < 8 * x.dtype.itemsize - 1)).all():
        return None
    power = np.asarray(1 << count.constant.astype(np.int64)).astype(x.dtype)
    return x * power if node.op is ops.shift_left else (x - ops.modulo(x, power)) / power


@spells(ops.shift_left, ops.shift_right)
def signed_shift(writer: Writer, node: Node) -> Spelled:
    x, count = node.inputs
    expect(x.dtype.kind == "i" and writer.opset >= 11, f"BitShift for {x.dtype.name}")

    def shifted(value: Value) -> Value:
        return ops.cast(node.op(*(ops.cast(item, dtype=np.uint64) for item in (value, count))), dtype=x.dtype)

    if node.op is ops.shift_left:
        return shifted(x)
    # The complement of a negative number has no sign bit to copy.
    ones = -ops.cast(x < 0, dtype=x.dtype)
    direction = ones + ones + 1
    return shifted(x * direction + ones) * direction + ones
