"""Giving symbols their values as a graph runs, and checking what was required of them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from fusewright.errors import InputError
from fusewright.ir import Array, Dimension, Graph, Requirement, Symbol, TensorType, Value
from fusewright.ir.attributes import symbols_in
from fusewright.ir.dimensions import as_symbol

Sizes = dict[Symbol, int]


def bind_arguments(graph: Graph, arguments: Iterable[Array], sizes: Sizes) -> None:
    for value, array in zip(graph.inputs, arguments, strict=True):
        if isinstance(value.type, TensorType):
            for declared, size in zip(value.shape, array.shape, strict=True):
                if symbol := as_symbol(declared):
                    sizes[symbol] = size


def bind_decided(graph: Graph, value: Value, array: Any, sizes: Sizes) -> None:
    """Record the sizes of which `value` is the source."""
    for symbol, axis in graph.sizes_from(value):
        size = int(array) if axis is None else array.shape[axis]
        if symbol.low == 0 and not 0 <= size <= symbol.high:
            raise InputError(
                f"{value.node.label if value.node else repr(value.name)} gives {size}, which is no valid size"
            )
        sizes[symbol] = min(max(size, symbol.low), symbol.high)


def check_requirements(graph: Graph, requirements: Iterable[Requirement], sizes: Sizes) -> None:
    for requirement in requirements:
        if (actual := requirement.given(sizes)).verdict() is False:
            involved = [
                f"{value.name!r} of shape {[_given(size, sizes) for size in value.shape]}"
                for value in graph.inputs
                if requirement.symbols & {*symbols_in(value.type)}
            ]
            raise InputError(f"{actual}" + f", given the input {' and '.join(involved)}" * bool(involved))


def _given(size: Dimension, sizes: Sizes) -> Dimension:
    symbol = as_symbol(size)
    return sizes.get(symbol, size) if symbol else size
