"""Buffers that grow in place. Positions past a cache's length are nobody's, so writing there changes no state."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusewright.errors import InputError
from fusewright.ir import Array
from fusewright.machine import CACHE_LINE
from fusewright.targets.state.plan import Cache

SPARE_POSITIONS = 64


def positions(axis: int, start: int, stop: int) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(start, stop))


def length_marker(length: int) -> Array:
    return np.empty((length, 0), np.uint8)


def with_room(array: Array, axis: int, kept: int, needed: int) -> Array:
    """A new buffer with the first `kept` positions. It is half as long again as needed, so that copies are rare."""
    shape = (*array.shape[:axis], needed + needed // 2 + SPARE_POSITIONS, *array.shape[axis + 1 :])
    size = int(np.prod(shape)) * array.itemsize
    try:
        memory = np.empty(size + CACHE_LINE, np.uint8)
    except MemoryError:
        raise InputError(f"a state of {size / 2**30:.1f} GiB does not fit in memory") from None
    buffer = memory[-memory.ctypes.data % CACHE_LINE :][:size].view(array.dtype).reshape(shape)
    buffer[positions(axis, 0, kept)] = array[positions(axis, 0, kept)]
    return buffer


def is_mostly_empty(buffer: Array, axis: int, length: int) -> bool:
    return bool(buffer.shape[axis] > 4 * (length + SPARE_POSITIONS))


def append(cache: Cache, buffers: Sequence[Array], length: int, results: list[Array], shared: bool) -> int:
    """Replaces the cache's new positions in `results` with buffers that hold them, and returns the new length.

    `shared` says that someone has a view of the positions in use.
    """
    axis, first = cache.axis, cache.members[0]
    end = length + results[first].shape[axis]
    if cache.placement is not None:
        *starts, placed_end = results[cache.placement].tolist()
        if placed_end != end or any(start != length for start in starts):
            _overwrite(cache, buffers, length, results, starts, placed_end, shared)
            return int(placed_end)
    place, fits = positions(axis, length, end), end <= buffers[first].shape[axis]
    # A long first prompt's results serve as the buffers, so that its answer waits for no copy.
    for member in cache.members if fits or length else ():
        buffer = buffers[member] if fits else with_room(buffers[member], axis, length, end)
        buffer[place] = results[member]
        results[member] = buffer
    return int(end)


def _overwrite(
    cache: Cache, buffers: Sequence[Array], length: int, results: list[Array], starts: list[int], end: int, shared: bool
) -> None:
    """As `write_cache` does, for a padded batch. This changes positions in use, so an interruption puts them back."""
    moves = shared or end > buffers[cache.members[0]].shape[2]
    changed = positions(2, min([*starts, length]), length)
    before = [] if moves else [(buffers[member], buffers[member][changed].copy()) for member in cache.members]
    try:
        for member in cache.members:
            buffer, new = with_room(buffers[member], 2, length, end) if moves else buffers[member], results[member]
            for entry, start in enumerate(starts * (len(buffer) // max(len(starts), 1))):
                buffer[entry, :, min(start, length) : end] = 0
                count = max(min(new.shape[2], end - start), 0)
                buffer[entry, :, start : start + count] = new[entry, :, :count]
            results[member] = buffer
    except BaseException:
        for buffer, old in before:
            buffer[changed] = old
        raise
