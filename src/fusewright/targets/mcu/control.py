"""Branches and loops. A subgraph's arena is the scratch memory of the step that runs it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from fusewright import ops
from fusewright.codegen.language import (
    BYTE,
    INDEX,
    Buffer,
    Expression,
    Variable,
    call,
    forever,
    let,
    loop,
    otherwise,
    stop,
    when,
)
from fusewright.ir import Graph, Value
from fusewright.kernels.context import Source
from fusewright.kernels.fusion.composition import Fusion
from fusewright.lower import Step
from fusewright.lower.generation import buffer_of
from fusewright.targets.mcu.lower.arena import Arena

Places = Mapping[Value, Expression]


@dataclass
class Body:
    """A lowered graph, with the name of its function and its arena."""

    name: str
    graph: Graph
    arena: Arena

    def run(self, room: Buffer, status: Expression, arguments: list[Expression]) -> list[Buffer]:
        """Calls it with its arena behind the number of the iteration, and says where its outputs are."""
        arena = room + INDEX.itemsize
        call(self.name, arena.address(), status, *arguments)
        return [arena + self.arena.offsets[value] for value in self.graph.outputs.values()]


def control_bytes(bodies: Mapping[str, Body]) -> int:
    return max((INDEX.itemsize + body.arena.bytes for body in bodies.values()), default=0)


def _operands(step: Step, places: Places) -> list[Expression]:
    assert step.anchor is not None
    fusion = Fusion({value: buffer_of(value, places[value]) for value in step.inputs})
    return [Source(fusion, value).memory.address() for value in step.anchor.inputs]


def _copy(target: Buffer, source: Buffer, like: Value) -> None:
    for byte in loop(like.tensor.bytes):
        target[byte] = source[byte]


def _branch(step: Step, bodies: Mapping[str, Body], places: Places, room: Buffer, status: Expression) -> None:
    condition, *captured = _operands(step, places)
    for name, side in (("then", when(Buffer(condition, BYTE)[0].differs(0))), ("otherwise", otherwise())):
        with side:
            results = zip(bodies[name].run(room, status, captured), bodies[name].graph.outputs.values(), strict=True)
            for value, (source, result) in zip(step.outputs, results, strict=True):
                _copy(Buffer(places[value], BYTE), source, result)


def _loop(step: Step, bodies: Mapping[str, Body], places: Places, room: Buffer, status: Expression) -> None:
    assert step.anchor is not None
    body, carried = bodies["body"], step.anchor.attributes["carried"]
    limit, condition, *operands = _operands(step, places)
    targets = [Buffer(places[value], BYTE) for value in step.outputs]
    for target, source, value in zip(targets[:carried], operands, step.outputs, strict=False):
        _copy(target, Buffer(source, BYTE), value)
    iteration, again = room.view(INDEX), Variable(Buffer(condition, BYTE)[0])
    iteration[0] = 0
    with forever():
        number = iteration[0]
        stop(again.value.equals(0) | (number >= Buffer(limit, INDEX)[0]))
        states = [target.address() for target in targets[:carried]]
        flag, *sources = body.run(room, status, [iteration.address(), *states, *operands[carried:]])
        for position, result in enumerate(list(body.graph.outputs.values())[1:]):
            row = let(number) * result.tensor.bytes if position >= carried else 0
            _copy(targets[position] + row, sources[position], result)
        again.value, iteration[0] = flag[0], number + 1


def _fail(step: Step, bodies: Mapping[str, Body], places: Places, room: Buffer, status: Expression) -> None:
    Buffer(status, BYTE)[0] = 1


CONTROL = {ops.branch: _branch, ops.loop: _loop, ops.fail: _fail}
