"""Spellings of the scalar table, but for casts and bits."""

from __future__ import annotations

import numpy as np

from fusewright import ops
from fusewright.frontends.onnx_export.steps import Wire
from fusewright.frontends.onnx_export.writer import Spelled, Writer, expect, spells
from fusewright.ir import Node, Value, is_float, is_integer
from fusewright.ir.dimensions import product

NAMES = {
    **{op: op.name.capitalize() for op in (ops.add, ops.equal, ops.less, ops.where, ops.sign, ops.sqrt, ops.erf)},
    **{op: op.name.capitalize() for op in (ops.floor, ops.ceil, ops.round, ops.sigmoid)},
    **{op: op.name.capitalize() for op in (ops.exp, ops.expm1, ops.log, ops.log1p)},
    **{op: op.name.capitalize() for op in (ops.sin, ops.cos, ops.tan, ops.asin, ops.acos, ops.atan)},
    **{op: op.name.capitalize() for op in (ops.sinh, ops.cosh, ops.tanh, ops.asinh, ops.acosh, ops.atanh)},
    ops.subtract: "Sub",
    ops.multiply: "Mul",
    ops.divide: "Div",
    ops.power: "Pow",
    ops.maximum: "Max",
    ops.minimum: "Min",
    ops.less_equal: "LessOrEqual",
    ops.negative: "Neg",
    ops.absolute: "Abs",
}


def is_scalar(value: Value | None, number: float | None = None) -> bool:
    """Whether the value is a constant of one element, and that is `number` if one is given."""
    array = None if value is None else value.constant
    return array is not None and array.size == 1 and (number is None or array.item() == number)


def unstretched(node: Node) -> list[Value]:
    """The operands, without any `broadcast_to` whose work the op's own broadcasting does."""
    operands = node.operands
    for position, value in enumerate(operands):
        if value.node is not None and value.op is ops.broadcast_to:
            trial = [*operands[:position], value.node.inputs[0], *operands[position + 1 :]]
            if node.with_inputs(trial).output.type == node.output.type:
                operands = trial
    return operands


def emit_broadcasting(writer: Writer, op_type: str, node: Node, **attributes: int | str | None) -> Wire:
    """The ONNX op on the node's operands, whose shapes may differ in ways that old opsets do not allow."""
    operands, shape = unstretched(node), node.output.shape
    if writer.opset >= (8 if op_type in ("Max", "Min") else 7) or all(item.shape == shape for item in operands):
        return writer.emit(op_type, *operands, **attributes)
    if operands[0].shape != shape and node.op.operand_orders:
        operands.reverse()
    first, *others = (item if item.shape == shape else ops.broadcast_to(item, shape=shape) for item in operands)
    if op_type in ("Max", "Min") or len(others) != 1:
        return writer.emit(op_type, first, *others, **attributes)
    # Only the second operand stretches, and its axes must be a run of the first's.
    second = operands[1]
    axes = [axis for axis, size in enumerate(second.shape, len(shape) - second.rank) if size != 1] or [0, -1]
    run = shape[axes[0] : axes[-1] + 1]
    if second.shape == shape or second.size != product(run):
        return writer.emit(op_type, first, *others, **attributes)
    return writer.emit(op_type, first, ops.reshape(second, shape=run), broadcast=1, axis=axes[0] if run else None)


@spells(ops.add)
def dense_layer(writer: Writer, node: Node) -> Spelled:
    """A product of matrices plus anything that does not widen it."""
    operands = unstretched(node)
    for total, addend in (operands, operands[::-1]):
        matmul = writer.absorbable(total, ops.matmul)
        if matmul and total.type == node.output.type and all(item.rank == 2 for item in matmul.inputs):
            return emit_gemm(writer, matmul.inputs[0], matmul.inputs[1], addend)
    return None


def emit_gemm(writer: Writer, a: Value, b: Value, addend: Value | None = None) -> Wire:
    (a, a_turned), (b, b_turned) = _untransposed(a), _untransposed(b)
    stretches = 1 if writer.opset < 7 else None
    return writer.emit("Gemm", a, b, addend, transA=a_turned, transB=b_turned, broadcast=stretches)


def _untransposed(matrix: Value) -> tuple[Value, int | None]:
    if matrix.node is not None and matrix.op is ops.transpose and matrix.node.attributes["permutation"] == (1, 0):
        return matrix.node.inputs[0], 1
    array = matrix.constant
    if array is not None and array.flags.f_contiguous and not array.flags.c_contiguous:
        return ops.constant(array.T), 1
    return matrix, None


@spells(ops.matmul)
def _(writer: Writer, node: Node) -> Spelled:
    turned = all(item.rank == 2 for item in node.inputs) and any(_untransposed(item)[1] for item in node.inputs)
    return emit_gemm(writer, *node.inputs) if turned else None


