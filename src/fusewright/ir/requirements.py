"""What an op needs of its operands' sizes: proved when it is built, or else checked at call time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Literal

from fusewright.errors import GraphError
from fusewright.ir.dimensions import Dimension, Shape, Symbol, at_most, broadcast, substitute, symbols_of

Relation = Literal["equal", "be at most", "stretch to"]


@dataclass(frozen=True)
class Requirement:
    """`left` must equal, be at most, or stretch to (equal or be 1) `right`."""

    left: Dimension
    relation: Relation
    right: Dimension
    subject: str = field(compare=False)

    @property
    def symbols(self) -> frozenset[Symbol]:
        return symbols_of(self.left) | symbols_of(self.right)

    def verdict(self) -> bool | None:
        """True or False if that is so for all sizes, else None."""
        left, right = self.left, self.right
        if self.relation == "be at most":
            return True if at_most(left, right) else False if at_most(right + 1, left) else None
        allowed = (right, 1) if self.relation == "stretch to" else (right,)
        if left in allowed:
            return True
        return False if all(at_most(left + 1, size) or at_most(size + 1, left) for size in allowed) else None

    def given(self, sizes: Mapping[Symbol, Dimension]) -> Requirement:
        return replace(self, left=substitute(self.left, sizes), right=substitute(self.right, sizes))

    def __str__(self) -> str:
        return f"{self.subject}: {self.left} must {self.relation} {self.right}"


_pending: ContextVar[list[Requirement]] = ContextVar("pending")


@contextmanager
def collecting() -> Iterator[list[Requirement]]:
    """Gather what a type rule requires and could not prove."""
    pending: list[Requirement] = []
    token = _pending.set(pending)
    try:
        yield pending
    finally:
        _pending.reset(token)


def require(left: Dimension, relation: Relation, right: Dimension, subject: str) -> None:
    """For type rules: fail now if this cannot hold, and have it checked at call time if it may not."""
    requirement = Requirement(left, relation, right, subject)
    verdict = requirement.verdict()
    if verdict is False:
        raise GraphError(str(requirement))
    if verdict is None:
        _pending.get().append(requirement)


def unify(first: Dimension, second: Dimension, subject: str) -> Dimension:
    """Require two sizes to be equal, and return the better known."""
    require(first, "equal", second, subject)
    return second if isinstance(second, int) else first


def broadcast_shapes(*shapes: Shape) -> Shape:
    """The shape that NumPy's broadcasting gives."""
    if all(shape in (shapes[0], ()) for shape in shapes):
        return shapes[0]
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        result.append(broadcast(*sizes))
        for size in sizes:
            if size != 1 and size != result[-1]:
                require(size, "stretch to", result[-1], "broadcasting " + " with ".join(str(list(s)) for s in shapes))
    return tuple(result)
