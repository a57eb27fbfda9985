"""The names of the source model's nodes, which every node remembers for errors, profiles and reports."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

current_origins: ContextVar[tuple[str, ...]] = ContextVar("origins", default=())


@contextmanager
def originating_from(names: Iterable[str]) -> Iterator[None]:
    """Nodes built inside remember that they stand for these nodes of the source model."""
    token = current_origins.set(tuple(dict.fromkeys(names)))
    try:
        yield
    finally:
        current_origins.reset(token)


def describe(op_name: str, origins: Sequence[str]) -> str:
    shown = ", ".join(map(repr, origins[:3])) + ", ..." * (len(origins) > 3)
    return f"{op_name} (node {shown})" if origins else op_name
