import pytest
from guard_pages import GUARDED_AT_END

from fusewright.targets.cpu.generation import runtime_library


@pytest.fixture(params=["avx2", "avx512", "neon"])
def machine(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["static", "symbolic"])
def symbolic(request):
    return request.param


@pytest.fixture(autouse=True)
def guarded_regions(monkeypatch):
    """Ends each region of working memory at a page that may not be touched, and fills it with NaN."""
    monkeypatch.setattr(runtime_library(), "allocator", GUARDED_AT_END)
