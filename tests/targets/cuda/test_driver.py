"""What a card's queue asks of the driver, as a stand-in built against NVIDIA's header receives it."""

import ctypes
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from fusewright import ops
from fusewright.ir import Graph
from fusewright.targets.cuda import driver
from fusewright.targets.cuda.generation import generate_all
from fusewright.targets.cuda.lowering import lower

torch, triton = pytest.importorskip("torch"), pytest.importorskip("triton")
devices = pytest.importorskip("fusewright.targets.cuda.devices")

STREAM = 0x700000000003


@pytest.fixture
def library(tmp_path, monkeypatch):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    headers, source = (
        Path(triton.__file__).parent / "backends/nvidia/include",
        Path(__file__).parent / "recording_driver.c",
    )
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-I", headers, source, "-o", tmp_path / "driver.so"], check=True
    )
    library = ctypes.CDLL(tmp_path / "driver.so")
    binary = SimpleNamespace(
        asm={"cubin": b"\x7fELF"}, name="kernel", metadata=SimpleNamespace(num_warps=4, shared=512)
    )
    monkeypatch.setattr(driver, "library", lambda: library)
    monkeypatch.setattr(devices, "compile_kernel", lambda source, gpu: binary)
    monkeypatch.setattr(devices.Card, "_loaded", {})
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: STREAM, raising=False)
    yield library
    assert ctypes.c_int.in_dll(library, "contexts_pushed").value == 0


@pytest.fixture
def two_launches(library, monkeypatch):
    def build(major, memory):
        properties = SimpleNamespace(major=major, minor=0, multi_processor_count=100)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
        card, x = devices.Card(0), ops.input("x", [3])
        assert (card.gpu.capability, card.gpu.multiprocessors, card.gpu.shared_bytes) == (10 * major, 100, 101376)
        sources = [*generate_all(lower(Graph([x], [x + 1, x * 2]), card.gpu), card.gpu).values()]
        for source in sources * 2:
            card.load([source])
        return card.queue([devices.Launch(source, 7, [memory], [0]) for source in sources])

    return build


def launch(what, number, memory):
    return f"{what} {number}: 7 programs of 128 threads and 512 bytes, from {memory.data_ptr()}"


@pytest.mark.parametrize(("major", "edge"), [(8, "0 before 1"), (9, "0 overlaps 1")])
def test_the_second_run_builds_a_graph_and_later_ones_update_only_what_changed(major, edge, two_launches, capfd):
    first, second = torch.zeros(3), torch.zeros(3)
    queue = two_launches(major, first)
    for memory in (first, first, second, second):
        queue.redirect(1, 0, memory)
        queue.run()
    del queue
    assert capfd.readouterr().out.splitlines() == [
        *(launch("launch", 0, first), launch("launch", 1, first), "wait"),
        *(launch("node", 0, first), launch("node", 1, first), edge, "replay", "wait"),
        *(launch("update", 1, second), "replay", "wait"),
        *("replay", "wait"),
        *("free the executable", "free the graph"),
    ]


@pytest.mark.parametrize("runs", [1, 2], ids=["building", "updating"])
def test_plain_launches_take_over_if_the_driver_refuses(runs, two_launches, library, capfd):
    first, second = torch.zeros(3), torch.zeros(3)
    queue = two_launches(9, first)
    for _ in range(runs):
        queue.run()
    capfd.readouterr()
    ctypes.c_int.in_dll(library, "refuses_graphs").value = 1
    queue.redirect(0, 0, second)
    with pytest.warns(RuntimeWarning, match="one by one.*cuGraph.*refused"):
        queue.run()
    queue.run()
    said = [line for line in capfd.readouterr().out.splitlines() if not line.startswith("free")]
    assert said == [launch("launch", 0, second), launch("launch", 1, first), "wait"] * 2
