"""The one block of memory that holds a model's weights, in the forms that its kernels read."""

from __future__ import annotations

import gc
import mmap
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import cast

import numpy as np

from fusewright.ir import Array
from fusewright.lower.program import padded
from fusewright.machine import CACHE_LINE, available_cores

WORTH_COLLECTING_BYTES = 128 << 20
MOST_BYTES_IN_PROGRESS = 64 << 20
"""Each thread computes a weight of its own if all together fit this. They share the copy of a larger one."""
MOST_COPYING_THREADS = 8


class Weights:
    """Arrays, or recipes for them, and their places. `size` includes a spare cache line at the end."""

    def __init__(self) -> None:
        self._placed: dict[int, tuple[int, Array]] = {}
        self.size = CACHE_LINE

    def offset_of(self, array: Array) -> int:
        if id(array) not in self._placed:
            self._placed[id(array)] = self.size - CACHE_LINE, array
            self.size += cast("int", padded(array.nbytes))
        return self._placed[id(array)][0]

    def drain(self) -> Iterator[tuple[int, Array]]:
        """Gives each array or recipe in turn, with its offset, and then lets go of it and of what it was made from.

        If the graph has been dropped by now, that frees the source's weights as fast as the block fills.
        """
        if self.size >= WORTH_COLLECTING_BYTES:
            gc.collect()  # A node and its outputs refer to each other.
        for key in list(self._placed):
            yield self._placed.pop(key)

    def move_into(self, block: Array) -> None:
        """The largest go first. A source that two share, such as a tied embedding, is then freed early and reused."""
        self._placed = dict(sorted(self._placed.items(), key=lambda item: -item[1][1].nbytes))
        workers = min(available_cores(), MOST_COPYING_THREADS)
        with ThreadPoolExecutor(workers) as executor:
            copies = []
            for offset, array in self.drain():
                place = block[offset : offset + array.nbytes].view(array.dtype).reshape(array.shape)
                if array.nbytes * workers <= MOST_BYTES_IN_PROGRESS:
                    copies.append(executor.submit(np.copyto, place, array))
                else:
                    _copy_in_threads(executor, workers, place, array)
            for copy in copies:
                copy.result()


def _copy_in_threads(executor: ThreadPoolExecutor, workers: int, place: Array, recipe: Array) -> None:
    """Most copies reorder their elements, and all touch new pages. Those are touched while the recipe is computed."""
    pages = place.reshape(-1).view(np.uint8)[:: mmap.PAGESIZE]
    touching = executor.map(lambda part: part.fill(0), np.array_split(pages, workers))
    array = np.asarray(recipe)
    list(touching)
    axis = next((axis for axis, size in enumerate(array.shape) if size >= workers), 0)
    list(executor.map(np.copyto, *(np.array_split(item, workers, axis) for item in (place, array))))
