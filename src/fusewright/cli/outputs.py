"""Checking `-o` before a command does any work, so that it never replaces a file that the command reads.

A command only declares what it writes. Every other path among its arguments counts as read.
"""

from __future__ import annotations

import dataclasses
import functools
import glob
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import ParamSpec

from fusewright.cli.feeds import input_files
from fusewright.errors import Error
from fusewright.tools.files import external_data

Parameters = ParamSpec("Parameters")
Arguments = Mapping[str, object]
Decorator = Callable[[Callable[Parameters, None]], Callable[Parameters, None]]


def writes_file(*suffixes: str) -> Decorator:
    """For a command whose `output` is a file with one of these suffixes."""

    def written(output: Path, arguments: Arguments) -> list[Path]:
        if output.suffix.lower() not in suffixes or os.path.isdir(output):
            raise Error(f"the output must be a file whose name ends in {' or '.join(suffixes)}, not {output}")
        return [output]

    return _guarded(written)


def writes_folder(*names: str) -> Decorator:
    """For a command whose `output` is a folder of these files. A name may mention an argument, as in "{name}.c"."""

    def written(output: Path, arguments: Arguments) -> list[Path]:
        if os.path.exists(output) and not os.path.isdir(output):
            raise Error(f"the output must be a folder, but {output} is a file")
        return [output / name.format_map(arguments) for name in names]

    return _guarded(written)


def _guarded(written: Callable[[Path, Arguments], list[Path]]) -> Decorator:
    def decorate(command: Callable[Parameters, None]) -> Callable[Parameters, None]:
        @functools.wraps(command)
        def checked(*positional: Parameters.args, **arguments: Parameters.kwargs) -> None:
            if isinstance(output := arguments["output"], Path):
                _refuse_overlap(written(output, arguments), _files_read(arguments))
            command(*positional, **arguments)

        return checked

    return decorate


def _refuse_overlap(written: Iterable[Path], read: Iterator[Path]) -> None:
    """The file system says which names are one file, so links and a difference in case hide nothing."""
    replaced = {identity: path for path in written for old in _replaced_by(path) if (identity := _identity(old))}
    for path in read if replaced else ():
        if (identity := _identity(path)) in replaced:
            raise Error(
                f"writing {replaced[identity]} would replace {path}, which is also an input of this command; "
                "choose another name"
            )


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _replaced_by(path: Path) -> list[Path]:
    """Saving a model also removes the external data of the model that it replaces."""
    folder = Path(os.path.realpath(path.parent))  # `new/..` is this folder once `new` has been made.
    data = glob.glob(f"{glob.escape(path.name)}.*.data", root_dir=folder) if path.suffix.lower() == ".onnx" else []
    return [folder / name for name in (path.name, *data)]


def _files_read(arguments: Arguments) -> Iterator[Path]:
    for name, given in arguments.items():
        if dataclasses.is_dataclass(given):
            yield from _files_read(vars(given))
        for item in given if isinstance(given, list) else [given]:
            if name == "inputs" and isinstance(item, str):
                yield from input_files([item])
            elif name != "output" and isinstance(item, Path):
                yield item
                yield from external_data(item) if name in ("model", "other") else ()
