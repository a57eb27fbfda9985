"""Loads and launches kernels through the NVIDIA driver's own interface, as cuda.h declares it.

A CUDA graph is built node by node. Capturing one from a stream would make other threads' calls fail meanwhile, such as
waiting for the device or drawing PyTorch's random numbers.
"""

from __future__ import annotations

import ctypes
import itertools
import weakref
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from typing import NamedTuple

from fusewright.errors import Error

MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
PROGRAMMATIC_EDGE = bytes([1, 0, 1, 0, 0, 0, 0, 0])
"""A CUgraphEdgeData that lets a kernel start once the one before it has allowed that."""
SCRATCH_PARAMETERS = 2
"""Triton ends each kernel's parameters with pointers to scratch memory, which these kernels do not use."""


class DriverError(Error):
    """The driver refused a call."""


@cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(name: str, *arguments: object) -> None:
    if status := getattr(library(), name)(*arguments):
        library().cuGetErrorString(status, byref(text := c_char_p()))
        raise DriverError(f"the NVIDIA driver failed in {name}: {(text.value or b'unknown error').decode()}")


def create(name: str, *arguments: object) -> c_void_p:
    """Calls a function that returns a handle through its first parameter."""
    call(name, byref(handle := c_void_p()), *arguments)
    return handle


class Function(NamedTuple):
    handle: c_void_p
    threads: int
    shared_bytes: int


def load_function(binary: bytes, name: str, threads: int, shared_bytes: int) -> Function:
    handle = create("cuModuleGetFunction", create("cuModuleLoadData", binary), name.encode())
    call("cuFuncSetAttribute", handle, MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
    return Function(handle, threads, shared_bytes)


class Launch(ctypes.Structure):
    """A CUDA_KERNEL_NODE_PARAMS. Each of the `arguments` has 64 bits, of which a narrower parameter reads the first."""

    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("parameters", ctypes.POINTER(c_void_p)),
        ("unused", c_void_p * 3),
    )

    def __init__(self, function: Function, programs: int, arguments: Sequence[int]) -> None:
        count = len(arguments) + SCRATCH_PARAMETERS
        self.arguments = (c_uint64 * count)(*arguments)
        start = ctypes.addressof(self.arguments)
        parameters = (c_void_p * count)(*range(start, start + 8 * count, 8))
        super().__init__(function.handle, (programs, 1, 1), (function.threads, 1, 1), function.shared_bytes, parameters)

    def start(self, stream: c_void_p) -> None:
        shape = (*self.grid, *self.block, self.shared_bytes)
        call("cuLaunchKernel", c_void_p(self.function), *shape, stream, self.parameters, None)


class CudaGraph:
    """Launches that run one after another. If they `overlap`, each kernel itself waits for the one before it."""

    def __init__(self, launches: Sequence[Launch], overlap: bool) -> None:
        self._launches, graph = launches, create("cuGraphCreate", 0)
        weakref.finalize(self, library().cuGraphDestroy, graph)
        self._nodes = [create("cuGraphAddKernelNode_v2", graph, None, c_size_t(0), byref(item)) for item in launches]
        for before, after in itertools.pairwise(self._nodes):
            edge = (graph, byref(before), byref(after))
            if overlap:
                call("cuGraphAddDependencies_v2", *edge, PROGRAMMATIC_EDGE, c_size_t(1))
            else:
                call("cuGraphAddDependencies", *edge, c_size_t(1))
        self._executable = create("cuGraphInstantiateWithFlags", graph, c_uint64(0))
        weakref.finalize(self, library().cuGraphExecDestroy, self._executable)

    def update(self, number: int) -> None:
        """Takes over the changed arguments of one launch."""
        call("cuGraphExecKernelNodeSetParams_v2", self._executable, self._nodes[number], byref(self._launches[number]))

    def start(self, stream: c_void_p) -> None:
        call("cuGraphLaunch", self._executable, stream)
