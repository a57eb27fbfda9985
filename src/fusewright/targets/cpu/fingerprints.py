"""Digests of what compiled code depends on. A cache hit waits for these, so they import little."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

import llvmlite
import numpy as np

from fusewright.ir import Array, Graph

Result = TypeVar("Result")
CHUNK_BYTES = 4 << 20
MOST_READERS = 8
PLUGIN_GROUP = "fusewright.rules"


def _by_chunk(function: Callable[[int], Result], size: int) -> list[Result]:
    """Calls the function with the start of each chunk. Hashing and reading release the GIL, so threads share them."""
    starts = range(0, size, CHUNK_BYTES)
    if len(starts) <= 1:
        return [function(0)]
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_READERS)) as executor:
        return list(executor.map(function, starts))


def in_chunks(function: Callable[[memoryview], Result], data: bytes | bytearray | memoryview) -> list[Result]:
    view = memoryview(data)
    return _by_chunk(lambda start: function(view[start : start + CHUNK_BYTES]), len(view))


def of_bytes(data: bytes | bytearray | memoryview) -> bytes:
    return b"".join(in_chunks(lambda chunk: hashlib.sha256(chunk).digest(), data))


def of_file(path: Path) -> bytes:
    """It reads chunk by chunk. A mapping would count as memory, and end the process if the file were cut short."""

    def of_chunk(start: int) -> bytes:
        with path.open("rb") as file:
            file.seek(start)
            return hashlib.sha256(file.read(CHUNK_BYTES)).digest()

    return b"".join(_by_chunk(of_chunk, path.stat().st_size))


def _of_array(array: Array) -> object:
    """A transposed array is hashed as it lies in memory."""
    order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    return order, of_bytes(np.ascontiguousarray(array.transpose(order)).reshape(-1).view(np.uint8).data)


def of_model(source: object) -> object:
    """For a path, bytes, an `onnx.ModelProto` or a graph. Other sources have none, which is a ValueError."""
    if isinstance(source, (str, os.PathLike)) and (path := Path(source)).is_file():
        return of_file(path), path.suffix
    if isinstance(source, (bytes, bytearray)):
        return of_bytes(source)
    if isinstance(source, Graph):
        from fusewright.targets.cpu.graph_fingerprint import GraphDescriber

        return GraphDescriber(_of_array).describe(source)
    if "onnx" in sys.modules and isinstance(source, sys.modules["onnx"].ModelProto):
        from google.protobuf.message import EncodeError

        with suppress(EncodeError):  # Past 2 GiB.
            return of_bytes(source.SerializeToString())
    raise ValueError("the source has no bytes")


def of_runtime() -> object:
    """What a pickled model's code depends on: this package, and the header of Python's objects."""
    return of_own_source(), object.__basicsize__


@cache
def of_code_generator() -> bytes:
    """What turns LLVM's text into an object file."""
    return llvmlite.__version__.encode() + _of_package("fusewright.codegen.llvm")


def of_compiler() -> object:
    """Covers this package, the libraries that shape its code, and every package that offers it rules."""
    plugins = [(name, _of_package(name.partition(":")[0].partition(".")[0])) for name in _plugins()]
    return sys.version, np.__version__, llvmlite.__version__, of_own_source(), plugins


def _plugins() -> list[str]:
    """`importlib.metadata` is slow to import, so it is asked only if some package names the group."""
    for folder in sys.path:
        for information in os.listdir(folder or ".") if os.path.isdir(folder or ".") else ():
            if information.endswith("-info"):
                with suppress(OSError), open(os.path.join(folder, information, "entry_points.txt"), "rb") as file:
                    if PLUGIN_GROUP.encode() in file.read():
                        from importlib.metadata import entry_points

                        return sorted(entry.value for entry in entry_points(group=PLUGIN_GROUP))
    return []


@cache
def of_own_source() -> bytes:
    return _of_package("fusewright")


def _of_package(package: str) -> bytes:
    digest = hashlib.sha256()
    for source in _sources(package):
        with open(source, "rb", buffering=0) as file:
            digest.update(file.read())
    return digest.digest()


def _sources(package: str) -> Iterable[str]:
    found = importlib.util.find_spec(package)
    if found is None or not found.submodule_search_locations:
        return [found.origin] if found and found.origin else []
    sources = []
    for root in found.submodule_search_locations:
        for folder, inner, names in os.walk(root):
            inner[:] = set(inner) - {"__pycache__"}
            sources += [os.path.join(folder, name) for name in names if name.endswith(".py")]
    return sorted(sources)
