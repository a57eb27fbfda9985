"""A cache of keys or values in which each batch entry has its own length."""

from __future__ import annotations

from fusewright.ir import Dimension, Value, composite
from fusewright.ops.activations import clip
from fusewright.ops.elementwise import where
from fusewright.ops.indexing import gather_elements
from fusewright.ops.movement import along_axis, broadcast_to, pad_axis, replaced, unsqueeze
from fusewright.ops.sources import iota


@composite
def write_cache(past: Value, new: Value, starts: Value, *, length: Dimension) -> Value:
    """A tensor of [batch, heads, length, width], which is no shorter than `past`.

    Each batch entry has its first `starts` positions from `past`, then those of `new`, then zeros.
    """
    count, shape = new.shape[2], replaced(new.shape, 2, length)
    rows = unsqueeze(iota(size=length), 1) - along_axis(starts, 0, 4)
    fresh = gather_elements(new, broadcast_to(clip(rows, 0, count - 1), shape=shape), axis=2)
    return where(rows < 0, pad_axis(past, 2, 0, length - past.shape[2]), where(rows < count, fresh, 0))
