"""Matrix products, attention and recurrent layers, restated as the ops that have kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum

import numpy as np

from fusewright import ops
from fusewright.ir import Dimension, DType, Node, Value, is_integer
from fusewright.ir.dimensions import at_most, ceil_divide, product
from fusewright.kernels.gemm.driver import gemm, gemm_of_unpacked
from fusewright.kernels.gemm.product import LONGEST_SUM
from fusewright.kernels.gemm.tiles import choose_tile, pack
from fusewright.kernels.recurrent import time_loop
from fusewright.lower.packing import packed_in_tasks, packed_operands
from fusewright.machine import Machine
from fusewright.machine.costs import FEW_ROWS, LARGEST_SPLIT_RESULT, RECURRENT_UNITS, SHALLOWEST_SPLIT, size_hint
from fusewright.machine.variants import variant
from fusewright.ops.movement import pad_axis
from fusewright.ops.quantised import less_zero_point
from fusewright.ops.recurrent import GATES, cells

SWAPPED = variant(
    "swapped_matmul", "Packs a few rows in place of a large transposed operand, and transposes the result."
)
SPLIT_DEPTH = variant("split_depth", "Shares a deep product with a small result among threads by parts of its depth.")
AS_REDUCTION = variant("matmul_as_reduction", "Sums the terms of a product in place, where packing would cost as much.")


def arithmetic_dtype(dtype: DType) -> DType:
    """The dtype in which products of `dtype` are summed. Narrow integers wrap alike when cast back."""
    return np.dtype(np.int32 if is_integer(dtype) else np.float32) if dtype.itemsize < 4 else dtype


def centred(x: Value, zero: Value | None) -> Value:
    """A quantised operand as int16, in which pairs of products cannot saturate."""
    if x.constant is None and zero is not None and zero.constant is not None and x.dtype.itemsize == 1:
        # By way of int32, in which the rescaling before it may have left the bytes.
        return ops.cast(ops.cast(x, dtype=np.int32) - ops.cast(zero, dtype=np.int32), dtype=np.int16)
    return less_zero_point(x, zero, np.int16)


def fits_int16(node: Node) -> bool:
    """Whether `centred` can hold the operands of an integer matmul or convolution."""
    x, weights, x_zero, _ = node.inputs
    are_bytes = all(value.dtype.itemsize == 1 for value in (weights, *node.inputs[2:]) if value)
    return are_bytes and (x.dtype.itemsize == 1 or (x.dtype == np.int16 and x_zero is None))


def pad_last_axis_to_even(x: Value) -> Value:
    none = (0,) * x.rank
    return x if x.shape[-1] % 2 == 0 else ops.pad(x, low=none, high=(*none[1:], x.shape[-1] % 2))


class Lifetime(Enum):
    """Of a right operand, which decides when it is packed."""

    CONSTANT = "while compiling"
    OUTSIDE_LOOP = "by a kernel of its own, before the loop"
    VARIABLE = "each time that it is used"


def _lifetime(b: Value) -> Lifetime:
    return Lifetime.VARIABLE if b.constant is None else Lifetime.CONSTANT


def lower_matmul(machine: Machine, node: Node, a: Value, b: Value, lifetime: Lifetime | None = None) -> Value:
    dtype, lifetime, (a, b) = arithmetic_dtype(a.dtype), lifetime or _lifetime(b), without_reordering(a, b)
    return ops.as_dtype(_product(machine, ops.as_dtype(a, dtype), ops.as_dtype(b, dtype), node, lifetime), a.dtype)


def without_reordering(a: Value, b: Value) -> tuple[Value, Value]:
    """Where `a` flattens a transposed tensor, reorders the rows of constant weights instead."""
    if b.constant is None or b.rank != 2 or not a.node or a.op is not ops.reshape:
        return a, b
    image, kept = a.node.inputs[0], a.rank - 1
    permutation = image.node.attributes["permutation"] if image.op is ops.transpose else ()
    keeps_rows = permutation[:kept] == tuple(range(kept)) and image.shape[:kept] == a.shape[:kept]
    if not permutation or not keeps_rows or product(image.shape[kept:]) != b.shape[0]:
        return a, b
    order = np.argsort(permutation[kept:]).tolist()
    rows = ops.transpose(ops.reshape(b, shape=(*image.shape[kept:], b.shape[1])), permutation=(*order, len(order)))
    return ops.reshape(image.node.inputs[0], shape=a.shape), ops.reshape(rows, shape=b.shape)


def lower_integer_matmul(
    machine: Machine, node: Node, a: Value, b: Value, a_zero: Value | None, b_zero: Value | None
) -> Value:
    return _product(machine, centred(a, a_zero), centred(b, b_zero), node, _lifetime(b))


def _product(machine: Machine, a: Value, b: Value, node: Node, lifetime: Lifetime) -> Value:
    shape = node.output.shape
    batch = shape[: len(shape) - (a.rank > 1) - (b.rank > 1)]
    a, b = a if a.rank > 1 else ops.unsqueeze(a, 0), b if b.rank > 1 else ops.unsqueeze(b, 1)
    if a.shape[-1] != b.shape[-2] and not isinstance(b.shape[-2], int):  # A symbol would keep weights from folding.
        b = ops.assume_shape(b, shape=(*b.shape[:-2], a.shape[-1], b.shape[-1]))
    a = ops.assume_shape(a, shape=(*a.shape[:-1], b.shape[-2])) if a.shape[-1] != b.shape[-2] else a
    single, is_variable = product(b.shape[:-2]) == 1, lifetime is not Lifetime.CONSTANT
    rows, columns = product(a.shape[:-1]) if single else a.shape[-2], b.shape[-1]
    if a.dtype != np.int16 and AS_REDUCTION.chosen(columns == 1 or (is_variable and size_hint(rows) <= FEW_ROWS)):
        terms = ops.unsqueeze(a, -1) * ops.unsqueeze(b, -3)
        along_rows = b.op is ops.transpose and columns != 1
        result = ops.reduce_sum(ops.move_axis(terms, -2, -1), axes=-1) if along_rows else ops.reduce_sum(terms, axes=-2)
        return ops.reshape(result, shape=shape)
    if a.dtype.kind == "f" and is_variable and a.rank == b.rank == 2 and _splits_depth(rows, a.shape[1], columns):
        return ops.reshape(_by_parts_of_the_depth(machine, a, b), shape=shape)
    is_thin = 4 * size_hint(rows) <= min(size_hint(columns), size_hint(a.shape[-1]))
    if a.dtype.kind == "f" and is_variable and single and b.op is ops.transpose and SWAPPED.chosen(is_thin):
        left = ops.reshape(ops.move_axis(b, -1, -2), shape=(columns, a.shape[-1]))
        turned = _gemm(
            machine, left, ops.move_axis(ops.reshape(a, shape=(rows, a.shape[-1])), 0, 1), columns, Lifetime.VARIABLE
        )
        return ops.reshape(ops.move_axis(turned, 0, 1), shape=shape)
    b = ops.reshape(b, shape=b.shape[-2:] if single else (1,) * (len(batch) + 2 - b.rank) + b.shape)
    a = a if single or a.shape[:-2] == batch else ops.broadcast_to(a, shape=(*batch, *a.shape[-2:]))
    result = _gemm(machine, pad_last_axis_to_even(a) if a.dtype == np.int16 else a, b, rows, lifetime)
    return result if result.shape == shape else ops.reshape(result, shape=shape)


def _splits_depth(rows: Dimension, depth: Dimension, columns: Dimension) -> bool:
    """A small result gives threads little to share, and each would read a whole operand."""
    is_small = isinstance(size := rows * columns, int) and size <= LARGEST_SPLIT_RESULT
    is_deep = size_hint(depth, SHALLOWEST_SPLIT) >= max(SHALLOWEST_SPLIT, 8 * size_hint(rows), 8 * size_hint(columns))
    return not at_most(depth, LONGEST_SUM) and SPLIT_DEPTH.chosen(is_small and is_deep)


def _by_parts_of_the_depth(machine: Machine, a: Value, b: Value) -> Value:
    (rows, depth), columns = a.shape, b.shape[1]
    count, end = depth // LONGEST_SUM, depth // LONGEST_SUM * LONGEST_SUM
    left = ops.move_axis(ops.reshape(ops.slice_axis(a, 1, 0, end), shape=(rows, count, LONGEST_SUM)), 1, 0)
    right = ops.reshape(ops.slice_axis(b, 0, 0, end), shape=(count, LONGEST_SUM, columns))
    total = ops.reduce_sum(_gemm(machine, left, right, rows, Lifetime.VARIABLE), axes=0)
    if end == depth:
        return total
    return total + _gemm(
        machine, ops.slice_axis(a, 1, end, depth), ops.slice_axis(b, 0, end, depth), rows, Lifetime.VARIABLE
    )


def _gemm(machine: Machine, a: Value, b: Value, rows: Dimension, lifetime: Lifetime) -> Value:
    if lifetime is Lifetime.VARIABLE and (packed := packed_in_tasks(machine, b, rows)):
        return gemm_of_unpacked(a, *packed.operands, columns=b.shape[-1], microkernel=packed.microkernel)
    operands, microkernel = packed_operands(machine, b, rows, lifetime is Lifetime.CONSTANT)
    return gemm(a, *operands, columns=b.shape[-1], microkernel=microkernel)


def has_time_loop(node: Node) -> bool:
    """Whether the recurrent kernel covers this layer. The others run natively too, by their definition."""
    first, *others = cells(**node.attributes)
    alike = all(replace(other, reverse=first.reverse) == first for other in others)
    return alike and node.inputs[4] is None and (not first.resets_first or isinstance(node.outputs[1].shape[-1], int))


def _is_zero(x: Value) -> bool:
    x = x.node.inputs[0] if x.node and x.op is ops.broadcast_to else x
    return x.constant is not None and not x.constant.any()


def lower_recurrent(
    machine: Machine, node: Node, x: Value, input_weights: Value, hidden_weights: Value, *rest: Value | None
) -> Sequence[Value] | None:
    bias, _, first_hidden, first_memory, peepholes = rest
    (time, _, features), (directions, batch, width) = x.shape, node.outputs[1].shape
    kind, states = node.attributes["cell"], node.outputs[1].shape
    shape = (directions, GATES[kind], width)
    matrix = ops.move_axis(ops.reshape(input_weights, shape=(product(shape), features)), 0, 1)
    inputs = _gemm(machine, x, matrix, time * batch, _lifetime(input_weights))
    inputs, hidden_bias = ops.reshape(inputs, shape=(time, batch, *shape)), ops.full(shape, 0, x.dtype)
    if bias is not None:
        halves = ops.reshape(bias, shape=(directions, 2, *shape[1:]))
        input_bias, hidden_bias = (ops.squeeze(ops.slice_axis(halves, 1, half, half + 1), 1) for half in (0, 1))
        inputs = inputs + input_bias
    in_phases = cells(**node.attributes)[0].resets_first
    units = RECURRENT_UNITS if in_phases or size_hint(width, 0) > RECURRENT_UNITS else width
    blocks = ceil_divide(width, units) if isinstance(width, int) else 1
    weights = pad_axis(ops.reshape(hidden_weights, shape=(*shape, width)), 2, 0, blocks * units - width)
    weights = ops.transpose(ops.reshape(weights, shape=(*shape[:2], blocks, units, width)), permutation=(0, 2, 4, 1, 3))
    tile = choose_tile(machine, x.dtype, units if in_phases else shape[1] * units, batch)
    if in_phases:  # No panel may straddle two gates.
        tile = replace(tile, vectors=math.gcd(tile.vectors, RECURRENT_UNITS // tile.lanes))
    panels = pack(ops.reshape(weights, shape=(directions, blocks, width, shape[1] * units)), tile.width)
    first = [state or ops.full(states, 0, x.dtype) for state in (first_hidden, first_memory)]
    return time_loop(
        inputs,
        panels,
        hidden_bias,
        ops.assume_shape(first[0], shape=states),
        first[1] if kind == "lstm" else None,
        peepholes and ops.reshape(peepholes, shape=(directions, 3, width)),
        from_zero=_is_zero(first[0])
        and hidden_weights.constant is not None
        and bool(np.isfinite(hidden_weights.constant).all()),
        units=units,
        cells=tuple(cells(**node.attributes)),
        tile=tile,
    )
