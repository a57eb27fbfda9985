"""Indices are `Dimension`s, so their arithmetic simplifies, and folds away for static sizes.

An index that involves a `Ramp` stands for a whole vector of indices.
"""

from __future__ import annotations

import operator

import numpy as np

from fusewright.codegen.language.code import INDEX, builder
from fusewright.codegen.language.values import (
    Condition,
    Expression,
    apply,
    at_least,
    constant,
    emit,
    no_more_than,
    select,
    vector,
)
from fusewright.ir import Dimension, Polynomial, Shape, Symbol
from fusewright.ir.dimensions import Atom, Call, at_most, bounds, from_terms, minimum, substitute, symbols_of, terms_of

_depth = operator.attrgetter("block.depth")
_THREADS = Symbol("threads", 1, 2**16)
THREADS = _THREADS.dimension
"""The number of threads that this call may use. It is known only at run time."""


class Ramp(Symbol):
    """The indices from `start` on, one in each of `lanes` lanes, of which the first `count` are in use.

    `aligned` promises that `start` is a multiple of `lanes`.
    """

    def __init__(self, start: Dimension, lanes: int, count: Dimension, limit: Dimension | None, aligned: bool) -> None:
        super().__init__("lanes", limit=limit)
        self.start, self.lanes, self.count, self.aligned = start, lanes, count, aligned

    def in_use(self) -> Condition:
        """Which lanes are in use."""
        return self.count == self.lanes or constant(tuple(range(self.lanes)), np.int32, self.lanes) < self.count


def ramp(
    start: Dimension, lanes: int, count: Dimension | None = None, limit: Dimension | None = None, aligned: bool = True
) -> Dimension:
    """A vector of indices, all of which that are in use lie below `limit`."""
    if lanes == 1 or count == 1:
        return let(start, limit)
    symbol = Ramp(start, lanes, lanes if count is None else count, limit, aligned)
    builder().bound[symbol] = first_lane(start)
    return symbol.dimension


def let(value: Dimension | Expression, limit: Dimension | None = None, low: int = 0) -> Dimension:
    """A new symbol for a scalar index, which keeps later arithmetic small. `limit` is a promised exclusive bound."""
    if isinstance(value, int):
        return value
    if limit == 1:
        return 0
    if isinstance(value, Polynomial) and limit is None:
        symbol = Symbol("index", *bounds(value))
    else:
        symbol = Symbol("index", low, 2**62, limit)
    builder().bound[symbol] = first_lane(value) if isinstance(value, Polynomial) else value
    return symbol.dimension


def ramp_in(*indices: Dimension) -> Ramp | None:
    for item in indices:
        for symbol in symbols_of(item):
            if isinstance(symbol, Ramp):
                return symbol
    return None


def lane_stride(offset: Dimension, lanes: Ramp) -> Dimension | None:
    """How much `offset` grows from lane to lane, or None if that varies."""
    stride: Dimension = 0
    for monomial, coefficient in terms_of(offset).items():
        if monomial.count(lanes) > 1 or not all(atom is lanes or _is_uniform(atom, lanes) for atom in monomial):
            return None
        if lanes in monomial:
            stride += from_terms({tuple(atom for atom in monomial if atom is not lanes): coefficient})
    return stride


def _is_uniform(atom: Atom, lanes: Ramp) -> bool:
    if lanes not in atom.symbols:
        return True
    assert isinstance(atom, Call)
    strides = [lane_stride(part, lanes) if isinstance(part, Polynomial) else 0 for part in atom.arguments]
    if atom.function == "floor_divide" and strides == [1, 0] and lanes.aligned:
        return all(is_multiple(part, lanes.lanes) for part in (atom.arguments[0] - lanes.dimension, atom.arguments[1]))
    return not any(stride != 0 for stride in strides)


def is_multiple(size: Dimension, factor: int) -> bool:
    return all(coefficient % factor == 0 for coefficient in terms_of(size).values())


def each_lane(offset: Dimension, lanes: Ramp) -> list[Dimension]:
    """`offset` in each lane. Lanes that are not in use repeat the last that is."""
    steps = [minimum(lane, lanes.count - 1) if lane else 0 for lane in range(lanes.lanes)]
    if lanes.count == lanes.lanes:
        steps = list(range(lanes.lanes))
    if (stride := lane_stride(offset, lanes)) is not None:
        return [offset + step * stride for step in steps]
    return [substitute(offset, {lanes: let(lanes.start + step, lanes.limit)}) for step in steps]


