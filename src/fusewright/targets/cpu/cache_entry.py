"""The file that holds one compiled model: a checksum, the length of a pickle, the pickle, and blocks of weights."""

from __future__ import annotations

import ctypes
import io
import mmap
import os
import pickle
import struct
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import BinaryIO

import numpy as np

from fusewright.ir import Array
from fusewright.runtime.memory import HUGE_PAGE, allocate
from fusewright.targets.cpu.executable import Executable
from fusewright.targets.cpu.fingerprints import in_chunks
from fusewright.targets.cpu.native import NativeModel
from fusewright.targets.model import Model

HEADER = struct.Struct("<QQ")
SMALLEST_MAPPED_BYTES = 32 << 20
"""Smaller weights are copied, since sharing them between processes would save little."""
SMALLEST_REMAPPED_BYTES = 128 << 20
"""From this size on, the process that writes an entry maps it too."""
PIECE_BYTES = 8 * HUGE_PAGE
MAP_FIXED = 0x10

Description = tuple[int, Executable, int, list[int]]
"""A compiled part: its number, its executable without the weights, their size, and their checksums."""


def _checksums(weights: Array) -> list[int]:
    return in_chunks(zlib.crc32, weights.data)


def _start_of_block(file: BinaryIO, size: int) -> int:
    """A block that will be mapped starts at a huge page's boundary, so that it can lie in such pages."""
    return file.tell() + (-file.tell() % HUGE_PAGE if size >= SMALLEST_MAPPED_BYTES else 0)


class _Pickler(pickle.Pickler):
    """Sets the weights aside, wherever in the model its compiled parts are."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.blocks: dict[int, Array] = {}

    def persistent_id(self, item: object) -> Description | None:
        if not isinstance(item, NativeModel):
            return None
        weights = self.blocks[id(item)] = item.executable.weights
        number = list(self.blocks).index(id(item))
        return number, replace(item.executable, weights=np.empty(0)), len(weights), _checksums(weights)


class _Unpickler(pickle.Unpickler):
    def __init__(self, description: BinaryIO, file: BinaryIO, threads: int | None) -> None:
        super().__init__(description)
        self._file, self._threads = file, threads
        self._parts: dict[int, NativeModel] = {}

    def persistent_load(self, description: Description) -> NativeModel:
        number, executable, size, checksums = description
        if number not in self._parts:
            if _checksums(weights := _read_block(self._file, size)) != checksums:
                raise ValueError("the weights are damaged")
            self._parts[number] = NativeModel(replace(executable, weights=weights), self._threads)
        return self._parts[number]


def _read_block(file: BinaryIO, size: int) -> Array:
    start = file.seek(_start_of_block(file, size))
    if size < SMALLEST_MAPPED_BYTES:
        block = allocate(size)
        return block[: file.readinto(block.data)]  # type: ignore[attr-defined]
    mapping = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ, offset=start)
    with suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    file.seek(start + size)
    return np.frombuffer(mapping, np.uint8)


def read_model(file: BinaryIO, threads: int | None, is_current: Callable[[dict[str, bytes]], bool]) -> Model:
    """Raises ValueError if the entry is damaged, or `is_current` rejects the digests that were written with it."""
    checksum, length = HEADER.unpack(file.read(HEADER.size).ljust(HEADER.size, b"\xff"))
    if length > os.fstat(file.fileno()).st_size or zlib.crc32(content := file.read(length)) != checksum:
        raise ValueError("the entry is damaged")
    if not is_current(pickle.load(description := io.BytesIO(content))):
        raise ValueError("the external data has changed")
    model: Model = _Unpickler(description, file, threads).load()
    return model


def write_model(file: BinaryIO, model: Model, digests: dict[str, bytes], most_bytes: int) -> None:
    """Raises ValueError if the model is too large or holds something that does not pickle."""
    pickle.dump(digests, description := io.BytesIO())
    try:
        (pickler := _Pickler(description)).dump(model)
    except (pickle.PicklingError, AttributeError, TypeError) as problem:
        raise ValueError(problem) from None
    content = description.getbuffer()
    if len(content) + sum(map(len, pickler.blocks.values())) > most_bytes:
        raise ValueError("the model is too large")
    file.writelines((HEADER.pack(zlib.crc32(content), len(content)), content))
    for block in pickler.blocks.values():
        file.seek(_start_of_block(file, len(block)))
        if len(block) >= SMALLEST_REMAPPED_BYTES and sys.platform == "linux":
            _write_and_remap(file, block)
        else:
            file.write(block.data)


def _write_and_remap(file: BinaryIO, block: Array) -> None:
    """Writes a block from `allocate`, and maps each piece of the file over the memory that it came from.

    The system's file cache then reuses that memory for the next piece, so the weights never exist twice. Besides the
    memory this saves time, since a virtual machine can take seconds to provide a gigabyte that it has not used lately.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
    libc.mmap.restype = ctypes.c_void_p
    libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    block.flags.writeable = False
    for start in range(0, len(block), PIECE_BYTES):
        piece, offset = block[start : start + PIECE_BYTES], file.tell()
        file.write(piece.data)
        file.flush()
        # These two raise while the piece is still intact. A network file system reports a failed write on closing.
        os.close(os.dup(file.fileno()))
        mmap.mmap(file.fileno(), len(piece), access=mmap.ACCESS_READ, offset=offset).close()
        place = piece.ctypes.data, len(piece)
        if libc.mmap(*place, mmap.PROT_READ, mmap.MAP_SHARED | MAP_FIXED, file.fileno(), offset) != place[0]:
            raise MemoryError(os.strerror(ctypes.get_errno()))
        libc.madvise(*place, mmap.MADV_HUGEPAGE)
