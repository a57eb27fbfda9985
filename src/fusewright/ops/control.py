"""Branches, loops, failures and nodes that run on the host.

Each of these states its results in the attribute `types`. A size there that comes from `decided_size` is
whatever the node turns out to give.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from fusewright.errors import GraphError, InputError
from fusewright.ir import Array, Dimension, Graph, Symbol, TensorType, Type, Value, primitive, trace
from fusewright.ir.attributes import symbols_in
from fusewright.ir.dimensions import as_symbol, maximum, symbols_of
from fusewright.ir.op import UNCLAIMED
from fusewright.ops.sources import as_value

HostFunction = Callable[..., Sequence[object]]
"""Maps a node's inputs to its outputs. Each is an array, a list, a dict or None."""


def decided_size() -> Dimension:
    """A size for a `types` attribute that is known only once the node has run."""
    symbol = Symbol("size")
    symbol.source = UNCLAIMED
    return symbol.dimension


def _expect_scalar(value: Value, dtype: DTypeLike, role: str) -> None:
    if value.type != TensorType(dtype, ()):
        raise GraphError(f"{role} must be a scalar of {np.dtype(dtype).name}, not {value.type}")


@primitive
def fail(*, message: str, types: tuple[Type, ...]) -> tuple[Type, ...]:
    """Stops the run with `message`. It stands for a branch that is ill-typed."""
    return types


@fail.means
def _(*, message: str, types: tuple[Type, ...]) -> None:
    raise InputError(message)


def placeholder_type(type: Type) -> Type:
    """A type of the same dtype and rank, for a value that is never made."""
    return TensorType(type.dtype, [0] * len(type.shape)) if isinstance(type, TensorType) else type


@primitive
def branch(
    condition: Value, *captured: Value, then: Graph, otherwise: Graph, types: tuple[Type, ...]
) -> tuple[Type, ...]:
    """The outputs of `then` or of `otherwise`, each of which takes `captured`."""
    _expect_scalar(condition, np.bool_, "the condition")
    return types


branch.means(lambda condition, *captured, then, otherwise, types: (then if condition else otherwise)(*captured))


def _giving_values(function: Callable[..., object]) -> Callable[..., list[Value]]:
    def call(*arguments: Value) -> list[Value]:
        results = function(*arguments)
        return [as_value(item) for item in (results if isinstance(results, (list, tuple)) else [results])]

    return call


def if_else(condition: Value, then: Callable[[], object], otherwise: Callable[[], object]) -> tuple[Value, ...]:
    """Build a `branch` from two functions, which may use any value around them. It gives a tuple of their results."""
    bodies, captured = trace([_giving_values(then), _giving_values(otherwise)])
    working = [body for body in bodies if all(node.op is not fail for node in body.nodes)] or bodies[:1]
    if len(bodies[0].outputs) != len(bodies[1].outputs):
        raise GraphError("the branches differ in their number of results")
    inner = {symbol for body in bodies for symbol, source in body.sizes.items() if source}
    columns = zip(*(body.outputs.values() for body in working), strict=True)
    types = [_covering([value.type for value in column], inner, decided_size) for column in columns]
    return branch(condition, *captured, then=bodies[0], otherwise=bodies[1], types=types)


def _covering(types: Sequence[Type], inner: set[Symbol], new_size: Callable[[], Dimension]) -> Type:
    """A type for values of all these types, which mentions no symbol of `inner`."""
    first, last = types[0], types[-1]
    if not isinstance(first, TensorType) or not isinstance(last, TensorType):
        return last if isinstance(first, TensorType) else first
    if first.dtype != last.dtype or len(first.shape) != len(last.shape):
        raise GraphError(f"one result cannot be both {first} and {last}")
    pairs = zip(first.shape, last.shape, strict=True)
    return TensorType(first.dtype, [a if a == b and not symbols_of(a) & inner else new_size() for a, b in pairs])


