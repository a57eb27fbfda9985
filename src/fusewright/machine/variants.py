"""Variants: the named algorithms and special paths that stand in for a plain form where they are faster.

Declare one with `variant`, beside the code that chooses it. Tests can then force it, avoid it and count it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

Condition = TypeVar("Condition")


class _Overrides(NamedTuple):
    forced: frozenset[str] = frozenset()
    avoided: frozenset[str] = frozenset()
    counts: Counter[str] | None = None


_overrides: ContextVar[_Overrides] = ContextVar("overrides", default=_Overrides())  # noqa: B039 (it is immutable)


@dataclass(frozen=True)
class Variant:
    name: str
    summary: str

    def wanted(self, pays: Condition) -> Condition | bool:
        """Whether to use it where it applies: if it `pays`, unless it is avoided or forced.

        `pays` is a bool, or a condition of the kernel language for a choice that is made at run time.
        """
        overrides = _overrides.get()
        return self.name not in overrides.avoided and (self.name in overrides.forced or pays)

    def chosen(self, pays: bool = True) -> bool:
        """`wanted`, for a pass that then goes on to use it, so that it is counted too."""
        if wanted := self.wanted(pays):
            self.count()
        return wanted

    def count(self, times: int = 1) -> None:
        """Notes a use by a pass. A kernel calls the language's `mark` instead, which counts what really runs."""
        if (counts := _overrides.get().counts) is not None and times:
            counts[self.name] += times


VARIANTS: dict[str, Variant] = {}


def variant(name: str, summary: str) -> Variant:
    return VARIANTS.setdefault(name, Variant(name, summary))


@contextmanager
def overriding(force: Iterable[str] = (), avoid: Iterable[str] = ()) -> Iterator[None]:
    """What is compiled inside uses the variants in `force` wherever they apply, and never those in `avoid`."""
    outer = _overrides.get()
    with _setting(outer._replace(forced=outer.forced.union(force), avoided=outer.avoided.union(avoid))):
        yield


@contextmanager
def counting() -> Iterator[Counter[str]]:
    """How often each variant is used inside, by name."""
    counts: Counter[str] = Counter()
    with _setting(_overrides.get()._replace(counts=counts)):
        yield counts


@contextmanager
def _setting(overrides: _Overrides) -> Iterator[None]:
    token = _overrides.set(overrides)
    try:
        yield
    finally:
        _overrides.reset(token)
