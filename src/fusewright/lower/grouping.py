"""Groups nodes into steps, each of which stores one result and keeps all else in registers.

A step has at most one anchor: a node with a kernel of its own. The elementwise nodes after the anchor are its
epilogue. Fusible nodes before it are computed as it reads them.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from fusewright import ops
from fusewright.ir import Dimension, Graph, Node, Op, Value
from fusewright.kernels.context import Kernel
from fusewright.kernels.conv.input_bands import FUSED_BANDS
from fusewright.kernels.fusion.composition import is_literal
from fusewright.kernels.fusion.indexing import INDEXING_OPS
from fusewright.kernels.fusion.views import VIEWS, keeps_order
from fusewright.machine import Machine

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


Uses = dict[tuple[Step, Hashable], None]
"""The steps that read a value and how, as an ordered set."""


def _is_free(node: Node) -> bool:
    """Whether the node does no work, so that every reader can have a copy."""
    return node.op in VIEWS or node.op in (ops.iota, ops.dimensions)


def is_fusible(node: Node) -> bool:
    return node.op.elementwise or node.op in INDEXING_OPS or node.op in VIEWS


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

    def flows_on(value: Value) -> bool:
        users = graph.users[value]
        if len(users) > 1 and all(user.op is ops.cast for user in users):  # Bytes are stored, and widened when read.
            return False
        aligned = all(_is_aligned(user, value) and (user.op.elementwise or len(users) == 1) for user in users)
        return aligned and value not in graph.roots

    for node in graph.nodes:
        if is_fusible(node) and any(value.node in found and flows_on(value) for value in node.operands):
            found.add(node)
        if node.op in kernels and kernels[node.op].epilogue:
            found.add(node)
    return found


def _can_join(node: Node, uses: Uses, in_epilogue: bool, fuse: bool) -> bool:
    """Whether the steps that read the node's result can compute it themselves."""
    if len(node.outputs) > 1 or any(len(step.nodes) >= LARGEST_STEP for step, _ in uses):
        return False
    if _is_free(node):
        return keeps_order(node) or all(access is not Access.MEMORY for _, access in uses)
    if len(uses) != 1 or not fuse:
        return False
    ((step, access),) = uses
    if not is_fusible(node):
        return access is Access.ALIGNED and step.anchor is None and in_epilogue
    if access is Access.ALIGNED and not (in_epilogue and step.anchor):
        return len(node.inputs) <= MOST_FUSED_PARTS or all(map(keeps_order, step.nodes))
    return not isinstance(access, Access) and not in_epilogue and len(node.inputs) <= MOST_FUSED_PARTS


def _anchor_access(kernel: Kernel | None, position: int, operand: Value) -> Hashable:
    if kernel is None or position in kernel.in_memory or (kernel.bytes_in_memory and operand.dtype.itemsize == 1):
        return Access.MEMORY
    return position if position in kernel.read_once else Access.REPEATED


def group(graph: Graph, kernels: Mapping[Op, Kernel], fuse: bool = True) -> list[Step]:
    """The steps in order. Nodes that are neither fusible nor in `kernels` get a step each, with operands in memory."""
    reads: dict[Value, Uses] = defaultdict(dict)
    epilogues = _epilogue_candidates(graph, kernels)
    steps: list[Step] = []
    for node in reversed(graph.nodes):
        if node.output.constant is not None:
            continue
        if node.output not in graph.roots and _can_join(node, reads[node.output], node in epilogues, fuse):
            uses = reads.pop(node.output)
        else:
            steps.append(Step(node.outputs))
            uses = {(steps[-1], Access.ALIGNED): None}
        for step in dict.fromkeys(step for step, _ in uses):
            step.nodes.insert(0, node)
            step.anchor = step.anchor if is_fusible(node) else node
        for (step, access), (position, operand) in itertools.product(uses, enumerate(node.inputs)):
            if operand is not None:
                own = (
                    _passed_on(node, position, access)
                    if is_fusible(node)
                    else _anchor_access(kernels.get(node.op), position, operand)
                )
                reads[operand][step, own] = None
    accesses: dict[tuple[Step, Value], set[Hashable]] = defaultdict(set)
    for value, uses in reads.items():
        for step, access in uses:
            accesses[step, value].add(access)
    for step in steps:
        operands = dict.fromkeys(value for node in step.nodes for value in node.operands)
        kinds = {value: accesses[step, value] for value in operands if (step, value) in accesses}
        step.inputs = [value for value in kinds if not is_literal(value) or Access.MEMORY in kinds[value]]
        step.overwritable = [value for value in step.inputs if kinds[value] == {Access.ALIGNED}]
        step.flops = sum(node.output.size for node in step.nodes if node.op.elementwise)
        if step.anchor and step.anchor.op in kernels:
            step.flops += kernels[step.anchor.op].flops(step.anchor)
    return steps[::-1]


def attach_feeders(graph: Graph, steps: list[Step], kernels: Mapping[Op, Kernel], machine: Machine) -> list[Step]:
    """Merges each step that can take its first operand band by band with the step that makes it."""
    makers: dict[Value, tuple[Step, Node]] = {}
    for step in steps:
        if step.anchor is None or step.anchor.op not in kernels:
            continue
        kernel, fed, result = kernels[step.anchor.op], step.anchor.inputs[0], step.outputs[0]
        if fed in makers and FUSED_BANDS.wanted(True) and kernel.takes_bands(step.anchor, makers[fed][1]):
            step.feeder = feeder = makers[fed][0]
            step.flops += feeder.flops
            step.nodes = list(dict.fromkeys(feeder.nodes + step.nodes))
            step.inputs = [value for value in dict.fromkeys(feeder.inputs + step.inputs) if value is not fed]
            step.overwritable = [value for value in step.overwritable if value not in feeder.inputs]
        elif (
            kernel.bands
            and result not in graph.roots
            and len(graph.users[result]) == 1
            and result.shape == step.anchor.output.shape
        ):
            makers[result] = step, step.anchor
    absorbed = {step.feeder for step in steps}
    return [step for step in steps if step not in absorbed]
