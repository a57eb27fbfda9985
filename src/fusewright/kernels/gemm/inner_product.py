"""Winograd's inner-product trick, which halves the multiplications. For int16 it suits AVX2 without VNNI.

`a1 * b1 + a2 * b2` is `(a1 + b2) * (a2 + b1)`, less `a1 * a2` and `b1 * b2`. Those two depend on one operand each,
so their sums are made once for a row and once for a column. Steps go in neighbouring pairs.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusewright.codegen.language import (
    Buffer,
    Expression,
    Variable,
    across_lanes,
    dot_pairs,
    multiply_add,
    shuffle,
    vectors,
)
from fusewright.ir import Array, Dimension
from fusewright.machine.variants import variant

INNER_PRODUCT = variant("int16_inner_product", "Halves the multiplications of int16 pairs by Winograd's identity.")
FLOAT_INNER_PRODUCT = variant("float_inner_product", "Gives a third of a float32 product's multiplications to adders.")


def inner_product_step(a: Sequence[Expression], b: Sequence[Expression], addend: Expression) -> Expression:
    """Adds two steps with their cross terms. For pairs of int16, the sums of `a` and `b` must fit 16 bits."""
    if addend.dtype.kind == "f":
        return multiply_add(a[0] + b[1], a[1] + b[0], addend)
    first, second = (
        (x.bits_as(np.int16) + y.bits_as(np.int16)).bits_as(np.int32) for x, y in zip(a, b[::-1], strict=True)
    )
    return dot_pairs(first, second, addend)


def row_correction(row: Buffer, depth: Dimension, lanes: int) -> Expression:
    """For a depth that is a multiple of four."""
    words, total = row.view(np.int32), Variable(0, np.int32, lanes)
    for step in vectors(depth // 2, lanes):
        total.value = dot_pairs(words[step], shuffle(words[step], [lane | 1 for lane in range(lanes)]), total.value)
    return -across_lanes(Expression.__add__, shuffle(total.value, range(0, lanes, 2)))


def column_corrections(panels: Array) -> Array:
    """For int16 panels of [..., steps, 2 * width], as int32 of [..., width]."""
    sums = np.einsum("...sc,...sc->...c", panels[..., ::2, :], panels[..., 1::2, :], dtype=np.int32)
    return -(sums[..., ::2] + sums[..., 1::2])
