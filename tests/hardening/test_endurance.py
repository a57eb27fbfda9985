"""What a server needs. `FUSEWRIGHT_ENDURANCE=1` makes 100,000 calls and 200 models, rather than a tenth of each."""

import gc
import mmap
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import assert_close, normal

import fusewright as fw
from fusewright import ops

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory and threads are counted from /proc")
CALLS, MODELS = (100_000, 200) if os.environ.get("FUSEWRIGHT_ENDURANCE") else (10_000, 20)
X, WEIGHTS = normal(300, 96), normal(96, 200)


def resident_bytes():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def dense(weights=WEIGHTS):
    x = ops.input("x", ["batch", 96])
    return fw.Graph([x], ops.relu(x @ weights) @ weights.T)


def expected(weights=WEIGHTS):
    return np.maximum(X @ weights, 0) @ weights.T


def test_eight_threads_get_right_answers_in_flat_memory():
    model, want = fw.compile(dense()), expected()

    def worst_error(seed, calls):
        bounds = np.sort(np.random.default_rng(seed).integers(0, len(X), (calls, 2)))
        return max(np.abs(model(X[first:end]) - want[first:end]).max(initial=0) for first, end in bounds)

    with ThreadPoolExecutor(8) as executor:
        errors = list(executor.map(worst_error, range(8), [300] * 8))
        before = resident_bytes()
        errors += executor.map(worst_error, range(8, 16), [CALLS // 8] * 8)
        growth = resident_bytes() - before
    assert max(errors) < 1e-5 * np.abs(want).max() and growth < 6 << 20 and model.workspace_count <= 8


def test_dropped_models_leak_nothing():
    """In a process of its own, since the heap that other tests leave behind moves by megabytes."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, __file__], env=environment, check=True)


def drop_models():
    def cycle(count):
        for seed in range(count):
            assert_close(fw.compile(dense(weights := normal(96, 200, seed=seed)))(X), expected(weights))
        return resident_bytes(), len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))

    before, after = cycle(5), cycle(MODELS)
    # llvmlite never frees 2 KB of each module that it optimises, and those pieces pin others in the heap.
    assert after[0] - before[0] < (2 << 20) + MODELS * (16 << 10) and after[1:] <= before[1:]


def test_idle_threads_sleep():
    model = fw.compile(dense())
    model(X), time.sleep(0.1)
    helpers = [task for task in Path("/proc/self/task").iterdir() if (task / "comm").read_text() == "fusewright\n"]
    if model.threads == 1:
        pytest.skip("one core needs no other threads")

    def states():
        return [
            ((task / "stat").read_text().split(") ")[1][0], (task / "status").read_text()[-80:]) for task in helpers
        ]

    def rests():
        """A thread that woke in between would have another count of context switches, which ends its status."""
        before = states()
        time.sleep(0.1)
        return states() == before and {state for state, _ in before} == {"S"}

    assert any(rests() for _ in range(100))


def test_the_thread_count_follows_affinity():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        assert [fw.compile(dense(), threads=threads).threads for threads in (None, 64)] == [1, 1]
    finally:
        os.sched_setaffinity(0, cores)


@pytest.mark.parametrize("delay", [0.003, 0.02, 0.05, 0.1])
def test_ctrl_c_stops_a_compile(delay):
    """The delay is in processor time, so the compile cannot finish first."""
    x = y = ops.input("x", ["batch", 8])
    for width in range(9, 90):
        y = ops.tanh(y @ normal(width - 1, width))
    fw.compile(dense())
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, delay)
            fw.compile(fw.Graph([x], y), cache=False)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    assert_close(fw.compile(dense())(X), expected())


def test_a_writer_that_is_killed_harms_no_later_run(tmp_path, monkeypatch):
    """The kernel stops the child half-way through its entry, at a limit on file sizes, and it is killed there."""
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path))
    fw.save(dense(), path := tmp_path / "model.onnx")
    script = (
        "import os, resource, signal, sys, fusewright\n"
        "signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))\n"
        "fusewright.compile(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-B", "-c", script, path]).returncode == -signal.SIGKILL
    assert [(file.suffix, file.stat().st_size) for file in (tmp_path / "models").iterdir()] == [(".partial", 50_000)]
    for _ in range(2):
        assert_close(fw.compile(path)(X), expected())
    assert len(list(tmp_path.glob("models/*.model"))) == 1


if __name__ == "__main__":
    drop_models()
