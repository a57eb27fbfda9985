"""An exported model's weights: a header, and then the block as the kernels read it.

The header has a magic string, a digest of the code that goes with the file, and a checksum of the block. The object
file holds a copy of the header.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from fusewright.codegen.language import BYTE, INDEX, INT, Buffer, Expression, Variable, call, loop, table
from fusewright.ir import Array

MAGIC = b"Fusewright data\n"
HEADER = struct.Struct("<16s32sQQ")
CHUNK_WORDS = 1 << 18


class _Checksum:
    """Fletcher's sum of 32-bit words and the sum of its running totals, both modulo 2**64."""

    def __init__(self) -> None:
        self.total = self.weighted = 0

    def add(self, data: Array) -> None:
        all_words = data.view("<u4")
        for start in range(0, len(all_words), CHUNK_WORDS):
            totals = np.cumsum(all_words[start : start + CHUNK_WORDS], dtype=np.uint64)
            self.weighted = (self.weighted + len(totals) * self.total + int(totals.sum())) % 2**64
            self.total = (self.total + int(totals[-1])) % 2**64


@dataclass(frozen=True)
class WeightsFile:
    """What generated code must know in order to recognise the file."""

    header: bytes
    size: int

    def starts_with_header(self, mapped: Expression, length: int = HEADER.size) -> Expression:
        expected = table(np.frombuffer(self.header, np.uint8)).address()
        return call("memcmp", mapped, expected, length, result=INT).equals(0)

    def has_right_checksum(self, mapped: Expression) -> Expression:
        block = (Buffer(mapped, BYTE) + HEADER.size).view(np.uint32)
        stated = (Buffer(mapped, BYTE) + (HEADER.size - 16)).view(INDEX)
        total, weighted = Variable(0), Variable(0)
        for word in loop((self.size - HEADER.size) // 4):
            total.value += block[word].to(INDEX)
            weighted.value += total.value
        matches: Expression = total.value.equals(stated[0]) & weighted.value.equals(stated[1])
        return matches


def write_weights(file: BinaryIO, arrays: Iterable[tuple[int, Array]], size: int, code_digest: bytes) -> WeightsFile:
    """`arrays` come with their offsets in a block of `size` bytes, in order. Offsets and size are multiples of 4."""
    checksum, position = _Checksum(), 0
    file.write(MAGIC.ljust(HEADER.size, b"\0"))

    def write(data: Array) -> int:
        checksum.add(data)
        return file.write(data.data)

    for offset, array in arrays:
        position += write(np.zeros(offset - position, np.uint8))
        data = np.zeros(array.nbytes + -array.nbytes % 4, np.uint8)
        np.copyto(data[: array.nbytes].view(array.dtype).reshape(array.shape), array)
        position += write(data)
    write(np.zeros(size - position, np.uint8))
    file.seek(0)
    file.write(header := HEADER.pack(MAGIC, code_digest, checksum.total, checksum.weighted))
    return WeightsFile(header, HEADER.size + size)
