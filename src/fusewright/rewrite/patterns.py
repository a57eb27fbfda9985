"""Patterns stand in for values: calling an op on one gives the pattern for that op's result."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from fusewright.ir import Array, Node, Op, Placeholder, TensorType, Value, is_float
from fusewright.ir.attributes import attribute_key
from fusewright.rewrite.search import RuleError, Search, Ways, describe

OTHER_ATTRIBUTES = "**"
Test = Callable[[Any], object]
"""Takes a value or an attribute, whichever its pattern stands for."""


class Pattern(Placeholder):
    """Describes a value, or an attribute. Used twice, a pattern stands for the same thing both times."""

    parts: Sequence[Pattern] = ()
    call: ClassVar[Callable[[Op, Sequence[object], dict[str, object]], Pattern]]
    """Makes the pattern of an op's result. calls.py sets it, since that class is built from those below."""

    def apply(self, op: Op, inputs: tuple[object, ...], attributes: dict[str, object]) -> Pattern:
        return Pattern.call(op, inputs, attributes)

    def where(self, test: Test | None = None, reason: str = "", **properties: object) -> Pattern:
        """This pattern, if `test` accepts what it finds, and that has the given `dtype`, `rank`, `shape` or `size`.

        `reason` completes the sentence "it is not ..." in explanations. None in a `shape` is any size.
        """
        pattern = self if test is None else Guard(self, test, reason or "accepted by the pattern's test")
        for name, wanted in properties.items():
            pattern = Guard(pattern, _has(name, wanted), f"of {name} {getattr(wanted, '__name__', wanted)}")
        return pattern

    def named(self, variable: Pattern) -> Pattern:
        """This pattern, with the value that it finds bound to `variable`."""
        return Both(self, variable)

    def shared(self) -> Pattern:
        """This pattern, whose nodes may have users outside the match. They then stay in the graph."""
        return Shared(self)

    def match(self, found: object, search: Search, user: Node | None) -> Ways:
        """The ways in which `found`, an input or attribute of `user`, fits."""
        raise NotImplementedError

    def root_ops(self) -> set[Op] | None:
        """The ops that may give a matching value, or None for any."""
        return self.parts[0].root_ops() if self.parts else None

    def candidates(self, search: Search, fan_out: float) -> list[Value] | None:
        """Values that may match, reached from what is bound through values of at most `fan_out` users."""
        return next((found for part in self.parts if (found := part.candidates(search, fan_out)) is not None), None)


def _has(name: str, wanted: object) -> Test:
    tests: dict[str, Callable[[Value], bool]] = {
        "dtype": lambda value: value.dtype == wanted,
        "rank": lambda value: value.rank == wanted,
        "size": lambda value: value.size == wanted,
        "shape": lambda value: (
            isinstance(wanted, Collection)
            and value.rank == len(wanted)
            and all(size in (None, actual, str(actual)) for size, actual in zip(wanted, value.shape, strict=True))
        ),
    }
    if name not in tests:
        raise RuleError(f"a pattern can ask for {', '.join(tests)}, but not for {name!r}")
    return lambda value: isinstance(value.type, TensorType) and tests[name](value)


class Variable(Pattern):
    """Matches anything, but only one thing. `*variable` takes an op's further inputs, `**variable` its attributes."""

    def __init__(self, name: str, may_be_absent: bool = False) -> None:
        self.name, self.may_be_absent = name, may_be_absent

    def match(self, found: object, search: Search, user: Node | None) -> Ways:
        if self not in search.bound:
            return search.bind(self, found)
        before = search.bound[self]
        if before is found or _identity(before) == _identity(found):
            return iter([None])
        return search.forgive(lambda: f"{describe(before)} and {describe(found)} would have to be the same", user)

    def candidates(self, search: Search, fan_out: float) -> list[Value] | None:
        found = search.bound.get(self)
        # An equal constant has other users, so a constant is the last place to start from.
        return [found] if isinstance(found, Value) and (found.constant is None or fan_out == math.inf) else None

    def __iter__(self) -> Iterator[Spread]:
        yield Spread(self)

    def keys(self) -> list[str]:
        return [OTHER_ATTRIBUTES]

    def __getitem__(self, key: str) -> Variable:
        return self


def _identity(found: object) -> Hashable:
    """Small constants with the same content are the same thing."""
    return attribute_key(found.constant if isinstance(found, Value) and found.constant is not None else found)


class Wildcard(Variable):
    def match(self, found: object, search: Search, user: Node | None) -> Ways:
        yield


ANY = Wildcard("anything", may_be_absent=True)
"""Matches any input or attribute, and binds nothing."""


class Spread(Pattern):
    """The inputs from here on, as one tuple."""

    def __init__(self, variable: Variable) -> None:
        self.variable = variable


