"""Elementwise int32 ops that are one instruction of a DSP core. Lowering proves what they assume."""

from __future__ import annotations

import numpy as np

from fusewright import ops
from fusewright.codegen.c.intrinsics import HighProduct, Saturate, ShiftDown
from fusewright.ir import Value
from fusewright.kernels.scalar.table import SCALARS
from fusewright.ops.activations import elementwise_composite


@elementwise_composite
def high_product(a: Value, b: Value, addend: Value) -> Value:
    """`a * b / 2**32`, with halves rounded up, plus `addend`."""
    product = ops.cast(a, dtype=np.int64) * ops.cast(b, dtype=np.int64)
    return ops.cast(ops.shift_right(product + 2**31, 32), dtype=np.int32) + addend


@elementwise_composite
def shift_down(x: Value, count: Value) -> Value:
    """`shift_right` by a count from 0 to 31."""
    return ops.shift_right(x, count)


@elementwise_composite
def drop_zeros(x: Value, *, bits: int) -> Value:
    """`x / 2**bits`, for a multiple of that."""
    return ops.shift_right(x, bits)


@elementwise_composite
def saturate(x: Value, *, bits: int) -> Value:
    """Clips to the range of a signed integer of so many bits."""
    return ops.clip(x, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


SCALARS[high_product] = HighProduct()
SCALARS[shift_down] = lambda x, count: x >> count if count.opcode == "constant" else ShiftDown()(x, count)
SCALARS[drop_zeros] = lambda x, bits: x >> bits
SCALARS[saturate] = lambda x, bits: Saturate(bits)(x)
