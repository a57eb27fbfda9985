"""Where kernels run: on a GPU, or on host memory under Triton's interpreter. All that differs between them is here."""

from __future__ import annotations

import ctypes
import hashlib
import linecache
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.language.extra import libdevice

from fusewright.errors import Error, UnsupportedError
from fusewright.ir import Array
from fusewright.targets.cuda import stand_ins
from fusewright.targets.cuda.generation import KernelSource

OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
"""Kernels say themselves where a product and a sum round once, and subnormal numbers are kept."""

NAMES = {"tl": tl, "libdevice": libdevice, "dot": tl.dot}

_exclusive = threading.Lock()
"""A process can capture only one graph at a time, and interpret only one kernel."""


def load_kernel(source: KernelSource) -> Any:
    return _jit(source.name, source.text, tuple(source.numbers), triton.knobs.runtime.interpret)


@cache
def _jit(name: str, text: str, numbers: tuple[str, ...], interpreted: bool) -> Any:
    # Triton reads a function's source through `inspect`.
    path = f"<fusewright {hashlib.sha256(text.encode()).hexdigest()}>"
    linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
    names = {"__name__": __name__, **NAMES, **(stand_ins.NAMES if interpreted else {})}
    exec(compile(text, path, "exec"), names)
    return triton.jit(names[name], do_not_specialize=numbers)


def compile_kernel(source: KernelSource, capability: int = 90) -> Any:
    """Triton's `CompiledKernel`, with the binary in `asm["cubin"]`. This needs no GPU, and no TRITON_INTERPRET."""
    pointers = {
        name: f"*{dtype.kind.replace('f', 'fp')}{8 * dtype.itemsize}" for name, dtype in source.pointers.items()
    }
    aligned = {(position,): [["tt.divisibility", 16]] for position in range(len(pointers))}
    function = ASTSource(load_kernel(source), pointers | dict.fromkeys(source.numbers, "i32"), attrs=aligned)
    return triton.compile(function, GPUTarget("cuda", capability, 32), OPTIONS)


class Device:
    """The current GPU."""

    def __init__(self, place: torch.device) -> None:
        self.place = place

    def allocate(self, count: int) -> torch.Tensor:
        try:
            return torch.empty(count, dtype=torch.uint8, device=self.place)
        except RuntimeError as problem:
            raise Error(f"the device has no room for {count} bytes: {problem}") from None

    def upload(self, array: Array) -> torch.Tensor:
        return self.allocate(array.nbytes).copy_(bytes_of(array))

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds a call. Its work is done on leaving, so the next call may come on any stream."""
        with torch.cuda.device(self.place):
            yield
            torch.cuda.current_stream().synchronize()

    def capture(self, launch_all: Callable[[], None]) -> Callable[[], None]:
        """A function that replays the launches, whose kernels must have run before."""
        graph = torch.cuda.CUDAGraph()
        with _exclusive, torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
            launch_all()
        return graph.replay


class Interpreter(Device):
    """Host memory, under Triton's interpreter."""

    @contextmanager
    def running(self) -> Iterator[None]:
        with _exclusive, np.errstate(all="ignore"), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            yield

    def capture(self, launch_all: Callable[[], None]) -> Callable[[], None]:
        return launch_all


def bytes_of(array: Array) -> torch.Tensor:
    """PyTorch has neither all of NumPy's dtypes nor read-only tensors."""
    return torch.from_numpy(np.require(array, requirements=["C", "W"]).reshape(-1).view(np.uint8))


def find_device() -> Device:
    if triton.knobs.runtime.interpret:
        return Interpreter(torch.device("cpu"))
    if torch.cuda.is_available() and torch.version.cuda:
        return Device(torch.device("cuda", torch.cuda.current_device()))
    missing = [] if torch.version.cuda else [f"a CUDA build of PyTorch (this is {torch.__version__})"]
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        missing.append("the NVIDIA driver (libcuda.so.1 cannot be loaded)")
    raise UnsupportedError(
        f"the cuda target needs {' and '.join(missing) or 'a GPU, but the NVIDIA driver offers none to PyTorch'}; "
        "with TRITON_INTERPRET=1 it runs without, very slowly"
    )
