"""Walks over attribute values: numbers, strings, dtypes, arrays, sizes, types, graphs and tuples of these."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from fusewright.ir.deferred import Deferred
from fusewright.ir.dimensions import Dimension, Polynomial, Symbol, substitute
from fusewright.ir.types import TensorType

LARGEST_COMPARED_BYTES = 4096


def symbols_in(attribute: object) -> tuple[Symbol, ...]:
    """The free symbols of an attribute, oldest first."""
    found: set[Symbol] = set()
    pending = [attribute]
    while pending:
        item = pending.pop()
        if isinstance(item, tuple):
            pending.extend(item)
        elif isinstance(item, TensorType):
            pending.extend(item.shape)
        elif isinstance(item, Polynomial):
            found |= item.symbols
        elif hasattr(item, "free_symbols"):
            found |= item.free_symbols
    return tuple(sorted(found, key=lambda symbol: symbol.serial))


def substitute_in(attribute: Any, sizes: Mapping[Symbol, Dimension]) -> Any:
    """The attribute with symbols replaced. Subgraphs are left to the caller."""
    if not sizes:
        return attribute
    if isinstance(attribute, tuple):
        return tuple(substitute_in(item, sizes) for item in attribute)
    if isinstance(attribute, TensorType):
        return TensorType(attribute.dtype, substitute_in(attribute.shape, sizes))
    return substitute(attribute, sizes)


def attribute_key(attribute: object) -> Hashable:
    """A key that is equal only for attributes that mean the same. Large arrays go by identity."""
    if isinstance(attribute, tuple):
        return tuple(map(attribute_key, attribute))
    if isinstance(attribute, Mapping):
        return tuple((name, attribute_key(item)) for name, item in sorted(attribute.items()))
    if isinstance(attribute, (np.ndarray, Deferred)):
        small = attribute.nbytes <= LARGEST_COMPARED_BYTES and attribute.dtype != object
        return attribute.dtype, attribute.shape, attribute.tobytes() if small else id(attribute)
    if isinstance(attribute, float):
        return attribute.hex()  # Tells -0.0 from 0.0, and makes NaN equal itself.
    return attribute if isinstance(attribute, Hashable) else id(attribute)
