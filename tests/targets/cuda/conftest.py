"""These tests use Triton's interpreter. With TRITON_INTERPRET=0 they use a GPU."""

import os
import zlib

import pytest

os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture
def target():
    return "cuda"


@pytest.fixture(params=[False, True], ids=["static", "symbolic"])
def symbolic(request):
    return request.param


@pytest.fixture(scope="session")
def compiler(tmp_path_factory):
    """A process that compiles kernels. Triton cannot in one that has imported it for interpreting."""
    pytest.importorskip("torch", reason="the cuda extra is not installed")
    pytest.importorskip("triton", reason="the cuda extra is not installed")
    from cuda_checks import Compiler

    with Compiler(tmp_path_factory.mktemp("triton")) as process:
        yield process


@pytest.fixture
def card(request):
    """Each test has one of the cards, by its name, unless FUSEWRIGHT_CARD names one for all."""
    from cuda_checks import CARDS

    from fusewright.targets.cuda.kernels.context import Gpu

    own = [*CARDS][zlib.crc32(request.node.name.encode()) % len(CARDS)]
    return Gpu(**CARDS[os.environ.get("FUSEWRIGHT_CARD", own)])


@pytest.fixture(autouse=True)
def watched(card, compiler, monkeypatch):
    """Every kernel that a test interprets must compile for its card, stay in its buffers and be free of races."""
    from cuda_checks import watch_memory

    from fusewright.targets.cuda import devices

    def load(device, sources):
        for source in sources:
            compiler.submit(source, device.gpu)

    monkeypatch.setattr(devices.Interpreter, "load", load)
    monkeypatch.setattr(devices, "INTERPRETED_GPU", card)
    watch_memory(monkeypatch)
    yield
    compiler.wait()
