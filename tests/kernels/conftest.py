import ctypes
import mmap

import numpy as np
import pytest

from fusewright.targets.cpu import memory


@pytest.fixture(params=["avx2", "avx512", "neon"])
def machine(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["static", "symbolic"])
def symbolic(request):
    return request.param


@pytest.fixture(autouse=True)
def guarded_regions(monkeypatch):
    """Ends each region of working memory at a page that may not be touched, and fills it with NaN."""

    def allocate(size):
        pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        whole = np.frombuffer(mmap.mmap(-1, pages + mmap.PAGESIZE, access=mmap.ACCESS_COPY), np.uint8)
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(whole.ctypes.data + pages), mmap.PAGESIZE, 0) == 0
        whole[:pages] = 0xFF
        return whole[(pages - size) // 64 * 64 :][:size]

    monkeypatch.setattr(memory, "allocate", allocate)
