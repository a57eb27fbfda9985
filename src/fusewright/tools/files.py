"""The files that the tools deal in: arrays, and a model's external data."""

from __future__ import annotations

import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from tokenize import TokenError

import numpy as np

from fusewright.errors import InputError
from fusewright.files import PathLike, replacing
from fusewright.frontends import READERS
from fusewright.ir import Array


def external_data(model: Path) -> Iterator[Path]:
    """The files in which an ONNX model keeps tensors, whether or not its outputs need them."""
    if model.suffix.lower() in READERS or not os.path.isfile(model):
        return
    import onnx
    from google.protobuf.message import Message

    from fusewright.frontends.onnx_import.files import parse

    pending: list[Message] = [parse(model)[0]]
    while pending:
        if isinstance(message := pending.pop(), onnx.TensorProto):
            yield from (model.parent / entry.value for entry in message.external_data if entry.key == "location")
            continue
        for field, item in message.ListFields():
            if field.message_type:
                pending.extend([item] if isinstance(item, Message) else item)


def read_arrays(path: PathLike) -> Array | dict[str, Array]:
    """The array of an .npy file, or the arrays of an .npz file by name."""
    try:
        with open(path, "rb") as file:
            content = np.load(file)
            if isinstance(content, np.ndarray):
                return content
            if all(name.endswith(".npy") for name in content.zip.namelist()):
                arrays = dict(content)
                if all(isinstance(array, np.ndarray) for array in arrays.values()):
                    return arrays
    except OSError as problem:
        raise InputError(f"cannot read {path}: {problem.strerror or problem}") from None
    except (ValueError, EOFError, MemoryError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error):
        pass
    raise InputError(f"{path} is no .npy or .npz file of plain arrays, or it is damaged")


def write_arrays(path: PathLike, arrays: Mapping[str, object]) -> None:
    """Write an .npz file. A sequence is stored as `name/0`, `name/1` and so on."""
    flat = flatten(arrays)
    # np.savez takes names as keywords, so it cannot store one called "file".
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, array in flat.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array.astype(str) if array.dtype == object else array)


def flatten(results: Mapping[str, object]) -> dict[str, Array]:
    """Only arrays: sequences and maps give one for each item, and an absent optional gives none."""
    flat = {}
    for name, item in results.items():
        if isinstance(item, (list, dict)):
            parts = item.items() if isinstance(item, dict) else enumerate(item)
            flat.update(flatten({f"{name}/{key}": part for key, part in parts}))
        elif item is not None:
            flat[name] = np.asarray(item)
    return flat
