"""Products by blockwise weights, as the GEMM driver with the microkernel that keeps those weights packed."""

from __future__ import annotations

from dataclasses import replace

import ml_dtypes
import numpy as np

from fusewright import ops
from fusewright.ir import Array, Node, Value
from fusewright.ir.dimensions import ceil_divide, product
from fusewright.kernels.gemm.block_scaled import BLOCK_SCALED, UNROLLED, BlockScaled, Method
from fusewright.kernels.gemm.driver import gemm
from fusewright.kernels.gemm.tiles import choose_tile, pack
from fusewright.lower.quantised.operands import folded, has_quads, pad_last_axis, signs_quads
from fusewright.machine import Machine

LARGEST_BLOCK = 256


def lower_block_matmul(
    machine: Machine, node: Node, x: Value, codes: Value, scales: Value, zero_points: Value | None
) -> Value | None:
    size, activation_bits = node.attributes["block_size"], node.attributes["activation_bits"]
    bits = {np.dtype(np.int8): 8, np.dtype(ml_dtypes.uint4): 4}.get(codes.dtype)
    if bits is None or size.bit_count() != 1 or not UNROLLED <= size <= LARGEST_BLOCK:
        return None
    matrix, factors, zeros = (
        _array(item or ops.constant(np.zeros((), codes.dtype))) for item in (codes, scales, zero_points)
    )
    if matrix is None or factors is None or zeros is None or not matrix.size or (bits == 8 and zeros.any()):
        return None
    if not BLOCK_SCALED.wanted(True):
        return None
    (depth, columns), count = matrix.shape, ceil_divide(len(matrix), size)
    words, sums = _words(matrix.view(np.int8), np.broadcast_to(zeros.view(np.int8), (count, columns)), size, bits)
    by_pairs = machine.has("ssse3") and not has_quads(machine) and (bits == 4 or _pairs_fit(words, activation_bits))
    method: Method = "pairs" if by_pairs else "signed quads" if signs_quads(machine) else "quads"
    # Products of pairs pass through registers of their own, and so do the halves of a byte.
    spare = 2 * by_pairs + 2 * (bits == 4)
    tile = choose_tile(
        replace(machine, registers=machine.registers - spare), np.dtype(np.uint8), columns, product(x.shape[:-1])
    )
    operands = (pack(ops.constant(item), tile.width) for item in (words, np.broadcast_to(factors, sums.shape), sums))
    x = pad_last_axis(ops.with_shape(x, (*x.shape[:-1], depth)), count * size)
    return gemm(x, *operands, columns=columns, microkernel=BlockScaled(tile, bits, size, activation_bits, method))


def _pairs_fit(words: Array, activation_bits: int) -> bool:
    """Whether no two neighbouring int8 can saturate 16 bits with their products."""
    codes = words.T.view(np.int8)
    return int(np.abs(codes[:, ::2].astype(np.int16) + codes[:, 1::2]).max()) * (2**activation_bits - 1) < 2**15


def _array(value: Value) -> Array | None:
    """Weights that an embedding table shares come through a transpose."""
    if value.node and value.op is ops.transpose and value.node.inputs[0].constant is not None:
        return folded(value)
    return value.constant


def _words(codes: Array, zeros: Array, size: int, bits: int) -> tuple[Array, Array]:
    """The first and the last operand of `BlockScaled`. The depth is filled up with codes that stand for zero."""
    columns = codes.shape[1]
    filled = np.empty((columns, len(zeros) * size), np.int8)
    filled[:, : len(codes)], filled[:, len(codes) :] = codes.T, zeros[-1][:, None]
    sums = filled.reshape(columns, -1, size).sum(2, np.int32).T - zeros.astype(np.int32) * size
    words = filled.view(np.int32)
    return (words if bits == 8 else words[:, ::2] | words[:, 1::2] << 4).T, sums << 8 | zeros
