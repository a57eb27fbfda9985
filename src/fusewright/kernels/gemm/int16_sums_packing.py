"""Packs constant int8 weights for the microkernel of `int16_sums.py`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fusewright.ir import Array
from fusewright.kernels.gemm.tiles import Tile

LARGEST_SUM = 2**15 - 1


class Runs(NamedTuple):
    """How the depth is cut. A step takes four bytes of it: a pair for each of a column's two 16-bit sums."""

    steps: int
    centred: bool
    """Whether there is a zero point to take off. Each run, and then the extra steps, is headed by its weights' sums."""
    most_extra: float
    """If a larger share of the steps needs an extra one, the weights are too large for 16-bit sums to pay."""

    @property
    def depth(self) -> int:
        return 4 * self.steps

    @property
    def lines(self) -> int:
        return self.steps + self.centred


CENTRED_RUNS = Runs(16, True, 0.12)
RECTIFIED_RUNS = Runs(4, False, 0.22)
"""Rectified values use more of their range, and their runs need no heads, so short ones are better."""


class Packed(NamedTuple):
    panels: Array
    """int32 of [panels, lines, tile width]: the runs, and then the extra steps."""
    plans: Array
    """For each panel, the largest squared norm that each run allows. Then for each vector of its columns, the number
    of extra steps, and their places.
    """


def pack_bytes(weights: Array, tile: Tile, runs: Runs) -> Packed | None:
    """Packs int8 of [depth, columns], unless too many steps would need an extra one."""
    weights = np.pad(weights, ((0, -len(weights) % runs.depth), (0, -weights.shape[1] % tile.width)))
    count, width = weights.shape[1] // tile.width, tile.width
    # [panel, vector, step, lane, which sum, which of the pair]
    pairs = weights.reshape(-1, 2, 2, count, tile.vectors, tile.lanes).transpose(3, 4, 0, 5, 1, 2).copy()
    saturates = np.abs(pairs[..., 0].astype(np.int16) + pairs[..., 1]) > LARGEST_SUM // 255
    needed = saturates.reshape(*pairs.shape[:3], -1).any(-1)
    if needed.mean() > runs.most_extra:
        return None
    places = np.argsort(~needed, kind="stable")[..., : needed.sum(-1).max()]
    chosen = *np.ogrid[:count, : tile.vectors, :1][:2], places
    extra = np.zeros_like(pairs[chosen])
    extra[..., 1] = pairs[chosen][..., 1] * saturates[chosen]
    pairs[chosen] -= extra
    by_run = np.ascontiguousarray(pairs.swapaxes(1, 2)).reshape(count, -1, runs.steps, width, 2, 2)
    extra = np.ascontiguousarray(extra.swapaxes(1, 2)).reshape(count, places.shape[-1], width, 4)
    main, ending = by_run.reshape(*by_run.shape[:3], 4 * width).view(np.int32), extra.view(np.int32)[..., 0]
    if runs.centred:
        heads = _run_sums(by_run).astype(np.int16).view(np.int32).reshape(count, -1, 1, width)
        main = np.concatenate([heads, main], 2)
        ending = np.concatenate([extra.sum((1, 3), np.int32)[:, None], ending], 1)
    # If no activation is negative, weights of one sign can only cancel those of the other.
    parts = [by_run] if runs.centred else [np.maximum(by_run, 0), np.minimum(by_run, 0)]
    squares = np.max([_run_sums(np.square(part, dtype=np.int16)).max((2, 3)) for part in parts], 0)
    steps = np.concatenate([needed.sum(-1, keepdims=True), places], -1).reshape(count, -1)
    return Packed(
        np.concatenate([main.reshape(count, -1, width), ending], 1),
        np.column_stack([LARGEST_SUM**2 // np.maximum(squares, 1), steps]).astype(np.int32)[:, None],
    )


def _run_sums(by_run: Array) -> Array:
    sums = by_run.sum(2, np.int32)
    return sums[..., 0] + sums[..., 1]
