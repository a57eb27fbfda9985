"""The one block of memory that holds a model's weights, in the forms that its kernels read."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from typing import cast

import numpy as np

from fusewright.ir import Array
from fusewright.lower.program import padded
from fusewright.machine import CACHE_LINE

WORTH_COLLECTING_BYTES = 64 << 20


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
        """Computes each array in turn, with its offset, and then lets go of it and of what it was made from.

        If the graph has been dropped by now, that frees the source's weights as fast as the block fills.
        """
        if self.size >= WORTH_COLLECTING_BYTES:
            gc.collect()  # A node and its outputs refer to each other.
        for key in list(self._placed):
            offset, array = self._placed.pop(key)
            yield offset, np.asarray(array)

    def move_into(self, block: Array) -> None:
        for offset, array in self.drain():
            np.copyto(block[offset : offset + array.nbytes].view(array.dtype).reshape(array.shape), array)
