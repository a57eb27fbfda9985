"""Sizes as canonical polynomials, so that equal sizes compare equal without a solver.

A `Dimension` is a plain `int` or a `Polynomial` over atoms. An atom is a `Symbol` or a `Call` of one
of a few functions. Kernels use the same algebra for their index arithmetic.
"""

from __future__ import annotations

import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, reduce
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from fusewright.errors import GraphError

LARGEST_SIZE = 2**31 - 1
"""The longest axis that an input may have."""

_serials = itertools.count()
_interned: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()


class Atom:
    """A factor of a polynomial. Atoms are compared by identity, and lie between `low` and `high`."""

    symbols: frozenset[Symbol]

    def __init__(self, low: int, high: int) -> None:
        self.serial = next(_serials)
        self.low, self.high = low, high

    @property
    def dimension(self) -> Polynomial:
        return Polynomial({(self,): 1})


class Symbol(Atom):
    """An unknown integer.

    `named` tells a name that the user chose from one that we made up. `limit` is an exclusive upper
    bound, which loop indices have. A symbol that depends on data has a `source`: the scalar value that
    holds it, or the value in whose shape it first appears.
    """

    def __init__(self, name: str, low: int = 0, high: int = LARGEST_SIZE, limit: Dimension | None = None) -> None:
        super().__init__(low, high if limit is None else max(bounds(limit)[1] - 1, 0))
        self.name, self.limit = name, limit
        self.named = False
        self.source: Any = None
        self.symbols = frozenset([self])

    def __repr__(self) -> str:
        return self.name if self.named else f"{self.name}#{self.serial}"

    def __reduce__(self) -> tuple[object, ...]:
        return (_named, (self.name,)) if self.named else (Symbol, (self.name, self.low, self.high))


class Call(Atom):
    """One of `FUNCTIONS`, applied to arguments for which it does not simplify."""

    def __init__(self, function: str, arguments: tuple[Any, ...], low: int, high: int) -> None:
        super().__init__(low, high)
        self.function, self.arguments = function, arguments
        self.symbols = frozenset().union(*map(symbols_of, arguments))

    def __reduce__(self) -> tuple[object, ...]:
        return _interned_call, (self.function, self.arguments, self.low, self.high)

    def __repr__(self) -> str:
        if self.function == "floor_divide":
            return "({} // {})".format(*(f"({part})" if " " in str(part) else part for part in self.arguments))
        return f"{self.function}({', '.join(map(str, self.arguments))})"


Monomial: TypeAlias = tuple[Atom, ...]
_serial = operator.attrgetter("serial")


