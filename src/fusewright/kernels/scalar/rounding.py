"""Integer arithmetic that float32 does exactly, and in fewer instructions."""

from __future__ import annotations

import numpy as np

from fusewright.codegen.language import Expression, apply, at_least, no_more_than
from fusewright.ir import DType, TensorType, Value, primitive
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


@primitive
def limited(x: Value, *, low: float | None = None, high: float | None = None) -> TensorType:
    """`clip` of a float32 that is not NaN, to a `high` of at least 0, by comparing bits.

    Unlike floats, integers are compared on units that do not multiply.
    """
    return x.tensor


@primitive
def whole(x: Value) -> TensorType:
    """A float32 that is known to be an integer below `ROUNDER_REACH` in size, as int32."""
    return TensorType(np.dtype(np.int32), x.shape)


@primitive
def float_rescaled(x: Value, factor: Value, *, zero: int, low: int, high: int, dtype: DType) -> TensorType:
    """`clip(round(x * factor) + zero, low, high)` as bytes, for int32 that float32 holds wherever it matters.

    It has no kernel: `lower.quantised.epilogues` spells it to suit its neighbours.
    """
    return TensorType(dtype, x.shape)


fused.elementwise = limited.elementwise = whole.elementwise = float_rescaled.elementwise = True


@spells(fused)
def _fused(x: Expression, factor: Expression, addend: Expression) -> Expression:
    return apply("fused_multiply_add", x, factor, addend)


@spells(limited)
def _limited(x: Expression, *, low: float | None, high: float | None) -> Expression:
    bits = x.bits_as(np.int32)
    if low is not None and low > 0:
        bits = at_least(bits, int(np.float32(low).view(np.int32)))
    elif low is not None:  # As unsigned integers, negative numbers come last, in order of size.
        bits = no_more_than(bits.to(np.uint32), int(np.float32(-abs(low)).view(np.uint32))).to(np.int32)
    return (bits if high is None else no_more_than(bits, int(np.float32(high).view(np.int32)))).bits_as(np.float32)


@spells(whole)
def _whole(x: Expression) -> Expression:
    return x.to(np.int32)
