"""The disk cache of compiled models and of single kernels. Whatever cannot be read or written is compiled again.

Files appear by renaming and carry checksums, so concurrent and killed writers harm nobody.
"""

from __future__ import annotations

import hashlib
import itertools
import os
import stat
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from fusewright.errors import Error
from fusewright.ir import Graph
from fusewright.machine import Machine
from fusewright.machine.presets import runnable_processors
from fusewright.targets.cpu import fingerprints
from fusewright.targets.cpu.cache_entry import read_model, write_model
from fusewright.targets.model import Model, Options

LARGEST_CACHE_BYTES = 4 << 30
LARGEST_KERNELS_BYTES = 256 << 20
ABANDONED_SECONDS = 3600
SUFFIXES = {"models": ".model", "kernels": ".kernel"}


def cache_folder() -> Path:
    if chosen := os.environ.get("FUSEWRIGHT_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("fusewright")


def _insist_on_trust(status: os.stat_result) -> None:
    """Entries hold code, so nobody but this user or root may be able to write to them."""
    if hasattr(os, "getuid") and (status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o022):
        raise PermissionError("others can write to it")


def _trusted_folder(kind: str) -> Path:
    folder = cache_folder() / kind
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    _insist_on_trust(folder.stat())
    return folder


@contextmanager
def _reading(path: Path) -> Iterator[BinaryIO]:
    with path.open("rb") as file:
        _insist_on_trust(os.fstat(file.fileno()))
        yield file
    with suppress(OSError):  # The cache may be read-only.
        os.utime(path)


@contextmanager
def _writing(path: Path) -> Iterator[BinaryIO]:
    import tempfile

    handle, name = tempfile.mkstemp(".partial", dir=path.parent)
    try:
        with open(handle, "wb") as file:
            yield file
        os.replace(name, path)
    finally:
        Path(name).unlink(missing_ok=True)


def files_of(kind: str) -> list[tuple[Path, os.stat_result]]:
    """The cache's "models" or "kernels", and any unfinished ones, the most recently used first."""
    found = []
    for suffix in (SUFFIXES[kind], ".partial"):
        for path in (cache_folder() / kind).glob(f"*{suffix}"):
            with suppress(FileNotFoundError):
                found.append((path, path.stat()))
    return sorted(found, key=lambda pair: -pair[1].st_mtime)


def evict(kind: str, most_bytes: int) -> None:
    """Removes the files that were used longest ago, and what killed writers left."""
    total = 0
    for path, status in files_of(kind):
        unfinished = path.suffix == ".partial"
        total += 0 if unfinished else status.st_size + 1
        if time.time() - status.st_mtime > ABANDONED_SECONDS if unfinished else total > most_bytes:
            with suppress(OSError):  # Windows keeps a file that is in use.
                path.unlink()


def _digest(key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()


class Entry:
    """The place of one source's model. The `repr` of `settings` must say all else that its code depends on."""

    def __init__(self, source: object, settings: object, machine: Machine, options: Options) -> None:
        self.machine, self.options, self.is_graph = machine, options, isinstance(source, Graph)
        self.file = Path(source) if isinstance(source, (str, os.PathLike)) else None
        self.started, self.changed = time.time_ns(), _last_change(self.file)
        self.key = _digest((fingerprints.of_model(source), settings, fingerprints.of_compiler()))

    def _path(self, machine: Machine, has_external_data: bool) -> Path:
        """External data lies beside the model, so equal files in two folders may then be different models."""
        place = (self.file.absolute().parent if self.file else Path.cwd()) if has_external_data else None
        return cache_folder() / "models" / f"{_digest((self.key, machine, place))}.model"

    def read(self) -> Model | None:
        """If nothing was compiled for this very processor, what was compiled ahead of time for a named one will do."""
        others = [] if self.options.ahead_of_time else runnable_processors()
        for machine, has_external_data in itertools.product([self.machine, *others], (False, True)):
            with suppress(OSError, ValueError), _reading(path := self._path(machine, has_external_data)) as file:
                model = read_model(file, self.options.threads, lambda digests: digests == _digests_of(digests))
                self._share(path, model)
                return model
        return None

    def _external_files(self, model: Model) -> list[str]:
        return [] if self.is_graph else list(model.metadata.get("onnx", {}).get("external_files", ()))

    def write(self, model: Model) -> None:
        external = self._external_files(model)
        try:
            digests, changes = _digests_of(external), [_last_change(Path(name)) for name in external]
            if _last_change(self.file) != self.changed or max(changes, default=0) >= self.started:
                raise ValueError("its file changed during the compile")
            with _writing(path := self._path(self.machine, bool(external))) as file:
                write_model(file, model, digests, LARGEST_CACHE_BYTES)
            self._share(path, model)
            evict("models", LARGEST_CACHE_BYTES)
        except (OSError, ValueError) as problem:
            _give_up(self.options, problem)

    def _share(self, path: Path, model: Model) -> None:
        """What root compiles ahead of time is for other users. They may read it if they may read its source."""
        if not (self.options.ahead_of_time and self.file and hasattr(os, "geteuid") and os.geteuid() == 0):
            return
        if all(os.stat(source).st_mode & stat.S_IROTH for source in (str(self.file), *self._external_files(model))):
            path.parent.chmod(0o755)
            path.chmod(0o644)


def _give_up(options: Options, problem: Exception) -> None:
    if options.ahead_of_time:
        raise Error(f"the model cannot be kept in the cache, {cache_folder()}: {problem}") from None


def _digests_of(names: Iterable[str]) -> dict[str, bytes]:
    return {str(name): fingerprints.of_file(Path(name)) for name in names}


def _last_change(file: Path | None) -> int:
    """In nanoseconds. On Windows, `st_ctime` is when the file was made."""
    return max((status := file.stat()).st_ctime_ns, status.st_mtime_ns) if file else 0


def entry_for(source: object, settings: object, machine: Machine, options: Options) -> Entry | None:
    """None if there is no usable cache, or the source has no fingerprint."""
    if not options.cache:
        return None
    try:
        _trusted_folder("models")
    except OSError as problem:
        _give_up(options, problem)
        return None
    with suppress(OSError, ValueError):
        return Entry(source, settings, machine, options)
    return None


@dataclass
class ObjectStore:
    """Object files by the text that they were compiled from, so that models share the kernels they have in common."""

    folder: Path

    def path_of(self, text: str) -> Path:
        digest = hashlib.sha256(fingerprints.of_code_generator() + text.encode())
        return self.folder / f"{digest.hexdigest()}.kernel"

    def get(self, path: Path) -> bytes | None:
        with suppress(OSError), _reading(path) as file:
            checksum, code = file.read(4), file.read()
            return code if checksum == zlib.crc32(code).to_bytes(4) else None
        return None

    def put(self, path: Path, code: bytes) -> None:
        with suppress(OSError):
            with _writing(path) as file:
                file.writelines((zlib.crc32(code).to_bytes(4), code))
            if path.name.startswith("00"):  # Listing thousands of files is slow, so only one write in 256 does.
                evict("kernels", LARGEST_KERNELS_BYTES)


def object_store() -> ObjectStore | None:
    with suppress(OSError):
        return ObjectStore(_trusted_folder("kernels"))
    return None
