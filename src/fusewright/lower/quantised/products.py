"""Quantised matrix products with constant weights."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.ir import Array, Node, Value
from fusewright.ir.dimensions import product
from fusewright.kernels.dot import choose_tile, pack
from fusewright.kernels.machine import Machine
from fusewright.kernels.matmul import panel_matmul
from fusewright.kernels.quantised.byte_matmul import RUN, byte_matmul, pack_bytes
from fusewright.kernels.quantised.code_matmul import code_matmul
from fusewright.kernels.quantised.ranges import range_quantize
from fusewright.lower.quantised import operands
from fusewright.lower.quantised.operands import pad_last_axis, rounded_up

MOST_EXTRA_STEPS = 0.2
"""Past this share, or as much padding, 16-bit sums gain nothing over 32-bit ones."""
FEWEST_COLUMNS = 64
"""Enough work on a row to pay for its norms."""


def lower_dynamic_quantize(machine: Machine, node: Node, x: Value) -> Any:
    return range_quantize(x) if x.dtype == np.float32 else None


def lower_integer_matmul(machine: Machine, node: Node, a: Value, b: Value, a_zero: Any, b_zero: Any) -> Value | None:
    if not operands.is_bytes(a, a_zero) or b.rank != 2 or node.output.rank != a.rank:
        return None
    weights = operands.centred_weights(b, b_zero, 1)
    return None if weights is None else byte_product(machine, a, a_zero, weights)


def byte_product(machine: Machine, a: Value, zero: Value | None, centred: Array) -> Value | None:
    """`(a - zero) @ centred` with both operands left as bytes, if that is faster than widening them."""
    if (weights := operands.as_int8(centred)) is None:
        return None
    (depth, columns), rows = weights.shape, product(a.shape[:-1])
    a, zero = operands.unsigned(ops.assume_shape(a, shape=(*a.shape[:-1], depth)) if a.shape[-1] != depth else a, zero)
    tile = choose_tile(machine, a.dtype, columns, rows)
    if operands.has_quads(machine):
        a, panels = pad_last_axis(a, rounded_up(depth, 4)), pack(ops.constant(weights), tile.width)
        sums = ops.constant(weights.sum(0, np.int32))
        return panel_matmul(a, panels, columns=columns, tile=tile) - ops.cast(zero, dtype=np.int32) * sums
    padded = rounded_up(depth, RUN)
    if not machine.has("ssse3") or columns < FEWEST_COLUMNS or padded > depth * (1 + MOST_EXTRA_STEPS):
        return None
    # Each product passes through a register of its own.
    tile = choose_tile(replace(machine, registers=machine.registers - 1), a.dtype, columns, rows)
    if (packed := pack_bytes(weights, tile.width, MOST_EXTRA_STEPS)) is None:
        return None
    return byte_matmul(pad_last_axis(a, padded, zero), zero, *packed, columns=columns, tile=tile)


def lower_packed_matmul(machine: Machine, node: Node, x: Value, weights: Value, scales: Value, zero_points: Any) -> Any:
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
    return code_matmul(
        pad_last_axis(x, blocks * size * 8 // bits),
        panels(ops.constant(np.ascontiguousarray(signed).view(np.int32))),
        by_block(scales),
        zero_points and by_block(zero_points - middle),
        bits=bits,
        columns=columns,
        tile=tile,
    )
