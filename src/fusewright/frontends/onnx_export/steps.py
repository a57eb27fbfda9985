"""An ONNX graph in the making: steps joined by wires that have no final names yet."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from onnx import AttributeProto

from fusewright.ir import Array, Dimension, DType, Type, Value
from fusewright.ir.node import serials


class Unspellable(Exception):
    """This opset has no such op, attribute or dtype."""


@dataclass(eq=False)
class Wire:
    """An output of `step`, the constant `array`, or else an input of a body.

    `name` is a wish. `declared` is a type that ONNX cannot infer. A wire with a `problem` stands for a value
    that has no spelling, which matters only if something still reads it at the end.
    """

    dtype: DType | None
    step: Step | None = None
    array: Array | None = None
    name: str = ""
    declared: Type | None = None
    problem: str = ""


@dataclass(eq=False)
class Body:
    """The main graph, a subgraph or a function. Its steps are those that name it as their `body`."""

    name: str = "body"
    inputs: list[tuple[Wire, Type]] = field(default_factory=list)
    outputs: list[tuple[Wire, Type]] = field(default_factory=list)


Operand: TypeAlias = Value | Wire | Array
Attribute: TypeAlias = (
    float | str | Dimension | Sequence[float | str | Dimension] | Value | Body | AttributeProto | None
)
"""What `emit` takes for an attribute. A value or a symbolic size needs an opset that takes it as an input."""


@dataclass(eq=False)
class Step:
    """One ONNX node. `captured` holds what an opaque node's subgraphs read from outside, by their names there."""

    op_type: str
    inputs: Sequence[Wire | None]
    attributes: Mapping[str, Attribute]
    body: Body
    name: str = ""
    domain: str = ""
    overload: str = ""
    function: Body | None = None
    captured: dict[str, Wire] = field(default_factory=dict)
    outputs: Sequence[Wire | None] = ()
    serial: int = field(default_factory=lambda: next(serials))

    @property
    def needs(self) -> list[Wire]:
        inner = (wire for item in self.attributes.values() if isinstance(item, Body) for wire, _ in item.outputs)
        return [*filter(None, self.inputs), *self.captured.values(), *inner]


def live(roots: Iterable[Wire]) -> tuple[list[Step], list[Wire]]:
    """The steps that `roots` need, in the order that they were written, and the constants that these read."""
    steps: set[Step] = set()
    constants: dict[Wire, None] = {}
    pending = list(roots)
    while pending:
        wire = pending.pop()
        if wire.problem:
            raise Unspellable(wire.problem)
        if wire.array is not None:
            constants[wire] = None
        elif wire.step is not None and wire.step not in steps:
            steps.add(wire.step)
            pending.extend(wire.step.needs)
    return sorted(steps, key=lambda step: step.serial), list(reversed(constants))
