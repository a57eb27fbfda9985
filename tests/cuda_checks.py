"""Checks that stand in for a GPU: compiling for one, and watching what interpreted kernels do to memory."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np

CARDS = {
    "T4": {"capability": 75, "multiprocessors": 40, "shared_bytes": 64 << 10},
    "A10": {"capability": 86, "multiprocessors": 72, "shared_bytes": 99 << 10},
    "H100": {"capability": 90, "multiprocessors": 132, "shared_bytes": 227 << 10},
}


def _assemble(source, gpu):
    from fusewright.targets.cuda.compiling import compile_kernel
    from fusewright.targets.cuda.driver import SCRATCH_PARAMETERS

    try:
        kernel = compile_kernel(source, gpu)
    except Exception as problem:
        raise AssertionError(f"{problem}\n{source.text}") from None
    assert kernel.asm["cubin"].startswith(b"\x7fELF") and kernel.metadata.shared <= gpu.shared_bytes
    parameters = kernel.asm["ptx"].split(".entry")[1].split(")")[0].count(".param")
    assert parameters == len(source.pointers) + len(source.numbers) + SCRATCH_PARAMETERS
    assert not kernel.metadata.global_scratch_size and not kernel.metadata.profile_scratch_size
    return kernel.asm["ptx"]


class Compiler:
    def __init__(self, cache):
        self.pool, self.results = ProcessPoolExecutor(1, multiprocessing.get_context("spawn")), {}
        self.pending = []
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(cache)):
            self.pool.submit(int).result()

    def __enter__(self):
        return self

    def __exit__(self, *problem):
        self.pool.shutdown(cancel_futures=True)

    def submit(self, source, gpu):
        """A future of the kernel's PTX."""
        key = (gpu.capability, source.text, *source.pointers.values())
        if key not in self.results:
            self.results[key] = self.pool.submit(_assemble, source, gpu)
            self.pending.append(self.results[key])
        return self.results[key]

    def wait(self):
        pending, self.pending = self.pending, []
        for future in pending:
            future.result()


class Launch:
    """The interpreter runs programs one after another, which would hide a race between them."""

    def __init__(self, arguments):
        *tensors, failure = (item for item in arguments if hasattr(item, "data_ptr"))
        self.failure = failure.data_ptr()
        self.spans = [(item.data_ptr(), item.data_ptr() + item.nbytes) for item in (*tensors, failure)]
        self.loads, self.stores = [], []

    def record(self, accesses, program, pointers, mask):
        addresses = np.unique(pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)])
        if addresses.size:
            assert any(low <= addresses[0] and addresses[-1] < high for low, high in self.spans), "a wild access"
            if not 0 <= int(addresses[0]) - self.failure < 16:
                accesses.append(np.stack([addresses, np.full_like(addresses, program)]))

    def check(self):
        if self.stores:
            addresses, programs = np.concatenate(self.stores, 1)
            written, first = np.unique(addresses, return_index=True)
            touched, by = np.concatenate(self.stores + self.loads, 1)
            places = np.minimum(np.searchsorted(written, touched), len(written) - 1)
            assert ((written[places] != touched) | (programs[first][places] == by)).all(), "a race"


def watch_memory(monkeypatch):
    """Also fills new memory with NaN, which shows whatever is read before it is written."""
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    from fusewright.targets.cuda.devices import Device

    launches = []

    def run(self, *arguments, original=GridExecutor.__call__, **options):
        launches.append(Launch(arguments))
        original(self, *arguments, **options)
        launches.pop().check()

    def load(self, pointers, mask, *rest, original=InterpreterBuilder.create_masked_load):
        launches[-1].record(launches[-1].loads, self.grid_idx[0], pointers, mask)
        return original(self, pointers, mask, *rest)

    def store(self, pointers, value, mask, *rest, original=InterpreterBuilder.create_masked_store):
        launches[-1].record(launches[-1].stores, self.grid_idx[0], pointers, mask)
        return original(self, pointers, value, mask, *rest)

    monkeypatch.setattr(GridExecutor, "__call__", run)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", load)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_store", store)
    monkeypatch.setattr(Device, "allocate", lambda self, count, make=Device.allocate: make(self, count).fill_(255))


def check(function, *arrays, symbolic=(), tolerance=1e-5, **options):
    """Builds `function` on inputs like `arrays` (or shapes), and compares the cuda target with the interpreter.

    The sizes in `symbolic` become names.
    """
    from support import assert_close, normal

    import fusewright as fw

    arrays = [normal(*item, seed=seed) if isinstance(item, tuple) else item for seed, item in enumerate(arrays)]
    inputs = []
    for number, array in enumerate(arrays):
        sizes = [f"n{size}" if size in symbolic else size for size in array.shape]
        inputs.append(fw.ops.input(f"x{number}", sizes, array.dtype))
    graph, feed = fw.Graph(inputs, function(*inputs)), {f"x{number}": array for number, array in enumerate(arrays)}
    expected = fw.compile(graph, target="interpreter", optimize=False).run(feed)
    model = fw.compile(graph, target="cuda", **{"strict": True, "optimize": False, **options})
    for name, result in model.run(feed).items():
        assert_close(result, expected[name], tolerance)
    return model
