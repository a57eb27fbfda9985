"""The state of one attempt to match a pattern."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Protocol

from fusewright.errors import Error
from fusewright.ir import Node, Value

Ways = Iterator[None]
"""Yields once for each way to match, with the `Search` in that state, and undoes its changes when resumed."""


class RuleError(Error):
    """A rule is ill-formed, or did something that no rule may."""


class Uses(Protocol):
    """What matching needs of a graph."""

    @property
    def users(self) -> Mapping[Value, Collection[Node]]: ...

    @property
    def roots(self) -> Collection[Value]: ...


class Search:
    """What has been matched so far. A `lenient` search forgives one fault, which is how near misses are found."""

    def __init__(self, graph: Uses, lenient: bool = False) -> None:
        self.graph, self.lenient = graph, lenient
        self.bound: dict[Any, Any] = {}
        self.nodes: list[Node] = []
        self.kept: list[Node] = []
        """The matched nodes that may have users outside the match."""
        self.fault: tuple[Node | None, str] | None = None
        self.wrong_op = False

    def bind(self, key: Any, found: Any) -> Ways:
        self.bound[key] = found
        yield
        del self.bound[key]

    def forgive(self, reason: Callable[[], str], node: Node | None, wrong_op: bool = False) -> Ways:
        """No way at all, unless this is the first fault of a lenient search."""
        if self.lenient and self.fault is None:
            self.fault, self.wrong_op = (node, reason()), wrong_op
            yield
            self.fault, self.wrong_op = None, False


def describe(found: Any) -> str:
    """How explanations name a value or an attribute."""
    if not isinstance(found, Value):
        return repr(found)
    return f"{found.type} from {found.node.label}" if found.node else f"the input {found.name!r} ({found.type})"