def each_position(position: Dimension, lanes: Ramp) -> list[Dimension]:
    """Like `each_lane`, but as scalar indices that involve no ramp."""
    first: dict[Symbol, Dimension] = {lanes: let(lanes.start, lanes.limit)}
    return [substitute(item, first) for item in each_lane(position, lanes)]


def index(size: Dimension) -> Expression:
    """The int64 value of an index: a vector if it varies across lanes."""
    lanes = ramp_in(size)
    if lanes is None or (stride := lane_stride(size, lanes)) == 0:
        return first_lane(size)
    if stride is None:
        return vector([first_lane(item) for item in each_lane(size, lanes)])
    return first_lane(size) + constant(tuple(range(lanes.lanes)), INDEX, lanes.lanes) * stride


def summands(size: Dimension) -> list[Expression]:
    """The terms of `size` in the first lane, outermost first, so that partial sums can leave inner loops."""
    terms = []
    for monomial, coefficient in size.ordered_terms if isinstance(size, Polynomial) else ():
        if monomial:
            factors = sorted(map(_atom, monomial), key=_depth)
            term = factors[0] if coefficient == 1 else factors[0] * coefficient
            for factor in factors[1:]:
                term = term * factor
            terms.append(term)
    fixed = terms_of(size).get((), 0)
    return sorted(terms, key=_depth) + ([constant(fixed)] if fixed else [])


def first_lane(size: Dimension) -> Expression:
    total, *terms = summands(size) or [constant(0)]
    for term in terms:
        total = total + term
    return total


def _atom(atom: Atom) -> Expression:
    if atom is _THREADS:
        return emit("threads", INDEX)
    bound = builder().bound
    if isinstance(atom, Call) and not (atom in bound and bound[atom].block.open):
        bound[atom] = _call(atom)
    return bound[atom]


def _call(atom: Call) -> Expression:
    if atom.function == "scaled":
        return apply("floor", first_lane(atom.arguments[0]).to(np.float64) * atom.arguments[1]).to(INDEX)
    result, *others = map(first_lane, atom.arguments)
    if atom.function == "floor_divide":
        return _floor_divide(result, others[0], *atom.arguments)
    for other in others:
        if atom.function == "broadcast":
            result = select(result.equals(1), other, result)
        else:
            result = (no_more_than if atom.function == "minimum" else at_least)(result, other)
    return result


def _floor_divide(numerator: Expression, divisor: Expression, top: Dimension, bottom: Dimension) -> Expression:
    if isinstance(bottom, int) and bottom & (bottom - 1) == 0:
        return numerator >> (bottom.bit_length() - 1)
    if bounds(bottom)[0] < 0:
        numerator, divisor = select(divisor < 0, -numerator, numerator), select(divisor < 0, -divisor, divisor)
    divisor = divisor if isinstance(bottom, int) else at_least(divisor, 1)
    if min(bounds(top)[0], bounds(bottom)[0]) >= 0:
        return (numerator.to(np.uint64) / divisor.to(np.uint64)).to(INDEX)
    sign = numerator >> 63  # Complementing a negative numerator and its quotient rounds downwards.
    return ((numerator ^ sign).to(np.uint64) / divisor.to(np.uint64)).to(INDEX) ^ sign


def below(small: Dimension, large: Dimension) -> Condition:
    """`small < large` in the first lane: a bool if that can be proved, else an expression."""
    if at_most(small + 1, large) or at_most(large, small):
        return at_most(small + 1, large)
    return first_lane(small) < first_lane(large)


def same(first: Dimension, second: Dimension) -> Condition:
    if first == second or at_most(first + 1, second) or at_most(second + 1, first):
        return first == second
    return first_lane(first).equals(first_lane(second))


def all_of(*conditions: Condition) -> Condition:
    """The conjunction of bools and expressions."""
    result: Condition = not any(condition is False for condition in conditions)
    for condition in conditions:
        if result is not False and condition is not True:
            result = condition if result is True else result & condition
    return result


def flatten(indices: Shape, shape: Shape) -> Dimension:
    """The row-major offset of an element."""
    offset: Dimension = 0
    for position, size in zip(indices, shape, strict=True):
        offset = offset * size + position
    return offset


def unflatten(offset: Dimension, shape: Shape) -> Shape:
    """The element at a row-major offset."""
    indices: list[Dimension] = []
    outermost = next((axis for axis, size in enumerate(shape) if size != 1), len(shape))
    for size in reversed(shape[outermost + 1 :]):
        outer = offset if size == 1 else offset // size
        indices.append(offset - outer * size)
        offset = outer
    return (*[0] * outermost, offset, *reversed(indices))[: len(shape)]
