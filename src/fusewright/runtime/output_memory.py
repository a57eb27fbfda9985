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
USES_BEFORE_HUGE_PAGES = 32


class Loan(np.ndarray):
    """The base of an output. It lives as long as the output or any view of that does."""

    memory: Array | None = None
    uses: int
    returned: deque[tuple[Array, int]]

    def __del__(self) -> None:
        if self.memory is not None:
            self.returned.append((self.memory, self.uses))


def _for_reuse(memory: Array, uses: int) -> tuple[Array, int]:
    """Huge pages are faster to write. They would pad each kept output, and moving to them means new page faults, so
    only memory that keeps coming back gets them.
    """
    with suppress(OSError):
        if uses == USES_BEFORE_HUGE_PAGES and len(memory) >= HUGE_PAGE // 2:
            return allocate(len(memory)), uses
    return memory, uses


class Lender:
    """Keeps the memory of at most `count` dropped outputs. A deque's operations are atomic, so it needs no lock."""

    def __init__(self, count: int) -> None:
        self.returned: deque[tuple[Array, int]] = deque(maxlen=count)

    def __call__(self, size: int) -> Loan:
        memory, uses = self._take(size)
        loan = memory.view(Loan)
        loan.memory, loan.uses, loan.returned = memory, uses + 1, self.returned
        return loan

    def _take(self, size: int) -> tuple[Array, int]:
        """Memory, and how often it has been lent before."""
        try:
            for _ in range(len(self.returned)):
                memory, uses = self.returned.pop()
                if size <= len(memory) <= 2 * size:
                    return _for_reuse(memory, uses)
                self.returned.appendleft((memory, uses))
        except IndexError:  # Another thread took the last.
            pass
        try:
            memory = np.empty(size + size // 8, np.uint8)  # The spare room serves an output that grows each call.
        except MemoryError:
            raise InputError(f"an output of {size / 2**30:.1f} GiB does not fit in memory") from None
        return memory[-memory.ctypes.data % CACHE_LINE :], 0
