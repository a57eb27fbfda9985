"""Copying part of a graph's data so that the copy keeps nothing else of the graph alive.

A size that depends on data refers to the value that decides it, and through that to every earlier node and weight.
"""

from __future__ import annotations

import dataclasses
import io
import pickle
from collections.abc import Container
from typing import TypeVar

from fusewright.ir.dimensions import Call, Polynomial, Symbol
from fusewright.ir.graph import Graph
from fusewright.ir.node import Node, Value

Item = TypeVar("Item")
COPIED = frozenset({tuple, list, dict, set, frozenset, str, int, Call, Polynomial, Graph, Node, Value})


def _is_copied(item: object) -> bool:
    if isinstance(item, Symbol):
        return item.source is not None
    return type(item) in COPIED or (
        dataclasses.is_dataclass(item) and str(type(item).__module__).startswith("fusewright.")
    )


def detached(item: Item, emptied: Container[int] = ()) -> Item:
    """A copy whose sizes have no sources, and in which each dict whose id is in `emptied` is empty.

    Arrays, functions and other objects from outside the IR are shared with the original.
    """
    shared: list[object] = []

    class Writer(pickle.Pickler):
        def persistent_id(self, part: object) -> int | None:
            if id(part) not in emptied and _is_copied(part):
                return None
            shared.append({} if id(part) in emptied else part)
            return len(shared) - 1

    class Reader(pickle.Unpickler):
        def persistent_load(self, number: int) -> object:
            return shared[number]

    Writer(stream := io.BytesIO()).dump(item)
    copy: Item = Reader(io.BytesIO(stream.getvalue())).load()
    shared.clear()
    return copy
