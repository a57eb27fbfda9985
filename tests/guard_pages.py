"""Memory between pages that may not be touched, so that a stray access ends the process."""

import ctypes
import mmap
import os

from fusewright.runtime.memory import allocate


def _forbid(page):
    if os.name == "nt":
        no_access, before = 1, ctypes.c_ulong()
        assert ctypes.windll.kernel32.VirtualProtect(page, mmap.PAGESIZE, no_access, ctypes.byref(before))
    else:
        assert ctypes.CDLL(None).mprotect(page, mmap.PAGESIZE, 0) == 0


def guarded(size, alignment=64, at_start=False):
    """Bytes against one of their two guard pages. They read as NaN until they are written."""
    page = mmap.PAGESIZE
    pages = -(-size // page) * page
    block = allocate(pages + 2 * page, huge_pages=False)
    for offset in (0, page + pages):
        _forbid(ctypes.c_void_p(block.ctypes.data + offset))
    block[page : page + min(pages, 256 << 20)] = 0xFF
    return block[page + (0 if at_start else (pages - size) // alignment * alignment) :][:size]


def _allocator(at_start):
    regions = {}

    def allocate_region(size):
        try:
            region = guarded(size, at_start=at_start)
        except (MemoryError, OSError):
            return None
        regions[region.ctypes.data] = region
        return region.ctypes.data

    def release_region(address, size):
        del regions[address]

    callbacks = (
        ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)(allocate_region),
        ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(release_region),
    )
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(callbacks))  # Models may outlive this module.
    return tuple(ctypes.cast(callback, ctypes.c_void_p).value for callback in callbacks)


GUARDED_AT_END, GUARDED_AT_START = _allocator(False), _allocator(True)
"""For `runtime_library().allocator`."""
