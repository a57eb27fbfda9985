"""Notices changes to weights that were compiled in.

PyTorch does not count writes through `.data` or NumPy, so only reading a weight tells whether it has changed.
"""

from __future__ import annotations

import ctypes
from functools import cache

import numpy as np
import torch

from fusewright import api, ops
from fusewright.ir import Array, Graph
from fusewright.targets.model import Model

BLOCK_WORDS = 1024
LEAST_BLOCKS = 4
"""A smaller weight is copied faster than the checksum is called."""
SAMPLED_ELEMENTS = 32


@cache
def block_checksums(threads: int | None) -> Model:
    """A multilinear hash of each block, which runs at the speed of memory.

    The products of 32-bit words and random odd keys are summed in 64 bits. A change to one word always shows, and any
    other change escapes with a probability of at most 2**-31.
    """
    keys = np.random.default_rng(0).integers(0, 2**32, BLOCK_WORDS, np.uint32) | 1
    words = ops.input("words", ["blocks", BLOCK_WORDS], np.uint32)
    products = ops.cast(words, dtype=np.uint64) * keys.astype(np.uint64)
    return api.compile(Graph([words], ops.reduce_sum(products, axes=1)), threads=threads)


def _memory(tensor: torch.Tensor) -> Array:
    """The bytes from the first element to the last. It does not keep them alive, so check the address before use."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return np.asarray((ctypes.c_uint8 * ((last + 1) * tensor.itemsize)).from_address(tensor.data_ptr()))


class Checksum:
    """Reads all of a weight."""

    def __init__(self, tensor: torch.Tensor, threads: int | None) -> None:
        memory = _memory(tensor)
        count = len(memory) // (4 * BLOCK_WORDS)
        end = count * 4 * BLOCK_WORDS if count >= LEAST_BLOCKS else 0
        self.blocks, self.rest = memory[:end].view(np.uint32).reshape(-1, BLOCK_WORDS), memory[end:]
        self.hash = block_checksums(threads) if end else None

    def __call__(self, tensor: torch.Tensor) -> object:
        return self.hash and self.hash(self.blocks).tobytes(), self.rest.tobytes()


class Sample:
    """Reads a few elements of a weight, and PyTorch's count of writes to it."""

    def __init__(self, tensor: torch.Tensor, threads: int | None) -> None:
        elements = _memory(tensor).reshape(-1, tensor.itemsize)
        self.elements = elements[:: len(elements) // SAMPLED_ELEMENTS | 1]

    def __call__(self, tensor: torch.Tensor) -> object:
        return tensor.is_inference() or tensor._version, self.elements.tobytes()
