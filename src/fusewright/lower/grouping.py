"""Groups nodes into steps, each of which stores one result and keeps all else in registers.

A step has at most one anchor: a node with a kernel of its own. The elementwise nodes after the anchor are its
epilogue. Fusible nodes before it are computed as it reads them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from fusewright import ops
from fusewright.ir import Dimension, Graph, Node, Op, Value
from fusewright.kernels.fusion import MOVERS, is_literal
from fusewright.kernels.machine import Machine
from fusewright.kernels.views import VIEWS, keeps_order
from fusewright.kernels.work import Kernel

LARGEST_STEP = 96
"""The most nodes that a step computes, which bounds the size of its code."""

MOST_FUSED_PARTS = 8


class Access(Enum):
    """How a step reads a value. Any other marker stands for one order in which each element is read about once."""

    ALIGNED = "each element once, for the element of the result at the same offset"
    REPEATED = "elements many times over"
    MEMORY = "as a pointer to its elements in row-major order"


@dataclass(eq=False)
class Step:
    """Nodes that run as one kernel. `feeder` is a step whose result only this step's anchor reads, band by band."""

    outputs: tuple[Value, ...]
    anchor: Node | None = None
    nodes: list[Node] = field(default_factory=list)
    inputs: list[Value] = field(default_factory=list)
    overwritable: list[Value] = field(default_factory=list)
    """The inputs whose memory the result may take."""
    feeder: Step | None = None
    flops: Dimension = 0
    bodies: dict[str, Any] = field(default_factory=dict)
    """For control flow, the program of each subgraph."""

    @property
    def kind(self) -> str:
        own = (
            self.anchor.op.name
            if self.anchor
            else "elementwise"
            if any(node.op.elementwise for node in self.nodes)
            else "copy"
        )
        return f"{self.feeder.kind}+{own}" if self.feeder else own

    @property
    def origins(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(origin for node in self.nodes for origin in node.origins))

    @property
    def layout(self) -> str:
        return "channels last" if self.anchor and "placement" in self.anchor.attributes else "row-major"

    @property
    def bytes(self) -> Dimension:
        """What it reads and writes, at least. A gather is taken to read only what it picks."""
        picked = {node.inputs[0]: node.output for node in self.nodes if node.op is ops.gather}
        return sum(picked.get(value, value).tensor.bytes for value in (*self.inputs, *self.outputs))


def _is_free(node: Node) -> bool:
    """Whether the node does no work, so that every reader can have a copy."""
    return node.op in VIEWS or node.op in (ops.iota, ops.dimensions)


def _is_fusible(node: Node) -> bool:
    return node.op.elementwise or node.op in MOVERS or node.op in VIEWS


def _is_aligned(node: Node, operand: Value) -> bool:
    return keeps_order(node) or (
        node.op.elementwise and node.op is not ops.checked_index and operand.size == node.output.size
    )


def _passed_on(node: Node, position: int, access: Hashable) -> Hashable:
    """How a fusible node's operand is read, if the node's result is read by `access`."""
    operand = node.inputs[position]
    if _is_aligned(node, operand) or access is Access.REPEATED:
        return access
    once = node.op in (ops.transpose, ops.slice, ops.concatenate) or (node.op is ops.pad and position == 0)
    if node.op.elementwise:  # Sizes that are merely not known to be equal usually are.
        once = [size == 1 for size in operand.shape] == [size == 1 for size in node.output.shape]
    return (access, node, position) if once else Access.REPEATED


def _epilogue_candidates(graph: Graph, kernels: Mapping[Op, Kernel]) -> set[Node]:
    """The nodes that could be part of an epilogue, which is a better place for them than a reader's kernel."""
    found: set[Node] = set()
    for node in graph.nodes:
        if node.op in kernels and kernels[node.op].epilogue:
            found.add(node)
        elif any(
            value.node in found
            and value not in graph.roots
            and all(_is_aligned(user, value) for user in graph.users[value])
            for value in node.operands
        ):
            found.add(node)
    return found


