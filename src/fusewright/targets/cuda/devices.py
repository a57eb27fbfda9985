"""Where kernels run: on a GPU, or on host memory under Triton's interpreter. All that differs between them is here."""

from __future__ import annotations

import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_void_p
from typing import NamedTuple

import numpy as np
import torch
import triton

from fusewright.errors import Error, UnsupportedError
from fusewright.ir import Array
from fusewright.machine import available_cores
from fusewright.targets.cuda import driver
from fusewright.targets.cuda.compiling import compile_kernel, triton_function
from fusewright.targets.cuda.generation import KernelSource
from fusewright.targets.cuda.kernels.context import Gpu

INTERPRETED_GPU = Gpu()
"""The card whose kernels the interpreter runs."""


class Launch(NamedTuple):
    source: KernelSource
    programs: int
    memory: list[torch.Tensor]
    numbers: list[int]


class Queue(ABC):
    """Launches that run in order, again and again."""

    @abstractmethod
    def redirect(self, launch: int, position: int, memory: torch.Tensor) -> None:
        """Gives one launch other memory, which the caller keeps alive while it runs."""

    @abstractmethod
    def run(self) -> None:
        """Returns when the work is done, so the next call may come on any stream."""


class Device(ABC):
    def __init__(self, place: torch.device, gpu: Gpu) -> None:
        self.place, self.gpu = place, gpu

    def allocate(self, count: int) -> torch.Tensor:
        try:
            # Memory made in a caller's inference mode could not be written outside it.
            with torch.inference_mode(False):
                return torch.empty(count, dtype=torch.uint8, device=self.place)
        except RuntimeError as problem:
            raise Error(f"the device has no room for {count} bytes: {problem}") from None

    def upload(self, array: Array) -> torch.Tensor:
        return self.allocate(array.nbytes).copy_(bytes_of(array))

    @abstractmethod
    def load(self, sources: Sequence[KernelSource]) -> None:
        """Makes kernels ready to be launched."""

    @abstractmethod
    def queue(self, launches: Sequence[Launch]) -> Queue: ...

    @abstractmethod
    def wait(self) -> None:
        """Returns when PyTorch's current stream is idle."""


class Card(Device):
    """A GPU. As a context manager, it makes its CUDA context the thread's current one."""

    _loaded: dict[tuple[object, ...], driver.Function] = {}
    """Equal kernels are loaded once in a process."""

    def __init__(self, index: int) -> None:
        card = torch.cuda.get_device_properties(index)
        driver.call("cuDeviceGet", byref(handle := c_int()), index)
        driver.call("cuDeviceGetAttribute", byref(shared := c_int()), driver.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, handle)
        gpu = Gpu(
            capability=10 * card.major + card.minor,
            multiprocessors=card.multi_processor_count,
            shared_bytes=shared.value,
        )
        super().__init__(torch.device("cuda", index), gpu)
        self._context = driver.create("cuDevicePrimaryCtxRetain", handle)
        self.functions: dict[KernelSource, driver.Function] = {}

    def __enter__(self) -> c_void_p:
        """Returns PyTorch's current stream. Its public way to ask takes as long as a small model's kernel."""
        driver.call("cuCtxPushCurrent_v2", self._context)
        return c_void_p(torch._C._cuda_getCurrentRawStream(self.place.index))

    def __exit__(self, *problem: object) -> None:
        driver.call("cuCtxPopCurrent_v2", None)

    def load(self, sources: Sequence[KernelSource]) -> None:
        with ThreadPoolExecutor(available_cores()) as pool:
            self.functions.update(zip(sources, pool.map(self._load, sources), strict=True))

    def _load(self, source: KernelSource) -> driver.Function:
        key = (self.place, source.text, source.warps, source.stages, *source.pointers.values())
        if key not in self._loaded:
            kernel = compile_kernel(source, self.gpu)
            with self:
                self._loaded[key] = driver.load_function(
                    kernel.asm["cubin"], kernel.name, 32 * kernel.metadata.num_warps, kernel.metadata.shared
                )
        return self._loaded[key]

    def queue(self, launches: Sequence[Launch]) -> Queue:
        return CardQueue(self, launches)

    def wait(self) -> None:
        with self as stream:
            driver.call("cuStreamSynchronize", stream)


