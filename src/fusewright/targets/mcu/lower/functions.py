"""From a task to a function of the kernel language."""

from __future__ import annotations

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
from fusewright.ir import DType
from fusewright.kernels.catalogue import KERNELS
from fusewright.kernels.fusion.composition import Fusion
from fusewright.lower.generation import buffer_of, generate_step
from fusewright.targets.mcu.kernels.rows import RowContext
from fusewright.targets.mcu.lower.pipeline import MACHINE
from fusewright.targets.mcu.lower.tasks import Task, Use, leading_axes


def function_of_task(task: Task, name: str, offset_dtype: DType) -> Function:
    """A function of the scratch memory, the status, the number of the call, and the rows that it reads and writes.

    A window's rows follow, as a base and a table of offsets from it.
    """
    step, uses = task.step, (*task.reads, *task.writes)

    def body(scratch: Expression, status: Expression, number: Expression, *pointers: Expression) -> None:
        call = let(number.to(INDEX), task.calls)

        def located(use: Use, pointer: Expression) -> Buffer:
            """Where the value would start if all its rows lay around this one."""
            row = call // (task.calls // use.parts) if use.parts > 1 else 0
            return buffer_of(use.value, pointer, use.value not in step.outputs) + -row * (use.value.size // use.parts)

        buffers = list(map(located, uses, pointers))
        inputs, outputs, root = buffers[: len(task.reads)], buffers[len(task.reads) :], step.outputs[0]
        fusion = Fusion({use.value: buffer for use, buffer in zip(task.reads, inputs, strict=True)})
        if task.window and step.anchor:
            offsets = Buffer(pointers[-1], offset_dtype, fixed=True)
            context = RowContext(
                MACHINE, step.anchor, root, fusion, outputs, row=call, base=pointers[-2], offsets=offsets
            )
            KERNELS[step.anchor.op].generate(context, **step.anchor.attributes)
        elif task.calls > 1:
            axes = leading_axes(root, task.calls)
            for inner in loops(root.shape[axes:]):
                at = (*unflatten(call, root.shape[:axes]), *inner)
                outputs[0][flatten(at, root.shape)] = fusion.read(root, at)
        else:
            generate_step(step, MACHINE, inputs, outputs)

    return define(name, [POINTER, POINTER, WORD, *[POINTER] * (len(uses) + 2 * bool(task.window))], body)
