"""The nodes that the driver runs itself: branches, loops, failures and random draws."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from fusewright import ops
from fusewright.codegen.language import (
    BYTE,
    INDEX,
    POINTER,
    Buffer,
    Expression,
    Variable,
    builder,
    call,
    forever,
    let,
    lift,
    local,
    otherwise,
    stop,
    when,
)
from fusewright.ir import TensorType, Value
from fusewright.ir.attributes import symbols_in
from fusewright.ir.dimensions import as_symbol
from fusewright.kernels.fusion.composition import Fusion
from fusewright.lower import Program, Step
from fusewright.lower.generation import buffer_of
from fusewright.ops.randomness import GOLDEN_STEP, next_draw
from fusewright.runtime.failures import insist
from fusewright.runtime.layout import Layout
from fusewright.runtime.words import copy_bytes
from fusewright.runtime.workspace import count_call, poll, reserve
from fusewright.targets.cpu.guards import is_known

Pointers = dict[Value, Expression]


class Driver(Protocol):
    """What control flow needs of the driver."""

    workspace: Expression
    layout: Layout

    def run(self, program: Program, given: Pointers) -> Pointers: ...


class Held:
    """A tensor that control flow copies into place, and whose shape may be known only then."""

    def __init__(self, driver: Driver, type: TensorType, pointer: Expression | None = None) -> None:
        self.driver, self.type = driver, type
        self.region = driver.layout.new_region() if pointer is None else None
        self.pointer = Variable(lift(0, POINTER) if pointer is None else pointer)
        self.sizes = {axis: Variable(0) for axis, size in enumerate(type.shape) if not is_known(symbols_in(size))}

    def take(self, source: Expression, value: Value, row: Expression | None = None) -> None:
        """Copies a value in: as the whole tensor, or as one row of a stack."""
        size, before = lift(value.tensor.bytes), lift(0 if row is None else row)
        for axis, variable in self.sizes.items():
            new = lift(value.shape[axis]) if row is None else lift(value.shape[axis - 1]) if axis else row + 1
            if row is not None and axis:
                insist(
                    self.driver.workspace,
                    row.equals(0) | variable.value.equals(new),
                    "a collected value changes its shape between iterations",
                )
            variable.value = new
        if self.region is not None:
            self.pointer.value = reserve(self.driver.workspace, self.region, (before + 1) * size, before * size)
        copy_bytes(Buffer(self.pointer.value, BYTE).address(let(before * size)), source, size)

    def reveal(self) -> Expression:
        """Binds the symbols of its shape, and returns its address."""
        for axis, variable in self.sizes.items():
            if symbol := as_symbol(self.type.shape[axis]):
                builder().bound[symbol] = variable.value
        return self.pointer.value


def _operands(step: Step, pointers: Pointers) -> list[Expression]:
    assert step.anchor is not None
    fusion = Fusion({value: buffer_of(value, pointers[value]) for value in step.inputs})
    places = [fusion.locate(value, (0,) * value.rank) for value in step.anchor.inputs]
    return [place.address() for place in places if place is not None]


def _run_body(driver: Driver, body: Program, arguments: Sequence[Expression]) -> list[tuple[Expression, Value]]:
    pointers = driver.run(body, dict(zip(body.graph.inputs, arguments, strict=True)))
    return [(pointers[value], value) for value in body.graph.outputs.values()]


def _flag(pointer: Expression) -> Expression:
    return Buffer(pointer, BYTE)[0].differs(0)


def _branch(driver: Driver, step: Step, pointers: Pointers) -> None:
    condition, *captured = _operands(step, pointers)
    results = [Held(driver, value.tensor, pointers.get(value)) for value in step.outputs]
    for name, side in (("then", when(_flag(condition))), ("otherwise", otherwise())):
        with side:
            for held, result in zip(results, _run_body(driver, step.bodies[name], captured), strict=True):
                held.take(*result)
    pointers.update({value: held.reveal() for value, held in zip(step.outputs, results, strict=True)})


def _loop(driver: Driver, step: Step, pointers: Pointers) -> None:
    assert step.anchor is not None
    body, carried = step.bodies["body"], step.anchor.attributes["carried"]
    limit, condition, *operands = _operands(step, pointers)
    states = [Held(driver, value.tensor) for value in body.graph.inputs[1 : 1 + carried]]
    results = [Held(driver, value.tensor, pointers.get(value)) for value in step.outputs]
    for state, pointer, value in zip(states, operands, step.anchor.inputs[2:], strict=False):
        state.take(pointer, value)
    iteration, again = local(INDEX, 1), Variable(_flag(condition))
    iteration[0] = 0
    with forever():
        stop(~again.value | (iteration[0] >= Buffer(limit, INDEX)[0]))
        flag, *outputs = _run_body(
            driver, body, [iteration.address(), *(state.reveal() for state in states), *operands[carried:]]
        )
        for state, output in zip(states, outputs, strict=False):
            state.take(*output)
        for stack, output in zip(results[carried:], outputs[carried:], strict=True):
            stack.take(*output, iteration[0])
        again.value, iteration[0] = _flag(flag[0]), iteration[0] + 1
        poll(driver.workspace)
    for held, state, value in zip(results, states, body.graph.inputs[1:], strict=False):
        held.take(state.reveal(), value)
    pointers.update({value: held.reveal() for value, held in zip(step.outputs, results, strict=True)})


def _fail(driver: Driver, step: Step, pointers: Pointers) -> None:
    assert step.anchor is not None
    insist(driver.workspace, False, f"{step.anchor.label}: {step.anchor.attributes['message']}")
    pointers.update({value: Held(driver, value.tensor).reveal() for value in step.outputs})


def _draw(driver: Driver, step: Step, pointers: Pointers) -> None:
    assert step.anchor is not None
    number = count_call(driver.workspace, driver.layout.new_region())
    if not step.anchor.attributes["draws"].is_seeded:
        # The address tells models apart, and the clock tells forked processes apart.
        for part in (driver.workspace.to(INDEX), call("read_clock", result=INDEX)):
            number = number * int(GOLDEN_STEP.view(np.int64)) + part
    Buffer(pointers[step.outputs[0]], INDEX)[0] = number


CONTROL = {ops.branch: _branch, ops.loop: _loop, ops.fail: _fail, next_draw: _draw}
