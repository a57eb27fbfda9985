"""Writing a model to disk, so that a failure at any point leaves the old one whole.

External data goes to a file with a new name, so replacing the model's file is the one step that takes effect.
"""

from __future__ import annotations

import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from fusewright.errors import Error
from fusewright.frontends.onnx_export.model import Draft
from fusewright.frontends.onnx_export.protos import store_inline
from fusewright.frontends.onnx_export.schemas import element_type
from fusewright.ir import STRING, Array

LARGEST_MESSAGE_BYTES = 2**31 - 1
SMALLEST_EXTERNAL_BYTES = 1024
PAGE_BYTES = 4096
TOKEN_DIGITS = 8


def fits_one_message(draft: Draft) -> bool:
    overhead = 512  # A generous bound on a tensor's other fields.
    sizes = (array.nbytes + len(name.encode()) + overhead for name, array in draft.arrays.items())
    return draft.proto.ByteSize() + sum(sizes) <= LARGEST_MESSAGE_BYTES


def write(draft: Draft, path: Path) -> None:
    try:
        stale = _own_data_files(path)
        stem = f"{path.name}.{secrets.token_hex(TOKEN_DIGITS // 2)}"
        temporary, data = path.parent / f"{stem}.part", path.parent / f"{stem}.data"
        with ExitStack() as undo:
            if fits_one_message(draft):
                proto = draft.completed(store_inline)
            else:
                with _created(data, undo) as file:
                    proto = draft.completed(partial(_store_external, file, data.name))
            with _created(temporary, undo) as file:
                file.write(proto.SerializeToString())
            if path.exists():
                shutil.copymode(path, temporary)
            os.replace(temporary, path)
            undo.pop_all()
        for old in stale:
            old.unlink(missing_ok=True)
    except OSError as problem:
        raise Error(f"cannot write {path}: {problem.strerror or problem}") from None


@contextmanager
def _created(path: Path, undo: ExitStack) -> Iterator[BinaryIO]:
    with path.open("xb") as file:
        undo.callback(path.unlink, missing_ok=True)
        yield file
        file.flush()
        os.fsync(file.fileno())


def _store_external(file: BinaryIO, location: str, tensor: onnx.TensorProto, array: Array) -> None:
    if array.nbytes < SMALLEST_EXTERNAL_BYTES or array.dtype == STRING:
        return store_inline(tensor, array)
    offset = file.seek(-file.tell() % PAGE_BYTES, os.SEEK_CUR)
    if array.itemsize > 1 or array.dtype.kind in "biu":
        file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    else:  # Several elements may share a byte.
        file.write(onnx.numpy_helper.from_array(array).raw_data)
    tensor.data_type, tensor.data_location = element_type(array.dtype), onnx.TensorProto.EXTERNAL
    tensor.dims.extend(array.shape)
    for key, item in {"location": location, "offset": offset, "length": file.tell() - offset}.items():
        tensor.external_data.add(key=key, value=str(item))


def _own_data_files(path: Path) -> list[Path]:
    """The data files that an earlier save made for the model now at `path`. Any others may serve other models too."""
    candidates = list(path.parent.glob(f"{glob.escape(path.name)}.{'[0-9a-f]' * TOKEN_DIGITS}.data"))
    if not candidates or not path.is_file():
        return []
    try:
        tensors = onnx.ModelProto.FromString(path.read_bytes()).graph.initializer
    except DecodeError:
        return []
    used = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return [candidate for candidate in candidates if candidate.name in used]
