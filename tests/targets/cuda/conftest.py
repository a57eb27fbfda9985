"""These tests use Triton's interpreter. With TRITON_INTERPRET=0 they use a GPU."""

import os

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


@pytest.fixture(autouse=True)
def watched(compiler, monkeypatch):
    """Every kernel that a test generates must compile for sm_90, stay in its buffers and be free of races."""
    from cuda_checks import watch_memory

    from fusewright.targets.cuda import model

    def load_kernel(source, load=model.load_kernel):
        compiler.submit(source)
        return load(source)

    monkeypatch.setattr(model, "load_kernel", load_kernel)
    watch_memory(monkeypatch)
    yield
    compiler.wait()
