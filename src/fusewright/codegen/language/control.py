"""Loops, branches, calls and failures. Python's own `for` and `if` run while tracing, and so unroll."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum

from fusewright.codegen.language.code import INDEX, VOID, Block, Builder, Effect, Function, builder, building
from fusewright.codegen.language.indices import below, first_lane, index, is_multiple, let, ramp
from fusewright.codegen.language.values import Condition, Expression, Operand, emit, lift
from fusewright.ir import Dimension, DType, Shape, Symbol
from fusewright.ir.dimensions import at_most
from fusewright.machine.variants import Variant

THREAD = Symbol("thread", high=2**16)
"""Inside `parallel`, the number of the thread."""


class Worth(IntEnum):
    """When sharing a loop among threads pays."""

    NEVER = 0
    BETWEEN_NEAR_CORES = 1
    ALWAYS = 2


def define(
    name: str, parameters: Sequence[DType], body: Callable[..., Expression | None], result: DType = VOID
) -> Function:
    """Trace `body` on parameters of these dtypes."""
    function = Function(name, [Expression("parameter", dtype) for dtype in parameters], Block(0), result)
    with building(Builder(function, index)) as state:
        state.bound[THREAD] = lift(0)
        if (returned := body(*function.parameters)) is not None:
            leave(returned)
    return function


def _statement(
    opcode: str, operands: Sequence[Expression] = (), detail: Hashable = None, blocks: Sequence[Block] = ()
) -> Expression:
    instruction = emit(opcode, VOID, 1, operands, detail, Effect.ORDERED)
    instruction.blocks = blocks
    return instruction


def _counter(block: Block) -> Expression:
    counter = Expression("counter", INDEX)
    counter.block = block
    return counter


def loop(count: Dimension, limit: Dimension | None = None) -> Iterator[Dimension]:
    """`for i in loop(n)` traces its body once, with an index from 0 up to `n`."""
    if at_most(count, 0) or count == 1:
        yield from [0] * (count == 1)
        return
    end = first_lane(count)
    with builder().nested(repeats=True, certain=at_most(1, count)) as body:
        counter = _counter(body)
        yield let(counter, count if limit is None else limit)
    _statement("loop", [end], counter, [body])


def loops(shape: Shape) -> Iterator[Shape]:
    """Nested loops over every element of a shape."""
    if not shape:
        yield ()
        return
    for position in loop(shape[0]):
        for rest in loops(shape[1:]):
            yield (position, *rest)


def vectors(count: Dimension, lanes: int, start: Dimension = 0, limit: Dimension | None = None) -> Iterator[Dimension]:
    """Ramps over `count` indices from `start`: a loop of whole vectors, then the rest."""
    limit, aligned = start + count if limit is None else limit, is_multiple(start, lanes)
    full_vectors = count // lanes
    for step in loop(full_vectors):
        yield ramp(start + step * lanes, lanes, limit=limit, aligned=aligned)
    if (rest := count - full_vectors * lanes) != 0:
        with when(below(0, rest)):
            yield ramp(start + full_vectors * lanes, lanes, let(rest, lanes), limit, aligned)


def parallel(count: Dimension, worth: Worth | Expression) -> Iterator[Dimension]:
    """A loop whose iterations are independent, so that threads can share them."""
    if worth is Worth.NEVER or at_most(count, 1):
        yield from loop(count)
        return
    state = builder()
    operands = [first_lane(count), lift(int(worth) if isinstance(worth, Worth) else worth)]
    with state.nested(sealed=True) as task, state.nested(repeats=True, certain=True) as body:
        thread, counter = _counter(task), _counter(body)
        state.bound[THREAD] = thread
        yield let(counter, count)
    state.bound[THREAD] = lift(0)
    _statement("parallel", operands, (counter, thread), [task, body])


@contextmanager
def forever() -> Iterator[None]:
    """Repeats until `stop` or `leave`."""
    with builder().nested(repeats=True, sealed=True) as body:
        yield
    _statement("forever", blocks=[body])


def stop(condition: Condition = True) -> None:
    """Ends the innermost `forever`."""
    with when(condition):
        _statement("stop")


def leave(result: Expression | None = None) -> None:
    """Returns from the function."""
    _statement("return", [] if result is None else [result])


@contextmanager
def when(condition: Condition, rarely: bool = False) -> Iterator[None]:
    """Runs its body only if the condition, a scalar expression or a bool, holds.

    If it `rarely` does, the body's loops get no registers at the cost of other code.
    """
    state = builder()
    if condition is True:
        yield
        state.last_choice = True
        return
    with state.nested(sealed=rarely) as body:
        yield
    state.last_choice = False if condition is False else _statement("if", [condition], rarely, [body])


@contextmanager
def otherwise() -> Iterator[None]:
    """Follows a `when` directly."""
    state = builder()
    choice = state.last_choice
    if choice is False:
        yield
        return
    with state.nested(sealed=True) as body:
        yield
    if choice is not True:
        choice.blocks = [*choice.blocks, body]


def either(condition: Condition, first: Callable[[], object], second: Callable[[], object]) -> None:
    """`when` and `otherwise`, without tracing a side that is known never to run."""
    if isinstance(condition, bool):
        (first if condition else second)()
        return
    with when(condition):
        first()
    with otherwise():
        second()


def mark(variant: Variant) -> None:
    """Says that the code which follows is this variant. Checked mode counts how often it runs."""
    state = builder()
    state.function.variants[variant.name] = None
    if state.instrumentation:
        state.instrumentation.count(variant)


def call(callee: Function | str | Expression, *arguments: Operand, result: DType = VOID) -> Expression:
    """Calls a traced function, a C function by name, or a pointer. Numbers and sizes are passed as int64."""
    operands = [lift(argument) for argument in arguments]
    if isinstance(callee, Expression):
        return emit("call", result, 1, [callee, *operands], None, Effect.ORDERED)
    name, result = (callee.name, callee.result) if isinstance(callee, Function) else (callee, result)
    return emit("call", result, 1, operands, name, Effect.ORDERED)


def checked(value: Expression, valid: Expression, shown: Expression, size: Dimension) -> Expression:
    """`value` if `valid`. Otherwise the run fails, as `shown` is no index into an axis of this `size`."""
    builder().function.can_fail = True
    return emit("checked", value.dtype, value.lanes, [value, valid, shown, first_lane(size)], effect=Effect.GUARDED)
