"""Scaling a matrix of weights to an even size, as the float inner product needs, and finding where that fails."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fusewright.ir import Array
from fusewright.kernels.gemm.float_inner_product import FEWEST_TERMS

ELEMENTS_AT_A_TIME = 1 << 18
"""So that the temporary arrays stay in the cache."""
SMALLEST_SCALE = 2.0**-60
SMALL, MOST_SMALL, TINY, MOST_TINY = 1 / 32, 1 / 4, 1 / 512, FEWEST_TERMS // 2
"""The share of a balanced column that may be small, and how many of its weights may be tiny or masked. Of normal ones,
2% are small. A result's error follows its whole row and column, so a row's large elements must not all meet those.
"""


class Balance(NamedTuple):
    """The weights are `channels[:, None] * balanced * columns`. The factors are powers of two, or zero."""

    channels: Array
    columns: Array
    surpluses: Array
    """For each balanced column, the sum of `b1 * b2` over its triples."""
    is_even: Array
    """Whether each column suits the inner product."""


def reciprocals(factors: Array) -> Array:
    """One in place of a zero's, as that scales only zeros."""
    return 1 / np.where(factors == 0, 1, factors)


def are_whole(filters: Array) -> Array:
    """Whether each row holds only whole numbers or simple fractions, whose sums people compare exactly."""
    largest = np.maximum(-filters.min(1), filters.max(1))
    steps = np.minimum(np.exp2(np.floor(np.log2(np.maximum(largest, 1e-30))) - 7), 1)[:, None]
    return np.asarray((np.rint(filters / steps) * steps == filters).all(1))


def balance(weights: Array) -> Balance | None:
    """For float32 of [depth, columns]. None if they are not all finite."""
    depth, count = weights.shape
    channels = np.zeros(depth, np.float32)
    for part in _by_columns(weights):
        sizes = np.abs(part)
        channels += sizes @ _reciprocal_or_zero(sizes.sum(0))
    if not np.isfinite(channels).all() or not channels.any():
        return None
    # With signs at random, the surplus terms of a row that is all positive do not add up.
    signs = np.random.default_rng(0).choice([-1, 1], depth).astype(np.float32)
    channels = _nearest_power(channels / channels.max()) * signs
    parts = (_balance_columns(part * reciprocals(channels)[:, None], channels) for part in _by_columns(weights))
    columns, surpluses, is_even = map(np.concatenate, zip(*parts, strict=True))
    is_even &= ~are_whole(weights[:: max(depth // 32, 1)].T) | (columns == 0)
    # A row times the channels' factors then overflows no sooner than its products do.
    shift = columns.max() / 2
    is_in_range = SMALLEST_SCALE < shift < 1 / SMALLEST_SCALE and np.isfinite(surpluses).all()
    return Balance(channels * shift, columns / shift, surpluses, is_even) if is_in_range else None


def _by_columns(weights: Array) -> Iterator[Array]:
    step = max(ELEMENTS_AT_A_TIME // len(weights), 64)
    return (weights[:, start : start + step] for start in range(0, weights.shape[1], step))


def _reciprocal_or_zero(sizes: Array) -> Array:
    return (sizes != 0) / np.maximum(sizes, SMALLEST_SCALE)


def _nearest_power(sizes: Array) -> Array:
    return np.exp2(np.rint(np.log2(np.maximum(sizes, SMALLEST_SCALE)))) * (sizes != 0)


def _balance_columns(weights: Array, channels: Array) -> tuple[Array, Array, Array]:
    """The scales, surpluses and evenness of some columns."""
    third, used = len(weights) // 3, np.count_nonzero(channels)
    sizes = np.abs(weights)
    scales = _nearest_power(sizes.sum(0) * np.float32(1.25 / used))
    surplus = weights[:third] * reciprocals(scales) ** 2 * weights[third : 2 * third]
    # Where large weights meet in a pair, the column is made smaller, until its surplus is no worse than a row's.
    shrink = _nearest_power(np.maximum(np.einsum("ij,ij->j", surplus, surplus) / np.float32(used), 1) ** 0.25)
    scales *= shrink
    small, tiny = ((sizes < limit * scales).sum(0, np.int32) - (len(weights) - used) for limit in (SMALL, TINY))
    return scales, surplus.sum(0, np.float64) / shrink**2, (small <= MOST_SMALL * used) & (tiny <= MOST_TINY)
