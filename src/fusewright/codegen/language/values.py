"""Scalars and vectors in registers. A scalar beside a vector is repeated in every lane."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fusewright.codegen.language.code import BOOL, INDEX, POINTER, VOID, Effect, Instruction, builder
from fusewright.ir import DType, Polynomial


def _binary(
    opcode: str, swapped: bool = False, dtype: DType | None = None
) -> Callable[[Expression, Operand], Expression]:
    return lambda *operands: apply(opcode, *(operands[::-1] if swapped else operands), dtype=dtype)


class Expression(Instruction):
    """An instruction with Python's operators. On integers `/` and `%` truncate, and need an always safe divisor."""

    __slots__ = ()
    __array_ufunc__ = None

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", True)
    __mod__ = _binary("remainder")
    __and__ = __rand__ = _binary("and")
    __or__ = __ror__ = _binary("or")
    __xor__ = _binary("xor")
    __lshift__, __rlshift__, __rshift__ = _binary("shift_left"), _binary("shift_left", True), _binary("shift_right")
    __lt__, __gt__ = _binary("less", dtype=BOOL), _binary("less", True, BOOL)
    __le__, __ge__ = _binary("less_equal", dtype=BOOL), _binary("less_equal", True, BOOL)
    equals, differs = _binary("equal", dtype=BOOL), _binary("not_equal", dtype=BOOL)

    def __neg__(self) -> Expression:
        return apply("negate", self) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Expression:
        return self ^ (True if self.dtype == BOOL else -1)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no value while tracing; use `when` or `select`")

    def to(self, dtype: DTypeLike) -> Expression:
        """Converted as by C. A float must fit the integer that it becomes."""
        dtype = np.dtype(dtype)
        if dtype == self.dtype:
            return self
        return self.differs(0) if dtype == BOOL else emit("convert", dtype, self.lanes, [self])

    def bits_as(self, dtype: DTypeLike) -> Expression:
        """The same bits. The number of lanes changes if the width does."""
        dtype = np.dtype(dtype)
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self if dtype == self.dtype else emit("bitcast", dtype, lanes, [self])

    def lane(self, position: Operand) -> Expression:
        return self if self.lanes == 1 else emit("extract", self.dtype, 1, [self, lift(position)])


Condition: TypeAlias = bool | Expression
"""A bool is known while tracing, and an expression only at run time."""
Operand: TypeAlias = Expression | Polynomial | float | np.number | tuple[float, ...]
"""What `lift` makes an expression of. A tuple has a number for each lane."""


def emit(
    opcode: str,
    dtype: DType = VOID,
    lanes: int = 1,
    operands: Sequence[Instruction] = (),
    detail: Hashable = None,
    effect: Effect = Effect.NONE,
) -> Expression:
    return builder().add(Expression(opcode, dtype, lanes, operands, detail), effect)


def constant(value: ArrayLike, dtype: DTypeLike = INDEX, lanes: int = 1) -> Expression:
    """A number in every lane, or a tuple of one for each."""
    dtype = np.dtype(dtype)
    if dtype == POINTER or (dtype == INDEX and type(value) is int):
        exact = value
    else:
        converted = np.asarray(value).astype(dtype).tolist()
        exact = tuple(converted) if isinstance(converted, list) else converted
    return builder().intern((dtype, lanes, repr(exact)), Expression("constant", dtype, lanes, (), exact))


def lift(item: Operand, dtype: DType = INDEX, lanes: int = 1) -> Expression:
    """An expression with at least `lanes` lanes. `dtype` is for numbers and sizes, which have none."""
    if isinstance(item, Polynomial):
        item = builder().evaluate(item).to(dtype)
    if not isinstance(item, Expression):
        return constant(item, dtype, lanes)
    if item.lanes >= lanes:
        return item
    return (
        constant(item.detail, item.dtype, lanes)
        if item.opcode == "constant"
        else emit("splat", item.dtype, lanes, [item])
    )


