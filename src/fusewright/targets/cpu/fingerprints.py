"""Digests of what compiled code depends on. A cache hit waits for these, so they import little."""

from __future__ import annotations

import hashlib
import importlib.util
import mmap
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numpy as np

CHUNK_BYTES = 16 << 20
PLUGIN_GROUP = "fusewright.rules"


def in_chunks(function: Callable[[memoryview], Any], data: Any) -> list[Any]:
    """Hashing and reading release the GIL, so large files go to all cores."""
    with memoryview(data) as view:
        if len(view) <= CHUNK_BYTES:
            return [function(view)]
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(os.cpu_count()) as executor:
            starts = range(0, len(view), CHUNK_BYTES)
            return list(executor.map(lambda start: function(view[start : start + CHUNK_BYTES]), starts))


def of_bytes(data: Any) -> bytes:
    return b"".join(in_chunks(lambda chunk: hashlib.sha256(chunk).digest(), data))


def of_file(path: Path) -> bytes:
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            return b""
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return of_bytes(data)


def of_model(source: Any) -> Any:
    """For a path, bytes or an `onnx.ModelProto`. Other sources have none, which is a ValueError."""
    if isinstance(source, (str, os.PathLike)) and (path := Path(source)).is_file():
        # External data is found relative to the model, so equal files in two folders may differ.
        return of_file(path), str(path.absolute().parent), path.suffix
    if isinstance(source, (bytes, bytearray)):
        return of_bytes(source)
    if "onnx" in sys.modules and isinstance(source, sys.modules["onnx"].ModelProto):
        from google.protobuf.message import EncodeError

        with suppress(EncodeError):  # Past 2 GiB.
            return of_bytes(source.SerializeToString())
    raise ValueError("the source has no bytes")


def of_compiler() -> Any:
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
