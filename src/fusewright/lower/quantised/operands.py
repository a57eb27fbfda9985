"""Operands of integer products, in the forms that instructions take."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from fusewright import ops
from fusewright.ir import Array, Dimension, Graph, Value
from fusewright.kernels.conv.winograd.kernel import transform_filters
from fusewright.kernels.gemm.inner_product import INNER_PRODUCT
from fusewright.kernels.gemm.microkernel import QUADS, SIGNED_QUADS
from fusewright.kernels.gemm.tiles import EVEN_SIZE, Tile, choose_tile
from fusewright.lower.simplify import fold_constants
from fusewright.machine import Machine
from fusewright.machine.costs import FEWEST_FOR_CORRECTIONS, size_hint
from fusewright.ops.movement import pad_axis

BYTES = (np.int8, np.uint8)
QUAD_FEATURES = {4: "i8mm", 8: "avxvnni", 16: "avx512vnni"}


def has_quads(machine: Machine) -> bool:
    """Whether to multiply four bytes at a time. It pays where that is one instruction."""
    return QUADS.wanted(machine.has(QUAD_FEATURES.get(machine.lanes, ""))) or signs_quads(machine)


def signs_quads(machine: Machine) -> bool:
    """Whether that instruction needs both operands signed, and not uint8 times int8."""
    return SIGNED_QUADS.wanted(machine.has("dotprod") and not machine.has("i8mm"))


def for_quads(machine: Machine, x: Value) -> tuple[Value, int]:
    """Bytes in the signedness that the instruction takes, and how much that adds to each."""
    dtype = np.int8 if signs_quads(machine) else np.uint8
    if x.dtype == dtype:
        return x, 0
    return ops.as_dtype(ops.as_dtype(x, np.uint8) ^ 128, dtype), -128 if dtype is np.int8 else 128


def tile_for_pairs(machine: Machine, depth: int, columns: int, rows: Dimension = EVEN_SIZE, fits: bool = True) -> Tile:
    """For constant int16 weights. The inner-product trick needs any element plus any weight to `fit` 16 bits."""
    tile = choose_tile(machine, np.dtype(np.int16), columns, rows)
    suits = machine.has("avx2") and not has_quads(machine) and tile == Tile(4, 2, 8)
    enough = min(depth, columns) >= FEWEST_FOR_CORRECTIONS and size_hint(rows) >= tile.rows
    return replace(tile, inner_product=fits and depth % 4 == 0 and INNER_PRODUCT.wanted(suits and enough))


def folded(value: Value) -> Array:
    """The array of a value that packs constants."""
    (result,) = fold_constants(Graph([], [value]), always=(ops.pad, transform_filters)).outputs.values()
    assert result.constant is not None
    return result.constant


def is_bytes(x: Value, zero: Value | None) -> bool:
    """Whether `x` is bytes with one zero point."""
    return x.dtype in BYTES and x.size != 0 and (zero is None or (zero.size == 1 and zero.dtype == x.dtype))


def centred_weights(weights: Value, zero: Value | None, axis: int) -> Array | None:
    """Constant bytes less their zero points, which may vary along `axis`."""
    if weights.constant is None or weights.dtype not in BYTES or not weights.constant.size:
        return None
    if zero is None:
        return weights.constant
    if zero.constant is None or zero.dtype not in BYTES or zero.rank > 1:
        return None
    if not zero.constant.any():
        return weights.constant
    return weights.constant.astype(np.int16) - zero.constant.reshape(-1, *[1] * (weights.rank - 1 - axis))


def as_int8(weights: Array) -> Array | None:
    fits = weights.dtype == np.int8 or (weights.min() >= -128 and weights.max() <= 127)
    return weights.astype(np.int8, copy=False) if fits else None


def unsigned(x: Value, zero: Value | None) -> tuple[Value, Value]:
    """The same real values as uint8, with a scalar zero point."""
    zero = ops.constant(0, x.dtype) if zero is None else zero
    flip = 0 if x.dtype == np.uint8 else 128
    if zero.constant is not None:
        zero = ops.constant(zero.constant.item() + flip, np.uint8)
    else:
        zero = ops.reshape(ops.cast(zero, dtype=np.uint8) ^ flip if flip else zero, shape=())
    return ops.cast(x, dtype=np.uint8) ^ flip if flip else x, zero


def pad_last_axis(x: Value, size: int, fill: Value | None = None) -> Value:
    return pad_axis(x, -1, 0, size - x.shape[-1], fill)
