"""A lowered graph: steps in order, and the memory of the values between them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import cast

from fusewright import ops
from fusewright.evaluate import widen_half_floats
from fusewright.ir import Dimension, Graph, Requirement, Symbol, Value, subgraphs
from fusewright.ir.dimensions import round_up, substitute
from fusewright.kernels.catalogue import KERNELS
from fusewright.lower.grouping import Step, attach_feeders, group
from fusewright.lower.memory import Slot, lifetimes, plan
from fusewright.lower.passes import Pass, run_passes
from fusewright.lower.qdq.conversion import integer_arithmetic
from fusewright.lower.selection import selection_passes
from fusewright.machine import CACHE_LINE, Machine

PREPARATION = [Pass("integers", integer_arithmetic), Pass("widen_half_floats", widen_half_floats)]
"""These come before the selection of kernels, and see to the bodies of branches and loops themselves."""


@dataclass(frozen=True)
class Block:
    """Where a value lies in the arena, from the step that makes it to the last that reads it."""

    value: Value
    offset: int
    bytes: int
    first: int
    last: int


def padded(size: Dimension) -> Dimension:
    return round_up(size, CACHE_LINE)


def place_in_slot(size: Dimension, slot_size: Dimension) -> Dimension:
    """Each value is centred in its slot, so two threads that split values in half keep writing the same cache lines."""
    return (slot_size - size) // (2 * CACHE_LINE) * CACHE_LINE


@dataclass(eq=False)
class Program:
    """`requirements` are the source graph's, to be checked as soon as their sizes are known."""

    graph: Graph
    steps: list[Step]
    requirements: tuple[Requirement, ...]
    slots: list[Slot]

    def all_steps(self, depth: int = 0, body: str = "") -> Iterator[tuple[Step, int, str]]:
        """Each step, followed by those of its bodies. Each comes with its depth and the name of its body."""
        for step in self.steps:
            yield step, depth, body
            for name, inner in step.bodies.items():
                yield from inner.all_steps(depth + 1, name)

    def arena(self, sizes: Mapping[Symbol, int]) -> list[Block]:
        blocks: list[Block] = []
        spans = lifetimes(self.steps)
        offset = 0
        for slot in self.slots:
            own = {value: cast(int, substitute(value.tensor.bytes, sizes)) for value in slot.values}
            room = cast(int, padded(max(own.values())))
            blocks += [
                Block(value, offset + cast(int, place_in_slot(size, room)), size, *spans[value])
                for value, size in own.items()
            ]
            offset += room
        return blocks


def with_own_outputs(graph: Graph) -> Graph:
    """The graph, with each output the result of a fusible node or a kernel that gives no other output."""
    outputs: dict[str, Value] = {}
    for name, value in graph.outputs.items():
        own = (
            value.node
            and value.constant is None
            and "types" not in value.node.attributes
            and value not in outputs.values()
        )
        outputs[name] = value if own else ops.reshape(value, shape=value.shape)
    return graph.replace(outputs=outputs)


def lower(graph: Graph, machine: Machine, skip: frozenset[str] = frozenset()) -> Program:
    return _lower(run_passes(graph, PREPARATION, skip), machine, skip, outermost=True)


def _lower(source: Graph, machine: Machine, skip: frozenset[str], outermost: bool) -> Program:
    passes = [*selection_passes(machine, skip, defer_packing=True), Pass("own_outputs", with_own_outputs)]
    graph = run_passes(source, passes, skip)
    steps = group(graph, KERNELS, fuse="lower.fusion" not in skip)
    if "lower.fusion" not in skip:
        steps = attach_feeders(graph, steps, KERNELS, machine)
    for step in steps:
        bodies = subgraphs(step.anchor) if step.anchor else {}
        step.bodies = {name: _lower(body, machine, skip, outermost=False) for name, body in bodies.items()}
    results = set(graph.outputs.values())

    def in_arena(value: Value) -> bool:
        """The caller provides the model's outputs, and what has no size yet grows a region of its own."""
        return not (outermost and value in results) and not graph.depends_on_data(value)

    stated = (*source.requirements, *(item for node in source.nodes for item in node.requirements))
    late = (item for node in graph.nodes for item in node.requirements if item not in graph.requirements)
    return Program(graph, steps, tuple(dict.fromkeys((*stated, *late))), plan(steps, in_arena, results))
