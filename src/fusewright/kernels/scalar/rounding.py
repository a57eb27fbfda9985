"""Integer arithmetic that float32 does exactly, and in fewer instructions."""

from __future__ import annotations

import numpy as np

from fusewright import ops
from fusewright.codegen.language import Expression, apply
from fusewright.ir import Array, DType, TensorType, Value, primitive
from fusewright.ir.requirements import broadcast_shapes
from fusewright.kernels.scalar.table import spells
from fusewright.machine import Machine

ROUNDER_REACH = 2**22
"""Within this of `mathematics.ROUNDER`, float32 holds just the integers, and its bits count them."""


def fuses(machine: Machine) -> bool:
    """Whether `fused` is one instruction."""
    return machine.has("fma") or machine.has("neon")


@primitive
def fused(x: Value, factor: Value, addend: Value) -> TensorType:
    """`x * factor + addend`, rounded once."""
    return TensorType(x.dtype, broadcast_shapes(x.shape, factor.shape, addend.shape))


@fused.means
def _rounded_once(x: Array, factor: Array, addend: Array) -> Array:
    """float64 holds the product. Where it cannot hold the sum, an odd last bit keeps float32 from seeing a tie."""
    product = x.astype(np.float64) * factor
    total = product + addend
    from_addend = total - product
    lost = (product - (total - from_addend)) + (addend - from_addend)
    is_even = np.asarray(total).view(np.int64) & 1 == 0
    return np.where((lost != 0) & is_even, np.nextafter(total, np.copysign(np.inf, lost)), total)


@ops.elementwise_composite
def limited(x: Value, *, low: float | None = None, high: float | None = None) -> Value:
    """`clip` of a float32 that is not NaN, by comparing bits, which units that do not multiply can do.

    As signed integers the positive floats are in order, after all the negative ones. As unsigned integers the
    negative floats are in order of size, after all the positive ones.
    """
    for limit, is_low in ((low, True), (high, False)):
        if limit is not None:
            bits = np.array(limit, np.float32).view(np.uint32 if np.signbit(limit) else np.int32)
            pick = ops.maximum if is_low != np.signbit(limit) else ops.minimum
            x = ops.bitcast(pick(ops.bitcast(x, dtype=bits.dtype), bits), dtype=np.float32)
    return x


@primitive
def exact_int32(x: Value) -> TensorType:
    """A float32 that is known to be an integer below `ROUNDER_REACH` in size, as int32."""
    return TensorType(np.dtype(np.int32), x.shape)


@primitive
def float_rescaled(x: Value, factor: Value, *, zero: int, low: int, high: int, dtype: DType) -> TensorType:
    """`clip(round(x * factor) + zero, low, high)` as bytes, for int32 that float32 holds wherever it matters.

    It has no kernel: `lower.quantised.epilogues` spells it to suit its neighbours.
    """
    return TensorType(dtype, x.shape)


fused.elementwise = exact_int32.elementwise = float_rescaled.elementwise = True


@spells(fused)
def _fused(x: Expression, factor: Expression, addend: Expression) -> Expression:
    return apply("fused_multiply_add", x, factor, addend)


@spells(exact_int32)
def _exact_int32(x: Expression) -> Expression:
    return x.to(np.int32)
