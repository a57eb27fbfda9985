"""From a graph to tasks, and from a task to a function of the kernel language."""

from __future__ import annotations

from typing import Any

from fusewright import ops
from fusewright.codegen.c.intrinsics import WORD
from fusewright.codegen.language import (
    INDEX,
    POINTER,
    Buffer,
    Expression,
    Function,
    define,
    flatten,
    let,
    loops,
    unflatten,
)
from fusewright.errors import UnsupportedError
from fusewright.ir import DType, Graph, Node, rebuild
from fusewright.ir.attributes import symbols_in
from fusewright.kernels.catalogue import KERNELS
from fusewright.kernels.fusion.composition import Fusion
from fusewright.lower.generation import buffer_of, generate_step
from fusewright.lower.grouping import group
from fusewright.lower.program import with_own_outputs
from fusewright.lower.selection import RESTATEMENTS, select_kernels
from fusewright.lower.simplify import expand_composites, fold_constants
from fusewright.machine import Machine
from fusewright.targets.mcu.kernels.rows import RowContext
from fusewright.targets.mcu.lower.hybrid import scale_sums_not_weights
from fusewright.targets.mcu.lower.layers import lower_layers
from fusewright.targets.mcu.lower.rescaling import gather_constants, shorten_rescaling
from fusewright.targets.mcu.lower.tasks import Task, Use, leading_axes, tasks_of

MACHINE = Machine(vector_bytes=4, registers=16, level1_bytes=4 << 10, level2_bytes=4 << 10)
"""The caches stand for the scratch memory that the general kernels may take."""


def _stays_whole(node: Node) -> bool:
    return node.op.elementwise or node.op in (ops.integer_conv, ops.integer_matmul, ops.recurrent) or node.op in KERNELS


def lower_to_tasks(graph: Graph, has_pairs: bool) -> tuple[Graph, list[Task]]:
    """The lowered graph, whose sizes must all be fixed, and its tasks in an order that works."""
    graph = expand_composites(graph, _stays_whole)
    for node in graph.nodes:
        if node.symbols or symbols_in(tuple(value.type for value in node.outputs)):
            raise UnsupportedError(f"C needs every size in advance, but those of {node.label} depend on data")
    restate = RESTATEMENTS[ops.conv_transpose]
    graph = rebuild(graph, lambda node, inputs: restate(node, *inputs) if node.op is ops.conv_transpose else None)
    graph = fold_constants(scale_sums_not_weights(graph), always=(ops.pad,))
    graph = lower_layers(shorten_rescaling(graph), has_pairs)
    graph = with_own_outputs(gather_constants(select_kernels(graph, MACHINE, frozenset({"lower.winograd"}))))
    return graph, tasks_of(group(graph, KERNELS))


def function_of_task(task: Task, name: str, offset_dtype: DType) -> Function:
    """A function of the scratch memory, the status, the number of the call, and the rows that it reads and writes.

    A window's rows follow, as a base and a table of offsets from it.
    """
    step, uses = task.step, (*task.reads, *task.writes)

    def body(scratch: Expression, status: Expression, number: Expression, *pointers: Expression) -> None:
        call = let(number.to(INDEX), task.calls)

        def whole(use: Use, pointer: Expression) -> Buffer:
            """Where the value would start if all its rows lay around this one."""
            row = call // (task.calls // use.parts) if use.parts > 1 else 0
            return buffer_of(use.value, pointer, use.value not in step.outputs) + -row * (use.value.size // use.parts)

        buffers = list(map(whole, uses, pointers))
        inputs, outputs, root = buffers[: len(task.reads)], buffers[len(task.reads) :], step.outputs[0]
        fusion = Fusion({use.value: buffer for use, buffer in zip(task.reads, inputs, strict=True)})
        if task.window and step.anchor:
            offsets = Buffer(pointers[-1], offset_dtype, fixed=True)
            context = RowContext(
                MACHINE, step.anchor, root, fusion, outputs, row=call, base=pointers[-2], offsets=offsets
            )
            KERNELS[step.anchor.op].generate(context, **step.anchor.attributes)
        elif task.calls > 1:
            axes: Any = leading_axes(root, task.calls)
            for inner in loops(root.shape[axes:]):
                at = (*unflatten(call, root.shape[:axes]), *inner)
                outputs[0][flatten(at, root.shape)] = fusion.read(root, at)
        else:
            generate_step(step, MACHINE, inputs, outputs)

    return define(name, [POINTER, POINTER, WORD, *[POINTER] * (len(uses) + 2 * bool(task.window))], body)
