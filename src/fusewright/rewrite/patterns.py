"""Patterns stand in for values: calling an op on one gives the pattern for that op's result."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fusewright.errors import GraphError
from fusewright.ir import Node, Op, Placeholder, TensorType, Value, is_float
from fusewright.ir.attributes import attribute_key
from fusewright.ir.op import _frozen
from fusewright.rewrite.equivalence import seen_as
from fusewright.rewrite.search import RuleError, Search, Ways

OTHER_ATTRIBUTES = "**"


class Pattern(Placeholder):
    """Describes a value, or an attribute. Used twice, a pattern stands for the same thing both times."""

    parts: Sequence[Pattern] = ()

    def apply(self, op: Op, inputs: tuple[Any, ...], attributes: dict[str, Any]) -> Pattern:
        return Call(op, inputs, attributes)

    def where(self, test: Callable[[Any], Any] | None = None, reason: str = "", **properties: Any) -> Pattern:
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

    def match(self, found: Any, search: Search, user: Node | None) -> Ways:
        """The ways in which `found`, an input or attribute of `user`, fits."""
        raise NotImplementedError

    def root_ops(self) -> set[Op] | None:
        """The ops that may give a matching value, or None for any."""
        return self.parts[0].root_ops() if self.parts else None

    def candidates(self, search: Search, fan_out: float) -> list[Value] | None:
        """Values that may match, reached from what is bound through values of at most `fan_out` users."""
        return next((found for part in self.parts if (found := part.candidates(search, fan_out)) is not None), None)


def _has(name: str, wanted: Any) -> Callable[[Any], bool]:
    tests: dict[str, Callable[[Value], bool]] = {
        "dtype": lambda value: value.dtype == wanted,
        "rank": lambda value: value.rank == wanted,
        "size": lambda value: value.size == wanted,
        "shape": lambda value: (
            value.rank == len(wanted)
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

    def match(self, found: Any, search: Search, user: Node | None) -> Ways:
        if self not in search.bound:
            return search.bind(self, found)
        before = search.bound[self]
        if before is found or attribute_key(before) == attribute_key(found):
            return iter([None])
        return search.forgive(lambda: f"{self.name} would be both {before} and {found}", user)

    def candidates(self, search: Search, fan_out: float) -> list[Value] | None:
        return [found] if isinstance(found := search.bound.get(self), Value) else None

    def __iter__(self) -> Iterator[Spread]:
        yield Spread(self)

    def keys(self) -> list[str]:
        return [OTHER_ATTRIBUTES]

    def __getitem__(self, key: str) -> Variable:
        return self


class Wildcard(Variable):
    def match(self, found: Any, search: Search, user: Node | None) -> Ways:
        yield


ANY: Any = Wildcard("anything", may_be_absent=True)
"""Matches any input or attribute, and binds nothing."""


class Spread(Pattern):
    """The inputs from here on, as one tuple."""

    def __init__(self, variable: Variable) -> None:
        self.variable = variable


class Literal(Pattern):
    """A constant or an attribute with this content. A number also matches a tensor of one element."""

    def __init__(self, wanted: Any, tolerance: float = 0.0) -> None:
        self.wanted, self.tolerance = np.asarray(wanted), tolerance

    def match(self, found: Any, search: Search, user: Node | None) -> Ways:
        array = found.constant if isinstance(found, Value) else np.asarray(found)
        if array is None or (array.shape != self.wanted.shape if self.wanted.ndim else array.size != 1):
            return search.forgive(lambda: f"{found} is not the constant {self.wanted}", user, wrong_op=True)
        if self._equals(array):
            return iter([None])
        return search.forgive(lambda: f"the constant is {array}, not {self.wanted}", user)

    def _equals(self, array: Any) -> bool:
        if not is_float(array.dtype):
            return bool((array == self.wanted).all())
        with np.errstate(all="ignore"):
            if (array == self.wanted.astype(array.dtype)).all():
                return True
            return bool(self.tolerance and (abs(array - self.wanted) <= self.tolerance * abs(self.wanted)).all())


class Guard(Pattern):
    def __init__(self, pattern: Pattern, test: Callable[[Any], Any], reason: str) -> None:
        self.parts, self.test, self.reason = [pattern], test, reason

    def match(self, found: Any, search: Search, user: Node | None) -> Ways:
        for _ in self.parts[0].match(found, search, user):
            if found is None or search.wrong_op or self.test(found):
                yield
            elif search.lenient:
                yield from search.forgive(lambda: f"{found} is not {self.reason}", user)


class Both(Pattern):
    def __init__(self, *parts: Pattern) -> None:
        self.parts = parts

    def match(self, found: Any, search: Search, user: Node | None) -> Ways:
        return _match_all([(part, found) for part in self.parts], search, user)


class Shared(Pattern):
    def __init__(self, pattern: Pattern) -> None:
        self.parts = [pattern]

    def match(self, found: Any, search: Search, user: Node | None) -> Ways:
        matched, kept = len(search.nodes), len(search.kept)
        for _ in self.parts[0].match(found, search, user):
            before = len(search.kept)
            search.kept += search.nodes[matched:]
            yield
            del search.kept[before:]
        del search.kept[kept:]


class Either(Pattern):
    def __init__(self, *parts: Pattern) -> None:
        self.parts = parts

    def match(self, found: Any, search: Search, user: Node | None) -> Ways:
        for part in self.parts:
            yield from part.match(found, search, user)

    def root_ops(self) -> set[Op] | None:
        options = [part.root_ops() for part in self.parts]
        return None if None in options else set().union(*filter(None, options))

    def candidates(self, search: Search, fan_out: float) -> list[Value] | None:
        options = [part.candidates(search, fan_out) for part in self.parts]
        return None if None in options else list(dict.fromkeys(value for some in options for value in some or ()))


class Call(Pattern):
    """The first result of an op. `call[1]` is the second."""

    __iter__ = None

    def __init__(self, op: Op, inputs: Sequence[Any], attributes: dict[str, Any]) -> None:
        self.op, self.index, self.first = op, 0, self
        spread = [item for item in inputs if isinstance(item, Spread)]
        self.further_inputs = spread[0].variable if spread else None
        self.inputs = [as_pattern(item) for item in (inputs[: inputs.index(spread[0])] if spread else inputs)]
        self.parts = [item for item in self.inputs if item is not None]
        self.other_attributes = attributes.pop(OTHER_ATTRIBUTES, None)
        self.open = {name: item for name, item in attributes.items() if isinstance(item, Pattern)}
        unmentioned = op.defaults if self.other_attributes is None else {}
        self.fixed = {name: _frozen(item) for name, item in (unmentioned | attributes).items() if name not in self.open}
        for name, item in (self.open | self.fixed).items():
            if name not in op.defaults:
                raise RuleError(f"{op.name} has no attribute {name!r}")
            if item is inspect.Parameter.empty:
                raise RuleError(f"a pattern for {op.name} must mention {name!r}; {name}=ANY accepts any")

    def __getitem__(self, index: int) -> Call:
        other = object.__new__(Call)
        vars(other).update(vars(self), index=index)
        return other

    def root_ops(self) -> set[Op]:
        return {self.op}

    def match(self, found: Any, search: Search, user: Node | None) -> Ways:
        node = found.node if isinstance(found, Value) and found.index == self.index else None
        if self.first in search.bound:
            if search.bound[self.first] is node:
                yield
            return
        seen = node if node is None or node.op is self.op else seen_as(node, self.op)
        if node is None or seen is None:
            if search.lenient:
                yield from search.forgive(lambda: f"{found} does not come from {self.op.name}", user, wrong_op=True)
            return
        search.bound[self.first] = node
        search.nodes.append(node)
        for _ in self._match_attributes(seen, search, node) if seen.attributes else [None]:
            yield from self._match_inputs(seen.inputs, search, node)
            for order in self.op.operand_orders:
                if len(order) == len(seen.inputs):
                    reordered = tuple(seen.inputs[position] for position in order)
                    if reordered != seen.inputs:
                        yield from self._match_inputs(reordered, search, node)
        search.nodes.pop()
        del search.bound[self.first]

    def _match_attributes(self, seen: Node, search: Search, node: Node) -> Ways:
        actual, wanted = seen.attributes, self.fixed
        if wanted and self.op.normaliser:
            try:
                wanted = wanted | self.op.normaliser(*seen.inputs, **{**actual, **wanted})
            except GraphError:
                return
        pairs = [(pattern, actual[name]) for name, pattern in self.open.items()]
        if self.other_attributes is not None:
            others = {name: item for name, item in actual.items() if name not in self.open and name not in self.fixed}
            pairs.append((self.other_attributes, others))
        wrong = [name for name in self.fixed if not _same_attribute(wanted[name], actual[name])]

        def reason() -> str:
            return " and ".join(f"{name} is {actual[name]!r}, not {wanted[name]!r}" for name in wrong)

        for _ in search.forgive(reason, node) if wrong else [None]:
            yield from _match_all(pairs, search, node)

    def _match_inputs(self, inputs: tuple[Any, ...], search: Search, node: Node) -> Ways:
        count = len(self.inputs)
        if len(inputs) < count or (len(inputs) > count and self.further_inputs is None):
            return iter(())
        pairs: list[tuple[Pattern, Any]] = []
        fault = ""
        for pattern, value in zip(self.inputs, inputs, strict=False):
            if pattern is None:
                fault = fault if value is None else f"the pattern has no place for the input {value}"
            elif value is None and not _may_be_absent(pattern):
                fault = "an input that the pattern needs is absent"
            elif type(pattern) is Literal and self.op.elementwise and _adds_axes(value, inputs):
                fault = f"the constant {value} adds axes to the result"
            else:
                pairs.append((pattern, value))
        if self.further_inputs is not None:
            pairs.append((self.further_inputs, inputs[count:]))
        if fault:
            return (way for _ in search.forgive(lambda: fault, node) for way in _match_all(pairs, search, node))
        return _match_all(pairs, search, node)

    def candidates(self, search: Search, fan_out: float) -> list[Value] | None:
        if self.first in search.bound:
            return list(search.bound[self.first].outputs[self.index :][:1])
        for part in self.parts:
            operands = part.candidates(search, fan_out)
            if operands is None:
                continue
            groups = [search.graph.users.get(value, ()) for value in operands]
            if all(len(group) <= fan_out for group in groups):
                users = dict.fromkeys(user for group in groups for user in group if seen_as(user, self.op))
                return [user.outputs[self.index] for user in users if self.index < len(user.outputs)]
        return None


def _match_all(pairs: Sequence[tuple[Pattern, Any]], search: Search, user: Node | None) -> Ways:
    if len(pairs) == 1:
        return pairs[0][0].match(pairs[0][1], search, user)
    if not pairs:
        return iter([None])
    (pattern, found), *others = pairs
    return (way for _ in pattern.match(found, search, user) for way in _match_all(others, search, user))


def _may_be_absent(pattern: Pattern) -> bool:
    if isinstance(pattern, Variable):
        return pattern.may_be_absent
    return not isinstance(pattern, Call) and any(map(_may_be_absent, pattern.parts))


def _adds_axes(operand: Value, inputs: Sequence[Value | None]) -> bool:
    return operand.rank > 0 and all(other.rank < operand.rank for other in inputs if other and other is not operand)


def _same_attribute(wanted: Any, actual: Any) -> bool:
    if isinstance(wanted, np.ndarray) or isinstance(actual, np.ndarray):
        return np.array_equal(wanted, actual)
    # Model files hold float attributes in single precision.
    return wanted == actual or (isinstance(wanted, float) and float(np.float32(wanted)) == actual)


def as_pattern(item: Any) -> Any:
    if item is None or isinstance(item, Pattern):
        return item
    if isinstance(item, Value) and item.constant is None:
        raise RuleError(f"a pattern is made of its own parameters and of constants, and {item} is neither")
    return Literal(item.constant if isinstance(item, Value) else item)


def either(*options: Any) -> Pattern:
    """Any one of the options, tried in order."""
    return Either(*map(as_pattern, options))


def optional(op: Op, operand: Pattern, *others: Any, **attributes: Any) -> Pattern:
    """`op(operand, *others)`, or else `operand` alone. Without `attributes`, the op may have any."""
    return either(op(operand, *others, **(attributes or ANY)), operand)


def near(number: Any, tolerance: float = 1e-6) -> Pattern:
    """A constant or an attribute within a relative `tolerance` of `number`."""
    return Literal(number, tolerance)


def constant(pattern: Pattern) -> Pattern:
    """`pattern`, if it finds a constant. The array is then the value's `.constant`."""
    return pattern.where(lambda value: value.constant is not None, "a constant")


def scalar(pattern: Pattern) -> Pattern:
    """`pattern`, if it finds a constant of one element."""
    return pattern.where(lambda value: value.constant is not None and value.size == 1, "a constant of one element")