def group(graph: Graph, kernels: Mapping[Op, Kernel], fuse: bool = True) -> list[Step]:
    """The steps in order. Nodes that are neither fusible nor in `kernels` get a step each, with operands in memory."""
    reads: dict[Value, dict[tuple[Step, Hashable], None]] = defaultdict(dict)
    epilogues = _epilogue_candidates(graph, kernels)
    steps: list[Step] = []

    def can_join(node: Node) -> bool:
        uses = reads[node.output]
        if (
            len(node.outputs) > 1
            or node.output in graph.roots
            or any(len(step.nodes) >= LARGEST_STEP for step, _ in uses)
        ):
            return False
        if _is_free(node):
            return keeps_order(node) or all(access is not Access.MEMORY for _, access in uses)
        if len(uses) != 1 or not fuse:
            return False
        ((step, access),) = uses
        if not _is_fusible(node):
            return access is Access.ALIGNED and step.anchor is None and node in epilogues
        if access is Access.ALIGNED and (node not in epilogues or step.anchor is None):
            return len(node.inputs) <= MOST_FUSED_PARTS or all(map(keeps_order, step.nodes))
        return not isinstance(access, Access) and node not in epilogues and len(node.inputs) <= MOST_FUSED_PARTS

    for node in reversed(graph.nodes):
        if node.output.constant is not None:
            continue
        if can_join(node):
            uses = list(reads.pop(node.output))
        else:
            steps.append(Step(node.outputs))
            uses = [(steps[-1], Access.ALIGNED)]
        for step in dict.fromkeys(step for step, _ in uses):
            step.nodes.append(node)
        for step, access in uses:
            if not _is_fusible(node):
                step.anchor = node
            for position, operand in enumerate(node.inputs):
                if operand is None:
                    continue
                if step.anchor is not node:
                    reads[operand][step, _passed_on(node, position, access)] = None
                elif node.op not in kernels or position in kernels[node.op].in_memory:
                    reads[operand][step, Access.MEMORY] = None
                else:
                    reads[operand][step, position if position in kernels[node.op].read_once else Access.REPEATED] = None
    steps.reverse()
    for value, uses in reads.items():
        accesses: dict[Step, set[Hashable]] = defaultdict(set)
        for step, access in uses:
            accesses[step].add(access)
        for step, kinds in accesses.items():
            if not is_literal(value) or Access.MEMORY in kinds:
                step.inputs.append(value)
            if kinds == {Access.ALIGNED}:
                step.overwritable.append(value)
    for step in steps:
        step.nodes.reverse()
        order = {
            value: position
            for position, value in enumerate(dict.fromkeys(value for node in step.nodes for value in node.operands))
        }
        step.inputs.sort(key=order.__getitem__)
        step.flops = sum(node.output.size for node in step.nodes if node.op.elementwise)
        step.flops += kernels[step.anchor.op].flops(step.anchor) if step.anchor and step.anchor.op in kernels else 0
    return steps


def attach_feeders(graph: Graph, steps: list[Step], kernels: Mapping[Op, Kernel], machine: Machine) -> list[Step]:
    """Merges each step that can take its first operand band by band with the step that makes it."""
    makers = {
        step.outputs[0]: step
        for step in steps
        if step.anchor and step.anchor.op in kernels and kernels[step.anchor.op].bands
    }
    absorbed = set()
    for step in steps:
        if not (step.anchor and step.anchor.op in kernels and (feeder := makers.get(fed := step.anchor.inputs[0]))):
            continue
        alone = len(graph.users[fed]) == 1 and fed not in graph.roots and not feeder.feeder
        if (
            alone
            and feeder.anchor
            and fed.shape == feeder.anchor.output.shape
            and kernels[step.anchor.op].takes_bands(machine, step.anchor, feeder.anchor)
        ):
            step.feeder, step.flops, step.nodes = (
                feeder,
                step.flops + feeder.flops,
                list(dict.fromkeys(feeder.nodes + step.nodes)),
            )
            step.inputs = [value for value in dict.fromkeys(feeder.inputs + step.inputs) if value is not fed]
            step.overwritable = [value for value in step.overwritable if value not in feeder.inputs]
            absorbed.add(feeder)
    return [step for step in steps if step not in absorbed]
