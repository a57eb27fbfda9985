"""The factors of a product of two tiles, in the forms that each method multiplies.

bfloat16x6 is float32 on tensor cores. Three bfloat16 parts hold all 24 bits of a factor. Of the nine products of
parts it computes six, as the other three are no larger than float32's own rounding of the product.
"""

from __future__ import annotations

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from fusewright.codegen.language import Expression, lift, select
from fusewright.codegen.triton.tiles import dot
from fusewright.ir import Array, DType
from fusewright.targets.cuda.kernels.tiling import Method

BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
HALVES: dict[Method, DType] = {"bfloat16x6": BFLOAT16, "bfloat16": BFLOAT16, "float16": np.dtype(np.float16)}
UPPER_HALF, HALF_A_PLACE = -(1 << 16), 1 << 15


def parts_of(x: Expression, method: Method) -> list[Expression]:
    if method != "bfloat16x6":
        return [x.to(HALVES.get(method, x.dtype))]
    # The first part is cut off, since rounding could overflow. Adding zero gives a NaN some bits in that half.
    high = ((x + 0.0).bits_as(np.int32) & UPPER_HALF).bits_as(np.float32)
    # Rounding by hand lets the casts take two elements at once. A cast there and back is done one by one, and slowly.
    middle = (((x - high).bits_as(np.int32) + HALF_A_PLACE) & UPPER_HALF).bits_as(np.float32)
    return [part.to(BFLOAT16) for part in (high, middle, x - high - middle)]


@np.errstate(all="ignore")
def parts_of_weights(x: Array, method: Method) -> list[Array]:
    """`parts_of`, at compile time."""
    if method != "bfloat16x6":
        return [x.astype(HALVES.get(method, x.dtype), copy=False)]
    high = ((x + 0).view(np.int32) & UPPER_HALF).view(np.float32)
    middle = (x - high).astype(BFLOAT16)
    return [high.astype(BFLOAT16), middle, (x - high - middle.astype(np.float32)).astype(BFLOAT16)]


def add_product(
    a: Sequence[Expression], b: Sequence[Expression], addend: Expression, sizes: tuple[int, int, int], method: Method
) -> Expression:
    """`a @ b + addend`, from the parts of `a` and `b`."""
    if method != "bfloat16x6":
        return dot(a[0], b[0], addend, sizes, tf32=method == "tf32")
    small = lift(0, addend.dtype)
    for left, right in ((0, 2), (2, 0), (1, 1), (0, 1), (1, 0)):
        small = dot(a[left], b[right], small, sizes)
    # An infinite factor makes these NaN, and then the first parts alone give the answer.
    small = select(small.differs(small), 0.0, small)
    # Tensor cores round their sums towards zero, so the running total stays outside them.
    return addend + dot(a[0], b[0], small, sizes)
