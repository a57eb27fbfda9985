"""The disk cache of executables. It is disposable: whatever cannot be read or written is compiled again.

An entry is one file: a checksum, the length of a pickle, the pickle and the weights. Files appear by renaming,
so concurrent and killed writers harm nobody.
"""

from __future__ import annotations

import hashlib
import importlib.util
import mmap
import os
import pickle
import struct
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import llvmlite
import numpy as np

from fusewright.targets.cpu.interface import Executable
from fusewright.targets.cpu.memory import allocate
from fusewright.targets.cpu.native import NativeModel
from fusewright.targets.model import Model

LARGEST_CACHE_BYTES = 4 << 30
ABANDONED_SECONDS = 3600
CHUNK_BYTES = 16 << 20
HEADER = struct.Struct("<QQ")


def cached(path: Path, settings: Any, build: Callable[[], Model]) -> Model:
    """The model of this file for these `settings`, whose `repr` must say all that the code depends on."""
    try:
        versions = sys.version, np.__version__, llvmlite.__version__, _source_digest()
        digest = _digest(path)
        # External data is found relative to the model, so equal files in two folders may differ.
        key = hashlib.sha256(repr((digest, str(path.absolute().parent), path.suffix, settings, versions)).encode())
        entry = _private_folder() / f"{key.hexdigest()}.model"
    except OSError:
        return build()
    with suppress(OSError, ValueError, struct.error):
        return NativeModel(_read(entry))
    before, started = path.stat(), time.time()
    model = build()
    with suppress(OSError):
        if isinstance(model, NativeModel) and len(model.executable.weights) < LARGEST_CACHE_BYTES:
            external = [Path(name) for name in model.metadata.get("onnx", {}).get("external_files", ())]
            digests = {name: _digest(name) for name in external}
            # A file that changed during the build must not get this code.
            if path.stat().st_ctime_ns == before.st_ctime_ns and all(
                name.stat().st_ctime < started for name in external
            ):
                _write(entry, model.executable, digests)
                _evict(entry.parent)
    return model


def _private_folder() -> Path:
    """Entries hold code, so a folder that others can write to is not used."""
    if not (chosen := os.environ.get("FUSEWRIGHT_CACHE_DIR")):
        import platformdirs

        chosen = platformdirs.user_cache_dir("fusewright")
    folder = Path(chosen, "models")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if hasattr(os, "getuid") and (folder.stat().st_uid != os.getuid() or folder.stat().st_mode & 0o022):
        raise PermissionError(folder)
    return folder


def _in_chunks(function: Callable[[int, memoryview], Any], data: Any) -> list[Any]:
    """Hashing and reading release the GIL, so large files go to all cores."""
    with memoryview(data) as view:
        if len(view) <= CHUNK_BYTES:
            return [function(0, view)]
        with ThreadPoolExecutor(os.cpu_count()) as executor:
            return list(
                executor.map(
                    lambda start: function(start, view[start : start + CHUNK_BYTES]), range(0, len(view), CHUNK_BYTES)
                )
            )


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            return b""
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return b"".join(_in_chunks(lambda start, chunk: hashlib.sha256(chunk).digest(), data))


def _source_digest() -> bytes:
    """Covers this package, and every package that offers it rules."""
    digest = hashlib.sha256()
    plugins = sorted(entry.value for entry in entry_points(group="fusewright.rules"))
    for name in ("fusewright", *plugins):
        digest.update(name.encode())
        for source in _sources(name.partition(":")[0].partition(".")[0]):
            with open(source, "rb") as file:
                digest.update(file.read())
    return digest.digest()


def _sources(package: str) -> Iterable[str]:
    found = importlib.util.find_spec(package)
    if found is None or not found.submodule_search_locations:
        return [found.origin] if found and found.origin else []
    walks = (walked for root in found.submodule_search_locations for walked in os.walk(root))
    return sorted(os.path.join(folder, name) for folder, _, names in walks for name in names if name.endswith(".py"))


def _checksums(weights: Any) -> list[int]:
    return _in_chunks(lambda start, chunk: zlib.crc32(chunk), weights)


def _read(entry: Path) -> Executable:
    with entry.open("rb") as file:
        checksum, length = HEADER.unpack(file.read(HEADER.size))
        if length > os.fstat(file.fileno()).st_size or zlib.crc32(description := file.read(length)) != checksum:
            raise ValueError("the entry is damaged")
        executable, size, checksums, external = pickle.loads(description)
        executable.weights = allocate(size)
        if file.readinto(executable.weights) != size or _checksums(executable.weights) != checksums:
            raise ValueError("the weights are damaged")
    if any(_digest(name) != digest for name, digest in external.items()):
        raise ValueError("the external data has changed")
    with suppress(OSError):
        entry.touch()
    return executable


def _write(entry: Path, executable: Executable, external: dict[Path, bytes]) -> None:
    weights = executable.weights
    description = pickle.dumps((replace(executable, weights=weights[:0]), len(weights), _checksums(weights), external))
    handle, name = tempfile.mkstemp(".partial", dir=entry.parent)
    try:
        with open(handle, "wb") as file:
            file.writelines((HEADER.pack(zlib.crc32(description), len(description)), description, weights.data))
        os.replace(name, entry)
    finally:
        Path(name).unlink(missing_ok=True)


def _evict(folder: Path) -> None:
    """Removes the entries that were used longest ago, and what killed writers left."""
    for partial in folder.glob("*.partial"):
        if time.time() - partial.stat().st_mtime > ABANDONED_SECONDS:
            partial.unlink(missing_ok=True)
    total = 0
    for entry in sorted(folder.glob("*.model"), key=lambda entry: -entry.stat().st_mtime):
        total += entry.stat().st_size
        if total > LARGEST_CACHE_BYTES:
            entry.unlink(missing_ok=True)