def _alike(operands: Sequence[Operand], lanes: int = 1) -> list[Expression]:
    """Tracing spends much of its time here, hence the plain loops."""
    dtype = INDEX
    for item in operands:
        if isinstance(item, Expression):
            dtype = item.dtype
            break
    lifted = []
    for item in operands:
        lifted.append(value := item if isinstance(item, Expression) else lift(item, dtype))
        assert value.dtype == dtype, (dtype, value.dtype)
        if value.lanes > lanes:
            lanes = value.lanes
    return lifted if lanes == 1 else [item if item.lanes == lanes else lift(item, dtype, lanes) for item in lifted]


def apply(opcode: str, *operands: Operand, dtype: DType | None = None, detail: Hashable = None) -> Expression:
    """A lane-by-lane operation on operands of one dtype."""
    lifted = _alike(operands)
    # Float arithmetic is too dear to run in case it is needed.
    effect = Effect.GUARDED if lifted[0].dtype.kind == "f" else Effect.NONE
    return emit(opcode, lifted[0].dtype if dtype is None else dtype, lifted[0].lanes, lifted, detail, effect)


def select(condition: Condition, chosen: Any, otherwise: Any) -> Any:
    if isinstance(condition, bool):
        return chosen if condition else otherwise
    chosen, otherwise = _alike([chosen, otherwise], condition.lanes)
    return emit("select", chosen.dtype, chosen.lanes, [condition, chosen, otherwise])


def multiply_add(a: Operand, b: Operand, addend: Operand) -> Expression:
    """`a * b + addend`, rounded once where the machine can."""
    a, b, addend = _alike([a, b, addend])
    return apply("multiply_add", a, b, addend) if a.dtype.kind == "f" else a * b + addend


def dot_pairs(a: Expression, b: Expression, addend: Expression) -> Expression:
    """Reads each int32 lane of `a` and `b` as two int16, and adds both products to that lane of `addend`."""
    return apply("dot_pairs", a, b, addend)


def dot_quads(a: Expression, b: Expression, addend: Expression) -> Expression:
    """Like `dot_pairs`, with each lane of `a` as four uint8 and each lane of `b` as four int8."""
    return apply("dot_quads", a, b, addend)


def at_least(x: Operand, floor: Operand) -> Expression:
    """The greater. A NaN in `x` survives, and one in `floor` is ignored."""
    x, floor = _alike([x, floor])
    return select(x < floor, floor, x)


def no_more_than(x: Operand, ceiling: Operand) -> Expression:
    """The lesser. A NaN in `x` survives, and one in `ceiling` is ignored."""
    x, ceiling = _alike([x, ceiling])
    return select(ceiling < x, ceiling, x)


def clamp(x: Operand, low: Operand, high: Operand) -> Expression:
    return no_more_than(at_least(x, low), high)


def vector(parts: Sequence[Expression]) -> Expression:
    return parts[0] if len(parts) == 1 else emit("vector", parts[0].dtype, len(parts), parts)


def shuffle(x: Expression, lanes: Sequence[int], other: Expression | None = None) -> Expression:
    """The given lanes of `x` followed by `other`."""
    if other is None and 1 in (len(lanes), x.lanes):
        return lift(x.lane(lanes[0]), lanes=len(lanes))
    return emit("shuffle", x.dtype, len(lanes), [x, x if other is None else other], tuple(lanes))


def join(parts: Sequence[Expression]) -> Expression:
    """One vector from a power of two scalars, or vectors of equal length."""
    if len(parts) == 1 or parts[0].lanes == 1:
        return vector(parts)
    first, second = join(parts[: len(parts) // 2]), join(parts[len(parts) // 2 :])
    return shuffle(first, range(2 * first.lanes), second)


def across_lanes(combine: Callable[[Expression, Expression], Expression], x: Expression) -> Expression:
    """All lanes combined into a scalar."""
    while x.lanes > 1:
        half = x.lanes // 2
        x = combine(shuffle(x, range(half)), shuffle(x, range(half, 2 * half)))
    return x


def library(name: str, *operands: Expression) -> Expression:
    """A function of C's mathematics library, by the name of its float64 form."""
    lifted = _alike(operands)
    lanes = range(lifted[0].lanes)
    return vector([apply("library", *(item.lane(lane) for item in lifted), detail=name) for lane in lanes])