class Polynomial:
    """A sum of products of atoms. `==` means provably equal, and `!=` only that no proof was found."""

    __array_priority__ = -1.0

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset().union(*[atom.symbols for monomial in self.terms for atom in monomial])

    @cached_property
    def ordered_terms(self) -> list[tuple[Monomial, int]]:
        """The terms, oldest atoms first, which puts outer loop indices before inner ones."""
        if len(self.terms) == 1:
            return list(self.terms.items())
        return sorted(self.terms.items(), key=lambda term: [atom.serial for atom in reversed(term[0])] or [math.inf])

    @cached_property
    def _hash(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        return _restored, (list(self.terms.items()),)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.terms == other.terms

    def __add__(self, other: Dimension) -> Dimension:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        if not other:
            return self
        terms = dict(self.terms)
        for monomial, coefficient in terms_of(other).items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
        return from_terms(terms)

    def __mul__(self, other: Dimension) -> Dimension:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        if type(other) is int and other:
            return self if other == 1 else Polynomial({term: factor * other for term, factor in self.terms.items()})
        terms: dict[Monomial, int] = {}
        for right, factor in terms_of(other).items():
            for left, coefficient in self.terms.items():
                monomial = tuple(sorted(left + right, key=_serial)) if left and right else left + right
                terms[monomial] = terms.get(monomial, 0) + coefficient * factor
        return from_terms(terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dimension:
        return self * -1

    def __sub__(self, other: Dimension) -> Dimension:
        return self + -other if isinstance(other, _OPERANDS) else NotImplemented

    def __rsub__(self, other: int) -> Dimension:
        return -self + other

    def __floordiv__(self, other: Dimension) -> Dimension:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: int) -> Dimension:
        return floor_divide(other, self)

    def __mod__(self, other: Dimension) -> Dimension:
        return self - self // other * other

    def __rmod__(self, other: int) -> Dimension:
        return other - other // self * self

    def __repr__(self) -> str:
        parts = []
        for monomial, coefficient in self.ordered_terms:
            factors = [str(abs(coefficient))] * (abs(coefficient) != 1 or not monomial) + list(map(repr, monomial))
            parts.append(("- " if coefficient < 0 else "+ ") + "*".join(factors))
        return " ".join(parts).removeprefix("+ ")


Dimension: TypeAlias = int | Polynomial
Shape: TypeAlias = tuple[Dimension, ...]
IntOrDimension = TypeVar("IntOrDimension", int, Dimension)
_OPERANDS = (int, Polynomial, np.integer)


def terms_of(size: Dimension) -> dict[Monomial, int]:
    return size.terms if isinstance(size, Polynomial) else {(): int(size)} if size else {}


def from_terms(terms: dict[Monomial, int]) -> Dimension:
    if 0 in terms.values():
        terms = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    return Polynomial(terms) if any(terms) else terms.get((), 0)


def _restored(terms: list[tuple[Monomial, int]]) -> Polynomial:
    """Unpickled atoms have new serials, and so a new order."""
    return Polynomial({tuple(sorted(monomial, key=_serial)): coefficient for monomial, coefficient in terms})


def _named(name: str) -> Symbol:
    atom = _interned.setdefault(name, Symbol(name))
    atom.named = True
    return atom


def symbol(name: str) -> Polynomial:
    """The size called `name`. Equal names are equal sizes."""
    return _named(name).dimension


def unknown(hint: str = "size") -> Polynomial:
    """A size that equals no other."""
    return Symbol(hint).dimension


def as_atom(size: Dimension) -> Atom | None:
    if isinstance(size, Polynomial) and len(size.terms) == 1:
        ((monomial, coefficient),) = size.terms.items()
        if coefficient == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def as_symbol(size: Dimension) -> Symbol | None:
    atom = as_atom(size)
    return atom if isinstance(atom, Symbol) else None


def symbols_of(size: object) -> frozenset[Symbol]:
    return size.symbols if isinstance(size, Polynomial) else frozenset()


def product(sizes: Iterable[Dimension]) -> Dimension:
    return reduce(operator.mul, sizes, 1)


def bounds(size: Dimension) -> tuple[int, int]:
    """The least and greatest value that `size` can have, by interval arithmetic."""
    low = high = 0
    for monomial, coefficient in terms_of(size).items():
        least = greatest = coefficient
        for atom in monomial:
            corners = (least * atom.low, least * atom.high, greatest * atom.low, greatest * atom.high)
            least, greatest = min(corners), max(corners)
        low, high = low + least, high + greatest
    return low, high


def at_most(small: Dimension, large: Dimension, effort: int = 6) -> bool:
    """Whether `small <= large` can be proved."""
    slack = large - small
    if type(slack) is int:
        return slack >= 0
    if bounds(slack)[0] >= 0:
        return True
    if not isinstance(slack, Polynomial) or not effort:
        return False
    # Replace the newest atom that has a symbolic bound by that bound, which can only shrink the slack.
    for monomial, coefficient in reversed(slack.ordered_terms):
        for position, atom in reversed(list(enumerate(monomial))):
            others = monomial[:position] + monomial[position + 1 :]
            candidates = _upper_bounds(atom) if coefficient < 0 else _lower_bounds(atom)
            if candidates and all(other.low >= 0 for other in others):
                factor = from_terms({others: coefficient})
                return any(at_most(factor * (atom.dimension - bound), slack, effort - 1) for bound in candidates)
    return False


def _upper_bounds(atom: Atom) -> tuple[Dimension, ...]:
    if isinstance(atom, Symbol):
        return () if atom.limit is None else (atom.limit - 1,)
    assert isinstance(atom, Call)
    return atom.arguments if atom.function == "minimum" else ()


def _lower_bounds(atom: Atom) -> tuple[Dimension, ...]:
    return atom.arguments if isinstance(atom, Call) and atom.function == "maximum" else ()


def _interned_call(function: str, arguments: tuple[Any, ...], low: int, high: int) -> Call:
    key = (function, arguments if function in ("floor_divide", "scaled") else frozenset(arguments))
    return _interned.get(key) or _interned.setdefault(key, Call(function, arguments, low, high))


def _call(function: str, arguments: tuple[Any, ...], low: int, high: int) -> Dimension:
    return low if low == high else _interned_call(function, arguments, low, high).dimension


def _divide_terms(numerator: Dimension, divisor: Dimension) -> tuple[Dimension, Dimension]:
    """Split `numerator` into `quotient * divisor + rest`, moving whole terms only."""
    lead, scale = max(terms_of(divisor).items(), key=lambda term: (len(term[0]), [atom.serial for atom in term[0]]))
    quotient: dict[Monomial, int] = {}
    for monomial, coefficient in terms_of(numerator).items():
        if coefficient % scale == 0 and all(monomial.count(atom) >= lead.count(atom) for atom in lead):
            remaining = list(monomial)
            for atom in lead:
                remaining.remove(atom)
            quotient[tuple(remaining)] = coefficient // scale
    exact_part = from_terms(quotient)
    return exact_part, numerator - exact_part * divisor


def floor_divide(numerator: Dimension, divisor: Dimension) -> Dimension:
    """Python's `//`. Where a symbolic divisor turns out to be zero, the result means nothing."""
    if not isinstance(divisor, Polynomial):
        if divisor == 0 or not isinstance(numerator, Polynomial):
            return 0 if divisor == 0 else numerator // int(divisor)
        return _divide_by_integer(numerator, int(divisor)) if divisor > 0 else floor_divide(-numerator, -divisor)
    exact_part, rest = _divide_terms(numerator, divisor)
    if rest == 0 or (at_most(0, rest) and at_most(rest + 1, divisor)):
        return exact_part
    if len(divisor.terms) > 1:
        exact_part, rest = 0, numerator
    low, high = bounds(rest)
    largest = max(-low, high)
    return exact_part + _call(
        "floor_divide", (rest, divisor), 0 if low >= 0 <= bounds(divisor)[0] else -largest, largest
    )


def _divide_by_integer(numerator: Polynomial, divisor: int) -> Dimension:
    exact_part, rest = _divide_terms(numerator, divisor)
    carried = terms_of(rest).get((), 0) // divisor
    exact_part, rest = exact_part + carried, rest - carried * divisor
    if not isinstance(rest, Polynomial):
        return exact_part
    for factor in sorted({math.gcd(coefficient, divisor) for coefficient in rest.terms.values()} - {1}, reverse=True):
        coarse, fine = _divide_terms(rest, factor)
        carried = terms_of(fine).get((), 0) // factor
        coarse, fine = coarse + carried, fine - carried * factor
        if bounds(fine)[0] >= 0 and bounds(fine)[1] < factor:
            return exact_part + floor_divide(coarse, divisor // factor)
    offset = rest.terms.get((), 0)
    inner = as_atom(rest - offset)
    if isinstance(inner, Call) and inner.function == "floor_divide" and isinstance(inner.arguments[1], int):
        return exact_part + floor_divide(inner.arguments[0] + offset * inner.arguments[1], inner.arguments[1] * divisor)
    low, high = bounds(rest)
    return exact_part + _call("floor_divide", (rest, divisor), low // divisor, high // divisor)


def ceil_divide(numerator: IntOrDimension, divisor: IntOrDimension) -> IntOrDimension:
    return cast(IntOrDimension, floor_divide(numerator + divisor - 1, divisor))


def round_up(size: IntOrDimension, multiple: IntOrDimension) -> IntOrDimension:
    return ceil_divide(size, multiple) * multiple


def minimum(first: Dimension, second: Dimension) -> Dimension:
    if (is_ordered := at_most(first, second)) or at_most(second, first):
        return first if is_ordered else second
    low, high = map(min, bounds(first), bounds(second))
    return _call("minimum", (first, second), low, high)


def maximum(first: Dimension, second: Dimension) -> Dimension:
    if (is_ordered := at_most(first, second)) or at_most(second, first):
        return second if is_ordered else first
    low, high = map(max, bounds(first), bounds(second))
    return _call("maximum", (first, second), low, high)


def scaled(size: Dimension, scale: float) -> Dimension:
    """`floor(size * scale)`, computed in float64."""
    if not isinstance(size, Polynomial):
        return math.floor(size * scale)
    numerator, denominator = float(scale).as_integer_ratio()
    if denominator <= 2**10:
        return size * numerator // denominator
    low, high = sorted(math.floor(bound * scale) for bound in bounds(size))
    return _call("scaled", (size, scale), low, high)


def broadcast(*sizes: Dimension) -> Dimension:
    """The first size that is not 1. Whether the others stretch to it is a separate `Requirement`."""
    distinct: dict[Dimension, None] = {}
    for size in sizes:
        atom = as_atom(size)
        nested = atom.arguments if isinstance(atom, Call) and atom.function == "broadcast" else (size,)
        distinct.update(dict.fromkeys(part for part in nested if part != 1))
    for size in distinct:
        if not isinstance(size, Polynomial):
            return size
    for size in distinct:
        alone = as_symbol(size)
        if len(distinct) == 1 or (alone and all(substitute(other, {alone: 1}) == 1 for other in distinct)):
            return size
    if not distinct:
        return 1
    return _call("broadcast", tuple(distinct), 0, max(bounds(size)[1] for size in distinct))


FUNCTIONS: dict[str, Callable[..., Dimension]] = {
    function.__name__: function for function in (floor_divide, minimum, maximum, scaled, broadcast)
}


def substitute(size: Any, values: Mapping[Symbol, Dimension], memo: dict[Atom, Dimension] | None = None) -> Any:
    """`size` with symbols replaced. Anything that is not a polynomial comes back unchanged."""
    if not isinstance(size, Polynomial) or not any(unknown in values for unknown in size.symbols):
        return size
    known = {} if memo is None else memo

    def value_of(atom: Atom) -> Dimension:
        if isinstance(atom, Symbol):
            return values.get(atom, atom.dimension)
        assert isinstance(atom, Call)
        if atom not in known:
            known[atom] = FUNCTIONS[atom.function](*(substitute(part, values, known) for part in atom.arguments))
        return known[atom]

    return sum(coefficient * product(map(value_of, monomial)) for monomial, coefficient in size.terms.items())


def as_dimension(size: object) -> Dimension:
    """What users write for a size: an integer, a name, or None for an unknown."""
    if isinstance(size, str):
        return symbol(size)
    if size is None:
        return unknown()
    if not isinstance(size, _OPERANDS):
        raise GraphError(f"a size must be an integer, a name or None, not {size!r}")
    return size if isinstance(size, Polynomial) else int(size)
