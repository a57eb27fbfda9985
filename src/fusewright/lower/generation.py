"""Traces a step into a function of the kernel language."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from functools import cache

from fusewright.codegen.checked import current_checker
from fusewright.codegen.language import INDEX, POINTER, Buffer, Expression, Function, below, builder, define, when
from fusewright.errors import UnsupportedError
from fusewright.ir import Dimension, Symbol, Value
from fusewright.ir.attributes import attribute_key, substitute_in, symbols_in
from fusewright.kernels.context import KERNELS, KernelContext
from fusewright.kernels.elementwise import store_all
from fusewright.kernels.fusion.composition import Fusion
from fusewright.kernels.scalar.casts import storage
from fusewright.lower.grouping import Step
from fusewright.machine import Machine


def symbols_of_step(step: Step) -> tuple[Symbol, ...]:
    types = [value.type for node in step.nodes for value in (*node.operands, *node.outputs)]
    return symbols_in((*types, *(symbol.dimension for node in step.nodes for symbol in node.symbols)))


@cache
def _placeholder(position: int, low: int, high: int) -> Dimension:
    return Symbol(f"size_{position}", low, high).dimension


def structure(step: Step) -> Hashable:
    """Equal for steps that can share one function, each passing it its own `symbols_of_step`.

    Fixed sizes are part of it, since they become strides and remainders in the code.
    """
    symbols = enumerate(symbols_of_step(step))
    renamed = {symbol: _placeholder(position, symbol.low, symbol.high) for position, symbol in symbols}
    numbers: dict[Value | None, Hashable] = {
        None: None,
        **{value: position for position, value in enumerate(step.inputs)},
    }
    parts: list[Hashable] = []
    for node in step.nodes:
        operands = tuple(numbers[value] if value in numbers else attribute_key(value.constant) for value in node.inputs)
        numbers.update({value: (len(parts), value.index) for value in node.outputs})
        attributes = {name: substitute_in(item, renamed) for name, item in node.attributes.items()}
        types = substitute_in(tuple(value.type for value in node.outputs), renamed)
        parts.append((node.op, attribute_key(attributes), operands, types))
    return substitute_in(tuple(value.type for value in step.inputs), renamed), tuple(parts), step.kind


def generate_step(step: Step, machine: Machine, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
    """Emits the step's code into the function being traced, whose symbols must be bound."""
    builder().machine = machine
    fusion = Fusion(dict(zip(step.inputs, inputs, strict=True)))
    # Kernels may assume that they have a result to compute.
    with when(has_results := below(0, sum(value.size for value in step.outputs))):
        if has_results is not False:
            _generate(step, machine, fusion, outputs)


def _generate(step: Step, machine: Machine, fusion: Fusion, outputs: Sequence[Buffer]) -> None:
    if step.anchor is None:
        return store_all(machine, fusion, step.outputs[0], outputs[0], step.nodes)
    if step.anchor.op not in KERNELS:
        raise UnsupportedError(f"{step.anchor.label} has no kernel")
    feeder = (
        KernelContext(machine, step.feeder.anchor, step.feeder.outputs[0], fusion)
        if step.feeder and step.feeder.anchor
        else None
    )
    context = KernelContext(
        machine,
        step.anchor,
        step.outputs[0],
        fusion,
        outputs,
        feeder,
        [fusion.buffers[value] for value in step.overwritable],
    )
    KERNELS[step.anchor.op].generate(context, **step.anchor.attributes)


def buffer_of(value: Value, pointer: Expression, fixed: bool = False) -> Buffer:
    return Buffer(pointer, storage(value.dtype), fixed=fixed)


def function_of(step: Step, machine: Machine, name: str) -> Function:
    """The step as a function of the workspace, its inputs, its outputs and `symbols_of_step`."""
    symbols, count = symbols_of_step(step), len(step.inputs) + len(step.outputs)

    def body(workspace: Expression, *arguments: Expression) -> None:
        builder().bound.update(zip(symbols, arguments[count:], strict=True))
        values = zip((*step.inputs, *step.outputs), arguments, strict=False)
        buffers = [buffer_of(value, pointer, fixed=value not in step.outputs) for value, pointer in values]
        extents = [(buffer, value.size) for buffer, value in zip(buffers, (*step.inputs, *step.outputs), strict=True)]
        first, checker = len(step.inputs), current_checker.get()
        updated = step.anchor is not None and step.anchor.op in KERNELS and KERNELS[step.anchor.op].updates_results
        with checker.kernel(extents[:first], extents[first:], updated) if checker else nullcontext(buffers) as buffers:
            generate_step(step, machine, buffers[:first], buffers[first:])

    return define(name, [POINTER] * (1 + count) + [INDEX] * len(symbols), body)
