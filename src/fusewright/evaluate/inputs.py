"""Checking the arrays that a caller passes against the inputs of a graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from fusewright.errors import InputError
from fusewright.evaluate.sizes import Sizes, check_requirements
from fusewright.ir import (
    STRING,
    Array,
    DType,
    Graph,
    OptionalType,
    SequenceType,
    Symbol,
    TensorType,
    Type,
    Value,
    is_float,
)
from fusewright.ir.dimensions import LARGEST_SIZE, as_symbol, substitute


def prepare_inputs(graph: Graph, feed: Mapping[str, object]) -> tuple[list[Any], Sizes]:
    """The arguments in the graph's order, each a plain C-ordered array, and the sizes that they decide."""
    names = [value.name for value in graph.inputs]
    if not isinstance(feed, Mapping):
        raise InputError(f"expected a dict with the inputs {names}, got {type(feed).__name__}")
    for name in feed:
        if name not in names:
            raise InputError(f"the model has no input {name!r}; its inputs are {names}")
    arguments: list[Any] = []
    for value in graph.inputs:
        if value.name not in feed and value.name not in graph.defaults and not isinstance(value.type, OptionalType):
            raise InputError(f"the input {value.name!r} ({value.type}) is missing")
        given = feed[value.name] if value.name in feed else graph.defaults.get(value.name)
        arguments.append(_as_type(value.name, value.type, given))
    sizes = _check_shapes(
        [pair for pair in zip(graph.inputs, arguments, strict=True) if isinstance(pair[0].type, TensorType)]
    )
    check_requirements(graph, graph.requirements, sizes)
    return arguments, sizes


def type_fits(type: TensorType, array: Array) -> bool:
    """Whether the array has the type's rank and those of its sizes that are fixed."""
    pairs = zip(type.shape, array.shape, strict=False)
    return len(type.shape) == array.ndim and all(a == b for a, b in pairs if isinstance(a, int))


def _as_type(name: str, type: Type | None, given: object, inside: bool = False) -> object:
    if isinstance(type, OptionalType):
        return None if given is None else _as_type(name, type.element, given, inside=True)
    if isinstance(type, SequenceType):
        if not isinstance(given, (list, tuple)):
            raise InputError(f"the input {name!r} must be a list, got {given.__class__.__name__}")
        if type.element is None and type.dtype is not None:
            return [_as_tensor(name, type.dtype, item, f"a list of {type.dtype.name} arrays") for item in given]
        return [_as_type(name, type.element, item, inside=True) for item in given]
    if not isinstance(type, TensorType):
        return given
    array = _as_tensor(name, type.dtype, given, type)
    # The sizes of a plain tensor are checked later, together with the symbols that they share.
    if array.ndim != len(type.shape) or (inside and not type_fits(type, array)):
        raise InputError(f"the input {name!r} must be {type}, got {array.dtype.name}{list(array.shape)}")
    return array


def _as_tensor(name: str, dtype: DType, given: object, expected: object) -> Array:
    try:
        array = np.asarray(given)
    except (ValueError, TypeError) as problem:
        raise InputError(f"the input {name!r} must be {expected}, but is no array: {problem}") from None
    # Python's own numbers have no dtype to disagree with, as long as their values survive.
    if isinstance(given, (list, tuple, int, float)) and array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = array if dtype == STRING else array.astype(dtype)
        array = converted if is_float(dtype) or np.array_equal(converted, array) else array
    if not (array.dtype.kind in "OUST" if dtype == STRING else array.dtype.newbyteorder("=") == dtype):
        raise InputError(f"the input {name!r} must be {expected}, got {array.dtype.name}{list(array.shape)}")
    return np.require(array, dtype, ["C", "A", "E"])


def _check_shapes(pairs: list[tuple[Value, Array]]) -> Sizes:
    sizes: Sizes = {}
    deciders: dict[Symbol, str] = {}
    for value, array in pairs:
        for declared, size in zip(value.shape, array.shape, strict=True):
            if (symbol := as_symbol(declared)) and symbol not in sizes:
                if size > LARGEST_SIZE:
                    raise InputError(f"the input {value.name!r} has an axis of {size}; the limit is {LARGEST_SIZE}")
                sizes[symbol], deciders[symbol] = size, value.name
    for value, array in pairs:
        for declared, size in zip(value.shape, array.shape, strict=True):
            if substitute(declared, sizes) != size:
                symbol = as_symbol(declared)
                reason = f", but {deciders[symbol]!r} makes {symbol} = {sizes[symbol]}" if symbol else ""
                raise InputError(
                    f"the input {value.name!r} must be {value.type}, got the shape {list(array.shape)}{reason}"
                )
    return sizes