@primitive
def loop(
    limit: Value, condition: Value, *operands: Value, body: Graph, carried: int, types: tuple[Type, ...]
) -> tuple[Type, ...]:
    """Runs `body` while its condition holds, at most `limit` times.

    `operands` are the first `carried` states, then the captured values. `body` maps (iteration, *states,
    *captured) to (condition, *states, *collected). The results are the last states, then the collected
    values, each stacked along a new first axis.
    """
    _expect_scalar(limit, np.int64, "the limit")
    _expect_scalar(condition, np.bool_, "the condition")
    _expect_scalar(next(iter(body.outputs.values())), np.bool_, "the body's condition")
    return types


@loop.means
def _(
    limit: Array,
    condition: Array,
    *operands: Array,
    body: Callable[..., list[Array]],
    carried: int,
    types: tuple[TensorType, ...],
) -> list[Array]:
    states = operands[:carried]
    steps: list[list[Array]] = []
    while condition and len(steps) < limit:
        condition, *results = body(np.array(len(steps), np.int64), *states, *operands[carried:])
        states = tuple(results[:carried])
        steps.append(results[carried:])
    if not steps:
        empty = [[size if isinstance(size, int) else 0 for size in type.shape[1:]] for type in types[carried:]]
        return [
            *states,
            *(np.zeros((0, *shape), type.dtype) for shape, type in zip(empty, types[carried:], strict=True)),
        ]
    if any(len({part.shape for part in column}) > 1 for column in zip(*steps, strict=True)):
        raise InputError("a collected value changes its shape between iterations")
    return [*states, *map(np.stack, zip(*steps, strict=True))]


def while_loop(
    step: Callable[..., object], states: Sequence[object], limit: Value | Dimension, condition: Value | bool = True
) -> tuple[Value, ...]:
    """Build a `loop` from `step(iteration, *states)`, which returns (condition, *states, *collected).

    States may change their shapes, in which case `step` is traced again. If `limit` is a size and both
    conditions are constantly true, the collected results have that length.
    """
    initial = [as_value(state) for state in states]
    types = [state.type for state in initial]
    own: list[Symbol] = []

    def own_size() -> Dimension:
        own.append(Symbol("size"))
        return own[-1].dimension

    while True:
        (body,), captured = trace([_giving_values(step)], [TensorType(np.int64, ()), *types], own)
        if len(body.outputs) <= len(states):
            raise GraphError(
                f"the step must return a condition and {len(states)} states, not {len(body.outputs)} values"
            )
        again, *results = body.outputs.values()
        before = list(types)
        for position, (old, new) in enumerate(zip(before, results, strict=False)):
            if isinstance(old, TensorType):
                _covering([old, new.type], set(), lambda: 0)
                pairs = zip(old.shape, new.shape, strict=True)
                types[position] = TensorType(
                    old.dtype, [a if a == b or as_symbol(a) in own else own_size() for a, b in pairs]
                )
        if types == before:
            break
    condition = as_value(condition)
    counted = all(flag.constant is not None and flag.constant.all() for flag in (condition, again))
    inner = {*own, *(symbol for symbol, source in body.sizes.items() if source)}
    length = maximum(limit, 0) if counted and not isinstance(limit, Value) else decided_size()
    stacked = [TensorType(value.dtype, (length, *value.shape)) for value in results[len(states) :]]
    outer = [
        _covering([type], inner, decided_size) if inner & {*symbols_in(type)} else type for type in types + stacked
    ]
    return loop(as_value(limit, np.int64), condition, *initial, *captured, body=body, carried=len(states), types=outer)


@primitive
def opaque(
    *inputs: Value | None, kind: str, types: tuple[Type, ...], run: HostFunction | None = None, source: object = None
) -> tuple[Type, ...]:
    """A node that the compiler does not look into.

    `run` maps input arrays to a sequence of outputs on the host; without it the graph cannot run.
    `source` is whatever its frontend needs to save it again.
    """
    return types


@opaque.means
def _(
    *inputs: object, kind: str, types: tuple[Type, ...], run: HostFunction | None, source: object
) -> Sequence[object]:
    if run is None:
        raise InputError(f"there is no way to run {kind}")
    return run(*inputs)


fail.always_tuple = branch.always_tuple = loop.always_tuple = opaque.always_tuple = True
fail.pure = opaque.pure = False
Value.operators.update(fail=fail, placeholder_type=placeholder_type)