class CardQueue(Queue):
    """The second run builds a CUDA graph, so sizes that never recur do not pay for one."""

    def __init__(self, card: Card, launches: Sequence[Launch]) -> None:
        self._card, self._runs = card, 0
        self._launches = [
            driver.Launch(card.functions[source], programs, [*(item.data_ptr() for item in memory), *numbers])
            for source, programs, memory, numbers in launches
        ]
        self._changed: set[int] = set()
        self.graph: driver.CudaGraph | None = None

    def redirect(self, launch: int, position: int, memory: torch.Tensor) -> None:
        arguments, address = self._launches[launch].arguments, memory.data_ptr()
        if arguments[position] != address:
            self._changed.add(launch)
            arguments[position] = address

    def run(self) -> None:
        with self._card as stream:
            self._runs += 1
            try:
                if self.graph:
                    for number in self._changed:
                        self.graph.update(number)
                elif self._runs == 2 and self._launches:
                    self.graph = driver.CudaGraph(self._launches, self._card.gpu.overlaps_launches)
            except (driver.DriverError, AttributeError) as problem:  # An old driver lacks some functions.
                self.graph = None
                warnings.warn(f"kernels are launched one by one, which is slower: {problem}", RuntimeWarning, 2)
            self._changed.clear()
            try:
                for item in [self.graph] if self.graph else self._launches:
                    item.start(stream)
            finally:
                driver.call("cuStreamSynchronize", stream)


class Interpreter(Device):
    """Host memory, under Triton's interpreter."""

    def load(self, sources: Sequence[KernelSource]) -> None:
        """The interpreter reads a kernel when it runs it."""

    def queue(self, launches: Sequence[Launch]) -> Queue:
        return InterpreterQueue(launches)

    def wait(self) -> None:
        """Nothing runs in the background."""


class InterpreterQueue(Queue):
    _turn = threading.Lock()
    """A process can interpret only one kernel at a time."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        self._launches = launches

    def redirect(self, launch: int, position: int, memory: torch.Tensor) -> None:
        self._launches[launch].memory[position] = memory.detach().reshape(-1).view(torch.uint8)

    def run(self) -> None:
        with self._turn, np.errstate(all="ignore"), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            for source, programs, memory, numbers in self._launches:
                pairs = zip(memory, source.pointers.values(), strict=True)
                pointers = [data.view(getattr(torch, dtype.name)) for data, dtype in pairs]
                triton_function(source.name, source.text, True)[(programs,)](*pointers, *numbers)


def bytes_of(array: Array) -> torch.Tensor:
    """PyTorch has neither all of NumPy's dtypes nor read-only tensors."""
    return torch.from_numpy(np.require(array, requirements=["C", "W"]).reshape(-1).view(np.uint8))


def find_device() -> Device:
    if triton.knobs.runtime.interpret:
        return Interpreter(torch.device("cpu"), INTERPRETED_GPU)
    if torch.cuda.is_available() and torch.version.cuda:
        return Card(torch.cuda.current_device())
    missing = [] if torch.version.cuda else [f"a CUDA build of PyTorch (this is {torch.__version__})"]
    try:
        driver.library()
    except OSError:
        missing.append("the NVIDIA driver (libcuda.so.1 cannot be loaded)")
    raise UnsupportedError(
        f"the cuda target needs {' and '.join(missing) or 'a GPU, but the NVIDIA driver offers none to PyTorch'}; "
        "with TRITON_INTERPRET=1 it runs without, very slowly"
    )
