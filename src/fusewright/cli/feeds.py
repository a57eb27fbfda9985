"""The inputs that `-i` names."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from fusewright.cli.options import Loading
from fusewright.errors import InputError
from fusewright.ir import Array, Graph, TensorType, Type
from fusewright.ir.state import state_pairs
from fusewright.tools.files import read_arrays


def input_files(texts: Iterable[str] | None) -> list[Path]:
    return [_split(text)[1] for text in texts or ()]


def _split(text: str) -> tuple[str | None, Path]:
    name, equals, path = text.partition("=")
    return (name, Path(os.path.expanduser(path))) if equals and not os.path.exists(text) else (None, Path(text))


def given_feed(model: Loading | Graph, texts: Iterable[str] | None) -> dict[str, Array] | None:
    """The arrays in the files, if there are any files."""
    if not texts:
        return None
    graph = model if isinstance(model, Graph) else model.load(keep_unknown=True)
    optional = {*graph.defaults, *state_pairs(graph)}
    return read_feed(texts, {value.name: value.type for value in graph.inputs}, optional)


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


def read_samples(graph: Graph, texts: Sequence[str]) -> Iterator[dict[str, Array]]:
    """Feeds for calibration. Each file is a set of samples, but the .npy files of several inputs make one together."""
    types = {value.name: value.type for value in graph.inputs}
    together = [text for text in texts if text.endswith(".npy") and len(types) - len(graph.defaults) > 1]
    for files in filter(None, [together, *([text] for text in texts if text not in together)]):
        yield from _split_samples(read_feed(files, types, graph.defaults), types)


def _split_samples(arrays: Mapping[str, Array], types: Mapping[str, Type]) -> Iterator[dict[str, Array]]:
    """Samples lie along a further first axis, or along the input's own if that is fixed at 1."""
    stacks = {}
    for name, array in arrays.items():
        if isinstance(type := types.get(name), TensorType):
            if array.ndim == len(type.shape) + 1:
                stacks[name] = array
            elif array.ndim and type.shape[:1] == (1,) and len(array) != 1:
                stacks[name] = array[:, np.newaxis]
    counts = {name: len(stack) for name, stack in stacks.items()}
    if len({*counts.values()}) > 1:
        raise InputError(f"the inputs have different numbers of samples: {counts}")
    for index in range(max(counts.values(), default=1)):
        yield {**arrays, **{name: stack[index, ...] for name, stack in stacks.items()}}
