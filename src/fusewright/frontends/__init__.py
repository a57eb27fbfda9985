"""Reading and writing model files. Each format's libraries are imported only when it is used."""

from __future__ import annotations

import importlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fusewright.errors import Error
from fusewright.frontends import pytorch
from fusewright.frontends.selection import Shapes, select
from fusewright.ir import Graph

READERS: Mapping[str, str] = {".tflite": "tflite", ".pb": "tensorflow", ".pbtxt": "tensorflow"}
"""The frontend for each extension. Any other file is taken for ONNX."""


def read(
    source: Any,
    *,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    signature: str | None = None,
    keep_unknown: bool = False,
) -> Graph:
    """The graph of a path, an `onnx.ModelProto`, the bytes of one, a `torch.export` program, or a `Graph`.

    `shapes` fixes or names the sizes of inputs, and `outputs` picks values by name. `signature` picks one of a
    TFLite file's functions. With `keep_unknown`, an ONNX op that cannot be converted becomes an opaque node even where
    the file does not state what it gives.
    """
    outputs = [outputs] if isinstance(outputs, str) else outputs
    frontend = READERS.get(Path(source).suffix.lower()) if isinstance(source, (str, os.PathLike)) else None
    if signature is not None and frontend != "tflite":
        raise Error("signature= applies only to a TFLite file")
    if isinstance(source, Graph):
        return select(source, shapes, outputs)
    if isinstance(source, (str, os.PathLike)):
        source = Path(source)
        if not os.path.isfile(source):
            raise Error(f"{source} is a folder, not a model" if os.path.isdir(source) else f"there is no file {source}")
        if frontend:
            options = {} if signature is None else {"signature": signature}
            return importlib.import_module(f"{__name__}.{frontend}").read(source, shapes, outputs, **options)
    if pytorch.is_exported_program(source):
        source = pytorch.as_onnx(source)
    from fusewright.frontends.onnx_import.model import read_model

    return read_model(source, shapes=shapes, outputs=outputs, keep_unknown=keep_unknown)
