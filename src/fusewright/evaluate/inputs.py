"""Checking the arrays that a caller passes against the inputs of a graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from fusewright.errors import InputError
from fusewright.evaluate.sizes import Sizes, check_requirements
from fusewright.ir import STRING, Graph, OptionalType, Symbol, TensorType, Value
from fusewright.ir.dimensions import LARGEST_SIZE, as_symbol, substitute


def prepare_inputs(graph: Graph, feed: Mapping[str, Any]) -> tuple[list[Any], Sizes]:
    """The arguments in the graph's order, each a plain C-ordered array, and the sizes that they decide."""
    names = [value.name for value in graph.inputs]
    if not isinstance(feed, Mapping):
        raise InputError(f"expected a dict with the inputs {names}, got {type(feed).__name__}")
    for name in feed:
        if name not in names:
            raise InputError(f"the model has no input {name!r}; its inputs are {names}")
    arguments = []
    for value in graph.inputs:
        if value.name not in feed and value.name not in graph.defaults and not isinstance(value.type, OptionalType):
            raise InputError(f"the input {value.name!r} ({value.type}) is missing")
        given = feed[value.name] if value.name in feed else graph.defaults.get(value.name)
        arguments.append(_as_tensor(value, given) if isinstance(value.type, TensorType) else given)
    sizes = _check_shapes(
        [pair for pair in zip(graph.inputs, arguments, strict=True) if isinstance(pair[0].type, TensorType)]
    )
    check_requirements(graph, graph.requirements, sizes)
    return arguments, sizes


def _as_tensor(value: Value, given: Any) -> Any:
    try:
        array = np.asarray(given)
    except (ValueError, TypeError) as problem:
        raise InputError(f"the input {value.name!r} must be {value.type}, but is no array: {problem}") from None
    # Python's own numbers have no dtype to disagree with, as long as their values survive.
    untyped = isinstance(given, (list, tuple, int, float)) and array.dtype.kind in "biuf"
    if (
        untyped
        and value.dtype != STRING
        and (value.dtype.kind == "f" or np.array_equal(array.astype(value.dtype), array))
    ):
        array = array.astype(value.dtype)
    suits = array.dtype.kind in "OUST" if value.dtype == STRING else array.dtype.newbyteorder("=") == value.dtype
    if not suits or array.ndim != value.rank:
        raise InputError(f"the input {value.name!r} must be {value.type}, got {array.dtype.name}{list(array.shape)}")
    return np.require(array, value.dtype, ["C", "A", "E"])


def _check_shapes(pairs: list[tuple[Value, Any]]) -> Sizes:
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
