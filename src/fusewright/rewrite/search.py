"""The state of one attempt to match a pattern."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from fusewright.errors import Error
from fusewright.ir import Node, TensorType, Value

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
        self.bound: dict[Hashable, Any] = {}
        self.nodes: list[Node] = []
        self.kept: list[Node] = []
        """The matched nodes that may have users outside the match."""
        self.fault: tuple[Node | None, str] | None = None
        self.wrong_op = False

    def bind(self, key: Hashable, found: object) -> Ways:
        self.bound[key] = found
        yield
        del self.bound[key]

    def forgive(self, reason: Callable[[], str], node: Node | None, wrong_op: bool = False) -> Ways:
        """No way at all, unless this is the first fault of a lenient search."""
        if self.lenient and self.fault is None:
            self.fault, self.wrong_op = (node, reason()), wrong_op
            yield
            self.fault, self.wrong_op = None, False


def describe(found: object) -> str:
    """How explanations name a value or an attribute: by the names in the user's file, and without size formulas."""
    if not isinstance(found, Value):
        return repr(found)
    if found.op and found.op.name == "constant" and found.size == 1:
        return f"the constant {np.ravel(np.asarray(found.constant))[0]!s}"
    has_formula = isinstance(found.type, TensorType) and not isinstance(found.size, int)
    type = f"{found.dtype.name}, {found.rank} axes" if has_formula else found.type
    if found.node is None:
        return f"the input {found.name!r} ({type})"
    if not found.node.operands and found.name:
        return f"{found.name!r} ({type})"
    return f"the result of {source_name(found.node)} ({type})"


def source_name(node: Node) -> str:
    """The last source node that it stands for, which is the one that gives its result."""
    return repr(node.origins[-1]) if node.origins else node.op.name
