"""Memory for large outputs, which comes back when the caller drops them.

The C library would return such memory to the system, and faulting it in again can take longer than the model.
"""

from __future__ import annotations

from collections import deque
from contextlib import suppress

import numpy as np

from fusewright.errors import InputError
from fusewright.ir import Array
from fusewright.machine import CACHE_LINE
from fusewright.runtime.memory import HUGE_PAGE, allocate

SMALLEST_LOAN = 32 << 10


class Loan(np.ndarray):
    """The base of an output. It lives as long as the output or any view of that does."""

    memory: Array | None = None
    returned: deque[Array]

    def __del__(self) -> None:
        if self.memory is not None:
            self.returned.append(self.memory)


def _for_reuse(memory: Array) -> Array:
    """Huge pages are faster to write. Only memory that comes back gets them, as they would pad each kept output."""
    is_numpys = isinstance(memory.base, np.ndarray) and memory.base.flags.owndata
    with suppress(OSError):
        return allocate(len(memory)) if is_numpys and len(memory) >= HUGE_PAGE // 2 else memory
    return memory


class Lender:
    """Keeps the memory of at most `count` dropped outputs. A deque's operations are atomic, so it needs no lock."""

    def __init__(self, count: int) -> None:
        self.returned: deque[Array] = deque(maxlen=count)

    def __call__(self, size: int) -> Loan:
        memory = self._take(size)
        loan = memory.view(Loan)
        loan.memory, loan.returned = memory, self.returned
        return loan

    def _take(self, size: int) -> Array:
        try:
            for _ in range(len(self.returned)):
                if size <= len(memory := self.returned.pop()) <= 2 * size:
                    return _for_reuse(memory)
                self.returned.appendleft(memory)
        except IndexError:  # Another thread took the last.
            pass
        try:
            memory = np.empty(size + size // 8, np.uint8)  # The spare room serves an output that grows each call.
        except MemoryError:
            raise InputError(f"an output of {size / 2**30:.1f} GiB does not fit in memory") from None
        return memory[-memory.ctypes.data % CACHE_LINE :]
