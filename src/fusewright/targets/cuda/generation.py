"""Turns a step into the source of a Triton kernel."""

from __future__ import annotations

from dataclasses import dataclass

from fusewright.codegen.language import BOOL, BYTE, INDEX, POINTER, Expression, builder, define
from fusewright.codegen.triton.printing import Printer
from fusewright.ir import Array, Dimension, DType, Symbol
from fusewright.kernels.fusion.composition import Fusion
from fusewright.kernels.scalar.casts import storage
from fusewright.lower import Program, Step
from fusewright.lower.generation import buffer_of, structure, symbols_of_step
from fusewright.targets.cuda.kernels import KERNELS, elementwise
from fusewright.targets.cuda.kernels.context import Gpu, Grid, KernelContext


def element_type(dtype: DType) -> DType:
    """What a kernel's pointer to elements of `dtype` points to."""
    return BYTE if dtype == BOOL else storage(dtype)


@dataclass(frozen=True, eq=False)
class KernelSource:
    """The text of a function `name`, to be launched `launches` times as so many `programs`.

    It takes the `pointers` (its step's inputs and outputs, the `tables`, and where to report a failure), and then
    the `numbers` (the `symbols`, and which launch this is).
    """

    name: str
    text: str
    pointers: dict[str, DType]
    numbers: list[str]
    tables: list[Array]
    symbols: tuple[Symbol, ...]
    programs: Dimension
    launches: Dimension
    can_fail: bool


def generate(step: Step, gpu: Gpu) -> KernelSource:
    values, symbols, grid = (*step.inputs, *step.outputs), symbols_of_step(step), Grid()
    pointers = {
        f"{role}_{position}": element_type(value.dtype)
        for role, group in (("input", step.inputs), ("output", step.outputs))
        for position, value in enumerate(group)
    }
    numbers = [*(f"size_{position}" for position in range(len(symbols))), "launch"]

    def body(*arguments: Expression) -> None:
        builder().bound.update(zip((*symbols, grid.launch), arguments[len(values) :], strict=True))
        pairs = zip(values, arguments, strict=False)
        buffers = {value: buffer_of(value, pointer, fixed=value not in step.outputs) for value, pointer in pairs}
        fusion, outputs = Fusion({value: buffers[value] for value in step.inputs}), [*map(buffers.get, step.outputs)]
        context = KernelContext(gpu, step.anchor or step.nodes[-1], step.outputs[0], fusion, outputs, grid=grid)  # type: ignore[arg-type]
        if step.anchor:
            KERNELS[step.anchor.op].generate(context, **step.anchor.attributes)
        else:
            elementwise.store_all(context)

    function = define(step.kind, [POINTER] * len(values) + [INDEX] * len(numbers), body)
    printer = Printer(function.body, dict(zip(function.parameters, [*pointers, *numbers], strict=True)))
    pointers |= {f"table_{position}": table.dtype for position, table in enumerate(printer.tables)} | {"failure": INDEX}
    name = f"{step.kind}_kernel"
    widening = [f"    {number} = {number}.to(tl.int64)" for number in numbers]
    text = "\n".join([f"def {name}({', '.join([*pointers, *numbers])}):", *widening, printer.text, ""])
    return KernelSource(
        name, text, pointers, numbers, printer.tables, symbols, grid.programs, grid.launches, function.can_fail
    )


def generate_all(program: Program, gpu: Gpu) -> dict[Step, KernelSource]:
    """The kernel of each step that has anything to compute. Equal steps share theirs."""
    keys = {step: structure(step) for step in program.steps if any(value.size != 0 for value in step.outputs)}
    kernels = {key: generate(step, gpu) for key, step in {key: step for step, key in keys.items()}.items()}
    return {step: kernels[key] for step, key in keys.items()}
