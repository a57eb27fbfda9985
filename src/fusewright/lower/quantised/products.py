"""Quantised matrix products with constant weights."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from fusewright import ops
from fusewright.ir import Array, Dimension, Graph, Node, Value
from fusewright.ir.dimensions import product, round_up
from fusewright.kernels.gemm.driver import gemm
from fusewright.kernels.gemm.inner_product import column_corrections
from fusewright.kernels.gemm.int16_sums import INT16_SUMS, Int16Sums
from fusewright.kernels.gemm.int16_sums_packing import CENTRED_RUNS, RECTIFIED_RUNS, Packed, pack_bytes
from fusewright.kernels.gemm.microkernel import Microkernel
from fusewright.kernels.gemm.tiles import choose_tile, pack
from fusewright.kernels.gemm.weight_formats import INTEGER_FORMATS, Decoding
from fusewright.kernels.reduce.dynamic_quantize import range_quantize
from fusewright.lower.layouts import lies_channels_last
from fusewright.lower.products import centred, without_reordering
from fusewright.lower.quantised import operands
from fusewright.lower.quantised.operands import pad_last_axis
from fusewright.machine import Machine
from fusewright.machine.costs import FEWEST_FOR_CORRECTIONS, MOST_PADDING, size_hint


def lower_dynamic_quantize(machine: Machine, graph: Graph, node: Node, x: Value) -> Sequence[Value] | None:
    """Its kernel keeps the order of the elements, so for a convolution they are put channels last before it."""
    if x.dtype != np.float32:
        return None
    convolved = any(user.op is ops.integer_conv for user in graph.users.get(node.outputs[0], ()))
    if not convolved or size_hint(x.shape[1], 0) < machine.lanes:
        return range_quantize(x)
    codes, *grid = range_quantize(ops.move_axis(x, 1, -1))
    return ops.move_axis(codes, -1, 1), *grid


def lower_integer_matmul(
    machine: Machine, node: Node, a: Value, b: Value, a_zero: Value | None, b_zero: Value | None
) -> Value | None:
    if not operands.is_bytes(a, a_zero) or b.rank != 2 or node.output.rank != a.rank:
        return None
    if (weights := operands.centred_weights(b, b_zero, 1)) is None:
        return None
    a = ops.with_shape(a, (*a.shape[:-1], len(weights)))
    if a.node and a.op is ops.reshape and lies_channels_last(image := a.node.inputs[0]):
        # Layouts are not settled yet, so the transpose that the weights can absorb is spelled out for them.
        turned = ops.reshape(ops.move_axis(ops.move_axis(image, 1, -1), -1, 1), shape=a.shape)
        a, rows = without_reordering(turned, b)
        b = ops.constant(operands.folded(rows))
        weights = cast(Array, operands.centred_weights(b, b_zero, 1))
    result = byte_product(machine, a, a_zero, weights) or _by_inner_product(machine, a, a_zero, weights)
    return result or ops.integer_matmul(a, b, a_zero, b_zero)


def _by_inner_product(machine: Machine, a: Value, zero: Value | None, weights: Array) -> Value | None:
    depth, columns = weights.shape
    if not (tile := operands.tile_for_pairs(machine, depth, columns, product(a.shape[:-1]))).inner_product:
        return None
    panels = operands.folded(pack(ops.constant(weights, np.int16), tile.width))
    sums = gemm(centred(a, zero and ops.reshaped(zero, ())), panels, columns=columns, microkernel=Microkernel(tile))
    return sums + column_corrections(panels).ravel()[:columns]


def byte_product(machine: Machine, a: Value, zero: Value | None, matrix: Array) -> Value | None:
    """`(a - zero) @ matrix` with both operands left as bytes, if that is faster than widening them."""
    if (weights := operands.as_int8(matrix)) is None:
        return None
    (depth, columns), rows = weights.shape, product(a.shape[:-1])
    if operands.has_quads(machine):
        tile, (a, moved) = choose_tile(machine, a.dtype, columns, rows), operands.for_quads(machine, a)
        centre = ops.cast(ops.reshape(zero, shape=()), dtype=np.int32) + moved if zero else np.int32(moved)
        a, panels = pad_last_axis(a, round_up(depth, 4)), pack(ops.constant(weights), tile.width)
        sums = ops.constant(weights.sum(0, np.int32))
        return gemm(a, panels, columns=columns, microkernel=Microkernel(tile)) - sums * centre
    a, zero = operands.unsigned(a, zero)
    if (packed := packed_for_int16_sums(machine, weights, zero, rows)) is None:
        return None
    arrays, microkernel = packed
    a = pad_last_axis(a, round_up(depth, microkernel.runs.depth), zero)
    return gemm(a, *arrays, zero, columns=columns, microkernel=microkernel)


def packed_for_int16_sums(
    machine: Machine, weights: Array, zero: Value, rows: Dimension
) -> tuple[Packed, Int16Sums] | None:
    """Packs int8 of [depth, columns], if 16-bit sums pay. `zero` is the zero point of the uint8 rows."""
    (depth, columns), runs = weights.shape, RECTIFIED_RUNS if zero.constant == 0 else CENTRED_RUNS
    fills = columns >= FEWEST_FOR_CORRECTIONS and round_up(depth, runs.depth) <= depth * (1 + MOST_PADDING)
    if not INT16_SUMS.wanted(machine.has("ssse3") and fills):
        return None
    # Each product passes through a register of its own, and unrolled steps need another.
    tile = choose_tile(replace(machine, registers=machine.registers - 2), zero.dtype, columns, rows)
    packed = pack_bytes(weights, tile, runs)
    return packed and (packed, Int16Sums(tile, runs))


def lower_packed_matmul(
    machine: Machine, node: Node, x: Value, weights: Value, scales: Value, zero_points: Value | None
) -> Value | None:
    codes, bits = weights.constant, node.attributes["bits"]
    if codes is None or not codes.size or codes.shape[2] % 4 or bits not in (2, 4, 8) or x.dtype != np.float32:
        return None
    (columns, blocks, size), middle = codes.shape, 2 ** (bits - 1)
    tile = choose_tile(machine, x.dtype, columns, product(x.shape[:-1]))

    def panels(rows: Value) -> Value:
        return pack(ops.move_axis(rows, 0, 1), tile.width)

    def by_block(numbers: Value) -> Value:
        return panels(ops.broadcast_to(numbers, shape=(columns, blocks)))

    # Flipping a code's top bit makes it signed, and less by the middle code.
    signed = codes.reshape(columns, -1) ^ np.uint8(255 // (2**bits - 1) * middle)
    return gemm(
        pad_last_axis(x, blocks * size * 8 // bits),
        panels(ops.constant(np.ascontiguousarray(signed).view(np.int32))),
        by_block(scales),
        *([by_block(zero_points - middle)] if zero_points else []),
        columns=columns,
        microkernel=Decoding(tile, INTEGER_FORMATS[bits], size * 8 // bits),
    )
