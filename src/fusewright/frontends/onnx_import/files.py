"""Parsing an ONNX file, with each large weight read once, straight into its array."""

from __future__ import annotations

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message

from fusewright.errors import Error
from fusewright.frontends.onnx_import.tensors import Tensors
from fusewright.ir import Array

LARGE_BYTES = 2**16
MOST_READERS = 8
GRAPH, INITIALIZER, RAW_DATA = 7, 5, 9  # Field numbers in ModelProto, GraphProto and TensorProto.
LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    b"/annex/objects": "a git-annex pointer; fetch the real file with `git annex get`",
    b"<": "an HTML or XML page, perhaps from a download that failed",
    b"{": "JSON text",
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint; export it with torch.onnx.export",
    b"\x80": "a Python pickle, such as a PyTorch checkpoint; export it with torch.onnx.export",
    b"\x89HDF": "an HDF5 file, such as a Keras model",
    b"\x1f\x8b": "compressed with gzip",
    b"GGUF": "a GGUF file",
}


def parse(source: object) -> tuple[onnx.ModelProto, Tensors]:
    """The model in a file, in bytes or in a proto, and the decoder of its tensors."""
    if isinstance(source, onnx.ModelProto):
        if not source.HasField("graph"):
            raise Error("the model is empty: it has no graph")
        return source, Tensors()
    if not isinstance(source, (Path, bytes, bytearray, memoryview)):
        raise Error(
            f"expected a path, an onnx.ModelProto, a torch.export program or a Graph, got {type(source).__name__}"
        )
    model, head, tensors = onnx.ModelProto(), b"", Tensors()
    subject = str(source) if isinstance(source, Path) else "the data"
    try:
        if isinstance(source, Path):
            with source.open("rb") as file:
                head = file.read(256)
                tensors = Tensors(source.absolute(), _read_into(model, file))
        else:
            head = bytes(source[:256])
            model.ParseFromString(bytes(source))
    except OSError as problem:
        raise Error(f"{subject} cannot be read: {problem.strerror}") from None
    except DecodeError as problem:
        raise Error(f"{subject} is not an ONNX model: it is {_diagnosis(head, problem)}") from None
    if not model.HasField("graph"):
        raise Error(f"{subject} is not an ONNX model: it is {_diagnosis(head, 'it has no graph')}")
    return model, tensors


def _diagnosis(head: bytes, problem: object) -> str:
    if not head:
        return "empty"
    if head[4:8] == b"TFL3":
        return "a TFLite model, whose name must end in .tflite"
    if head[4:8] == b"ORTM":
        return "in ONNX Runtime's own .ort format; use the .onnx file that it was converted from"
    if head[8:10] == b'{"':
        return "a safetensors file, which holds weights but no graph"
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip()
    known = (description for start, description in LOOKALIKES.items() if text.startswith(start))
    return next(known, f"truncated, corrupt or of another format ({problem})")


def _read_into(model: onnx.ModelProto, file: BinaryIO) -> dict[str, Array]:
    """Fill the model but for the raw data of its large initializers, which is returned by name.

    Protobuf would copy that data three times. Mapping it instead would leave most arrays misaligned, and at the
    mercy of whoever overwrites the file.
    """
    spans = {}
    for graph in _large_fields(model, file, 0, os.fstat(file.fileno()).st_size, GRAPH):
        for initializer in _large_fields(model.graph, file, *graph, INITIALIZER):
            tensor = model.graph.initializer.add()
            for start, end in list(_large_fields(tensor, file, *initializer, RAW_DATA)):
                spans[tensor.name] = start, end

    def read(span: tuple[int, int]) -> Array:
        with open(file.name, "rb") as own:
            if not os.path.sameopenfile(own.fileno(), file.fileno()):
                raise Error(f"{file.name} was replaced while it was read")
            return np.fromfile(own, np.uint8, span[1] - span[0], offset=span[0])

    # Most of the time goes to the system's providing new pages, which threads can wait for together.
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_READERS)) as executor:
        return dict(zip(spans, executor.map(read, spans.values()), strict=True))


def _large_fields(message: Message, file: BinaryIO, start: int, end: int, number: int) -> Iterator[tuple[int, int]]:
    """Merge a stretch of the file into `message`, but yield the bounds of each large field of this number."""

    def merge(stop: int) -> None:
        file.seek(start)
        message.MergeFromString(file.read(stop - start))

    position = start
    while end - position > LARGE_BYTES:
        file.seek(position)
        field, wire_type = divmod(_varint(file), 8)
        content = _varint(file) if wire_type in (0, 2) else 0
        length = {0: 0, 1: 8, 2: content, 5: 4}.get(wire_type)
        if not field or length is None or (following := (first := file.tell()) + length) > end:
            raise DecodeError(f"the field at byte {position} is cut short or invalid")
        if field == number and length > LARGE_BYTES:
            merge(position)
            yield first, following
            start = following
        position = following
    merge(end)


def _varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        byte = int.from_bytes(file.read(1))
        number |= (byte & 127) << shift
        if byte < 128:
            break
    return number
