"""The inputs that `-i` names."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fusewright.api import Shapes, load
from fusewright.errors import InputError
from fusewright.evaluate.samples import sample_inputs
from fusewright.ir import Array, Graph, TensorType, Type
from fusewright.tools.files import read_arrays


def input_files(texts: Iterable[str] | None) -> list[Path]:
    return [_split(text)[1] for text in texts or ()]


def _split(text: str) -> tuple[str | None, Path]:
    name, equals, path = text.partition("=")
    return (name, Path(path).expanduser()) if equals and not Path(text).exists() else (None, Path(text))


def feed_for(
    model: Path | Graph, texts: Iterable[str] | None, seed: int, shapes: Shapes | None = None
) -> dict[str, Any]:
    """The arrays in the files, or random ones if there are no files."""
    graph = load(model, shapes=shapes)
    if not texts:
        return sample_inputs(graph, seed)
    return read_feed(texts, {value.name: value.type for value in graph.inputs}, graph.defaults)


def read_feed(texts: Iterable[str], types: Mapping[str, Type], defaults: Iterable[str]) -> dict[str, Array]:
    """Arrays without a name go, in order, to the inputs that are left."""
    feed: dict[str, Array] = {}
    unnamed = []
    for name, path in map(_split, texts):
        content = read_arrays(path)
        if isinstance(content, dict) and name:
            raise InputError(f"{path} names its own arrays, so give it without {name}=")
        for key, array in content.items() if isinstance(content, dict) else [(name, content)]:
            if key is None or (key.startswith("arr_") and key not in types):
                unnamed.append(array)
            elif feed.setdefault(key, array) is not array:
                raise InputError(f"the input {key!r} is given twice")
    left = [name for name in types if name not in feed and name not in defaults]
    if len(unnamed) > len(left):
        raise InputError(f"there are more arrays than the model has inputs: {list(types)}")
    feed.update(zip(left, unnamed, strict=False))
    return {name: _with_dtype(array, types.get(name)) for name, array in feed.items()}


def _with_dtype(array: Array, type: Type | None) -> Array:
    """NumPy's files hold bfloat16 and the like as bare bytes."""
    if isinstance(type, TensorType) and type.dtype.kind == "V" and array.dtype == np.dtype(f"V{type.dtype.itemsize}"):
        return array.view(type.dtype)
    return array
