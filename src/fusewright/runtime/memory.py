"""Page-aligned memory for weights and for the thread pool."""

from __future__ import annotations

import mmap
from contextlib import suppress

import numpy as np

from fusewright.ir import Array

HUGE_PAGE = 2 << 20


def allocate(size: int, huge_pages: bool = True) -> Array:
    """Zeroed bytes, which take no memory until they are touched. Large ones ask for huge pages."""
    huge = huge_pages and size >= HUGE_PAGE // 2 and hasattr(mmap, "MADV_HUGEPAGE")
    region = mmap.mmap(-1, size + 2 * HUGE_PAGE * huge + mmap.PAGESIZE, access=mmap.ACCESS_COPY)
    array = np.frombuffer(region, np.uint8)
    if huge:
        with suppress(OSError):  # The kernel may be built without them.
            region.madvise(mmap.MADV_HUGEPAGE)
        array = array[-array.ctypes.data % HUGE_PAGE :]
    return array[:size]