class Literal(Pattern):
    """A constant or an attribute with this content. A number also matches a tensor of one element."""

    def __init__(self, wanted: object, tolerance: float = 0.0) -> None:
        self.wanted, self.tolerance = np.asarray(wanted), tolerance

    def match(self, found: object, search: Search, user: Node | None) -> Ways:
        array = found.constant if isinstance(found, Value) else np.asarray(found)
        if array is None or (array.shape != self.wanted.shape if self.wanted.ndim else array.size != 1):
            return search.forgive(lambda: f"{describe(found)} is not the constant {self.wanted}", user, wrong_op=True)
        if self._equals(array):
            return iter([None])
        return search.forgive(lambda: f"the constant is {array}, not {self.wanted}", user)

    def _equals(self, array: Array) -> bool:
        if not is_float(array.dtype):
            return bool((array == self.wanted).all())
        with np.errstate(all="ignore"):
            if (array == self.wanted.astype(array.dtype)).all():
                return True
            return bool(self.tolerance and (abs(array - self.wanted) <= self.tolerance * abs(self.wanted)).all())


class Guard(Pattern):
    def __init__(self, pattern: Pattern, test: Test, reason: str) -> None:
        self.parts, self.test, self.reason = [pattern], test, reason

    def match(self, found: object, search: Search, user: Node | None) -> Ways:
        fault = search.fault
        for _ in self.parts[0].match(found, search, user):
            # A test may rely on what the pattern inside it asks for, so it is not run once that has been forgiven.
            if found is None or search.fault is not fault or self.test(found):
                yield
            elif search.lenient:
                yield from search.forgive(lambda: f"{describe(found)} is not {self.reason}", user)


class Both(Pattern):
    def __init__(self, *parts: Pattern) -> None:
        self.parts = parts

    def match(self, found: object, search: Search, user: Node | None) -> Ways:
        return match_all([(part, found) for part in self.parts], search, user)


class Shared(Pattern):
    def __init__(self, pattern: Pattern) -> None:
        self.parts = [pattern]

    def match(self, found: object, search: Search, user: Node | None) -> Ways:
        matched = len(search.nodes)
        for _ in self.parts[0].match(found, search, user):
            before = len(search.kept)
            search.kept += search.nodes[matched:]
            yield
            del search.kept[before:]


class Either(Pattern):
    def __init__(self, *parts: Pattern) -> None:
        self.parts = parts

    def match(self, found: object, search: Search, user: Node | None) -> Ways:
        for part in self.parts:
            yield from part.match(found, search, user)

    def root_ops(self) -> set[Op] | None:
        options = [part.root_ops() for part in self.parts]
        return None if None in options else set().union(*filter(None, options))

    def candidates(self, search: Search, fan_out: float) -> list[Value] | None:
        options = [part.candidates(search, fan_out) for part in self.parts]
        return None if None in options else list(dict.fromkeys(value for some in options for value in some or ()))


def match_all(pairs: Sequence[tuple[Pattern, object]], search: Search, user: Node | None) -> Ways:
    """The ways in which each pattern fits what it is paired with. A later failure backtracks into the earlier."""
    if len(pairs) == 1:
        return pairs[0][0].match(pairs[0][1], search, user)
    if not pairs:
        return iter([None])
    (pattern, found), *others = pairs
    return (way for _ in pattern.match(found, search, user) for way in match_all(others, search, user))


def as_pattern(item: object) -> Pattern:
    if isinstance(item, Pattern):
        return item
    if isinstance(item, Value) and item.constant is None:
        raise RuleError(f"a pattern is made of its own parameters and of constants, and {item} is neither")
    return Literal(item.constant if isinstance(item, Value) else item)


def either(*options: object) -> Pattern:
    """Any one of the options, tried in order."""
    return Either(*map(as_pattern, options))


def optional(op: Op, operand: Pattern, *others: object, **attributes: object) -> Pattern:
    """`op(operand, *others)`, or else `operand` alone. Without `attributes`, the op may have any."""
    return either(op(operand, *others, **(attributes or ANY)), operand)


def near(number: ArrayLike, tolerance: float = 1e-6) -> Pattern:
    """A constant or an attribute within a relative `tolerance` of `number`."""
    return Literal(number, tolerance)


def constant(pattern: Pattern) -> Pattern:
    """`pattern`, if it finds a constant. The array is then the value's `.constant`."""
    return pattern.where(lambda value: value.constant is not None, "a constant")


def scalar(pattern: Pattern) -> Pattern:
    """`pattern`, if it finds a constant of one element."""
    return pattern.where(lambda value: value.is_single_constant, "a constant of one element")
