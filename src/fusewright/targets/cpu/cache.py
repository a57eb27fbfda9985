"""The disk cache of compiled models. It is disposable: whatever cannot be read or written is compiled again.

An entry is one file: a checksum, the length of a pickle, the pickle and the weights. A model with host nodes
is all in the pickle. Files appear by renaming, so concurrent and killed writers harm nobody.
"""

from __future__ import annotations

import hashlib
import os
import pickle
import struct
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fusewright.targets.cpu import fingerprints
from fusewright.targets.cpu.interface import Executable
from fusewright.targets.cpu.memory import allocate
from fusewright.targets.cpu.native import NativeModel
from fusewright.targets.model import Model

LARGEST_CACHE_BYTES = 4 << 30
ABANDONED_SECONDS = 3600
HEADER = struct.Struct("<QQ")


def cached(source: Any, settings: Any, build: Callable[[], Model], threads: int) -> Model:
    """The model of this source for these `settings`, whose `repr` must say all that the code depends on."""
    started = time.time()
    try:
        before = _last_change(source)
        key = hashlib.sha256(repr((fingerprints.of_model(source), settings, fingerprints.of_compiler())).encode())
        entry = _private_folder() / f"{key.hexdigest()}.model"
    except (OSError, ValueError):
        entry = None
    if entry is None:
        return build()
    with suppress(OSError, ValueError, struct.error):
        return _read(entry, threads)
    model = build()
    with suppress(OSError, pickle.PicklingError):
        external = [Path(name) for name in model.metadata.get("onnx", {}).get("external_files", ())]
        digests = {name: fingerprints.of_file(name) for name in external}
        # A file that changed during the build must not get this code.
        if _last_change(source) == before and all(name.stat().st_ctime < started for name in external):
            _write(entry, model, digests)
            _evict(entry.parent)
    return model


def _last_change(source: Any) -> int | None:
    return os.stat(source).st_ctime_ns if isinstance(source, (str, os.PathLike)) else None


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


def _checksums(weights: Any) -> list[int]:
    return fingerprints.in_chunks(zlib.crc32, weights)


def _read(entry: Path, threads: int) -> Model:
    with entry.open("rb") as file:
        checksum, length = HEADER.unpack(file.read(HEADER.size))
        if length > os.fstat(file.fileno()).st_size or zlib.crc32(description := file.read(length)) != checksum:
            raise ValueError("the entry is damaged")
        content, size, checksums, external = pickle.loads(description)
        weights = allocate(size)
        if file.readinto(weights.data) != size or _checksums(weights) != checksums:
            raise ValueError("the weights are damaged")
    if any(fingerprints.of_file(name) != digest for name, digest in external.items()):
        raise ValueError("the external data has changed")
    with suppress(OSError):
        entry.touch()
    return NativeModel(replace(content, weights=weights), threads) if isinstance(content, Executable) else content


def _write(entry: Path, model: Model, external: dict[Path, bytes]) -> None:
    import tempfile

    content: Any = model
    weights = allocate(0)
    if isinstance(model, NativeModel):
        content, weights = replace(model.executable, weights=weights), model.executable.weights
    description = pickle.dumps((content, len(weights), _checksums(weights), external), pickle.HIGHEST_PROTOCOL)
    if len(description) + len(weights) > LARGEST_CACHE_BYTES:
        return
    handle, name = tempfile.mkstemp(".partial", dir=entry.parent)
    try:
        with open(handle, "wb") as file:
            file.writelines((HEADER.pack(zlib.crc32(description), len(description)), description, weights.data))
        os.replace(name, entry)
    finally:
        Path(name).unlink(missing_ok=True)


def _evict(folder: Path) -> None:
    """Removes the entries that were used longest ago, and what killed writers left."""
    total = 0
    for file in sorted(os.scandir(folder), key=lambda file: -file.stat().st_mtime):
        total += file.stat().st_size * file.name.endswith(".model")
        abandoned = file.name.endswith(".partial") and time.time() - file.stat().st_mtime > ABANDONED_SECONDS
        if abandoned or (file.name.endswith(".model") and total > LARGEST_CACHE_BYTES):
            Path(file).unlink(missing_ok=True)