@spells(ops.matmul)
def _(writer: Writer, node: Node) -> Spelled:
    return writer.emit("MatMul", *node.inputs)


@spells(ops.divide)
def reciprocal(writer: Writer, node: Node) -> Spelled:
    x, y = node.inputs
    return writer.emit("Reciprocal", y) if is_scalar(x, 1) and is_float(y.dtype) and y.rank >= x.rank else None


@spells(*NAMES)
def _(writer: Writer, node: Node) -> Spelled:
    return emit_broadcasting(writer, NAMES[node.op], node)


@spells(ops.remainder, ops.modulo)
def _(writer: Writer, node: Node) -> Spelled:
    truncates = node.op is ops.remainder
    if truncates != is_float(node.output.dtype):
        return None  # ONNX Runtime's integer `fmod` goes through doubles, and ONNX long had no floored one for floats.
    return emit_broadcasting(writer, "Mod", node, fmod=1 if truncates else None)


@spells(ops.remainder)
def _(writer: Writer, node: Node) -> Spelled:
    x, y = node.inputs
    return None if is_float(x.dtype) else x - x / y * y


@spells(ops.modulo)
def _(writer: Writer, node: Node) -> Spelled:
    x, y = node.inputs
    rest = ops.remainder(x, y)
    return ops.where(((rest < 0) & (y > 0)) | ((rest > 0) & (y < 0)), rest + y, rest)


@spells(ops.maximum, ops.minimum)
def _(writer: Writer, node: Node) -> Spelled:
    x, y = node.inputs
    if x.dtype == np.bool_:
        return x | y if node.op is ops.maximum else x & y
    return None if is_float(x.dtype) else ops.where(x < y, *((y, x) if node.op is ops.maximum else (x, y)))


@spells(ops.where)
def _(writer: Writer, node: Node) -> Spelled:
    condition, x, y = node.inputs
    if x.dtype == np.bool_:
        return (condition & x) | (~condition & y)
    expect(writer.opset < 9, f"Where for {x.dtype.name}")
    if is_integer(x.dtype):
        return y + ops.cast(condition, dtype=x.dtype) * (x - y)
    # Arithmetic would spread NaN from the side that is not taken, so gather from both sides laid end to end.
    shape, count = node.output.shape, node.output.size
    condition, x, y = (ops.reshape(ops.broadcast_to(item, shape=shape), shape=[count]) for item in node.inputs)
    places = ops.iota(size=count) + ops.cast(condition, dtype=np.int64) * count
    return ops.reshape(ops.gather(ops.concatenate(y, x, axis=0), places), shape=shape)


@spells(ops.equal)
def _(writer: Writer, node: Node) -> Spelled:
    x, y = node.inputs
    return ~((x < y) | (y < x) | _is_nan(writer, x) | _is_nan(writer, y)) if is_float(x.dtype) else None


def _is_nan(writer: Writer, x: Value) -> Value:
    return writer.value(writer.emit("IsNaN", x), x.shape) if writer.opset >= 9 else ~((x < 1) | (x > 0))


@spells(ops.less)
def _(writer: Writer, node: Node) -> Spelled:
    """Before opset 9 only floats compare. Integers that float32 cannot tell apart are near enough to subtract."""
    x, y = node.inputs
    if x.dtype not in (np.int32, np.int64):
        return None
    rough_x, rough_y, difference = (ops.cast(item, dtype=np.float32) for item in (x, y, x - y))
    return (rough_x < rough_y) | (~(rough_y < rough_x) & (difference < 0))


@spells(ops.less_equal)
def _(writer: Writer, node: Node) -> Spelled:
    x, y = node.inputs
    return (x < y) | ops.equal(x, y) if is_float(x.dtype) else ~(y < x)


@spells(ops.negative)
def _(writer: Writer, node: Node) -> Spelled:
    return None if is_float(node.output.dtype) else 0 - node.inputs[0]


@spells(ops.round)
def _(writer: Writer, node: Node) -> Spelled:
    (x,) = node.inputs
    below = ops.floor(x)
    is_odd = ops.floor(below * 0.5) * 2 < below
    return below + ops.cast((x - below > 0.5) | (is_odd & ~(x - below < 0.5)), dtype=x.dtype)


@spells(ops.expm1)
def _(writer: Writer, node: Node) -> Spelled:
    """Unlike `exp(x) - 1`, this keeps its digits near zero."""
    (x,) = node.inputs
    return ops.tanh(x * 0.5) * (ops.exp(x) + 1) if x.dtype.itemsize >= 4 else None


@spells(ops.log1p)
def _(writer: Writer, node: Node) -> Spelled:
    """The logarithm of the rounded sum, corrected to first order by what rounding lost."""
    (x,) = node.inputs
    total = x + 1
    lost = x - (total - 1)
    return ops.log(total) + ops.where(ops.absolute(lost) > 0, lost / total, 0) if x.dtype.itemsize >= 4 else None
