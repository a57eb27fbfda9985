"""Turns a step into the source of a Triton kernel."""

from __future__ import annotations

from dataclasses import dataclass

from fusewright.codegen.language import BOOL, BYTE, INDEX, POINTER, Expression, Instruction, builder, define, walk
from fusewright.codegen.triton.printing import Printer, base_pointer, first_dependent
from fusewright.ir import Array, Dimension, DType, Symbol, Value
from fusewright.kernels.fusion.composition import Fusion
from fusewright.kernels.scalar.casts import storage
from fusewright.lower import Program, Step
from fusewright.lower.generation import buffer_of, structure, symbols_of_step
from fusewright.targets.cuda.kernels import KERNELS, elementwise
from fusewright.targets.cuda.kernels.context import Gpu, Grid, KernelContext
from fusewright.targets.cuda.kernels.factors import HALVES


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
    warps: int
    stages: int
    can_fail: bool


def _is_weight(value: Value) -> bool:
    return value.constant is not None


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
    names: dict[Instruction, str] = dict(zip(function.parameters, [*pointers, *numbers], strict=True))
    for item in walk(function.body):
        if item.opcode == "load" and item.dtype in HALVES.values():  # Tensor cores must be fed without a cast.
            pointers[names[base_pointer(item.operands[0])]] = item.dtype
    weights = {pointer for value, pointer in zip(values, function.parameters, strict=False) if _is_weight(value)}
    wait_at = first_dependent(function.body, weights) if gpu.overlaps_launches else None
    printer = Printer(function.body, names, wait_at)
    pointers |= {f"table_{position}": table.dtype for position, table in enumerate(printer.tables)} | {"failure": INDEX}
    name = f"{step.kind}_kernel"
    widening = [f"    {number} = {number}.to(tl.int64)" for number in numbers]
    text = "\n".join([f"def {name}({', '.join([*pointers, *numbers])}):", *widening, printer.text, ""])
    launch = (grid.programs, grid.launches, grid.warps, grid.stages)
    return KernelSource(name, text, pointers, numbers, printer.tables, symbols, *launch, function.can_fail)


def generate_all(program: Program, gpu: Gpu) -> dict[Step, KernelSource]:
    """The kernel of each step that has anything to compute. Equal steps share theirs."""
    keys = {
        step: (structure(step), symbols_of_step(step), *map(_is_weight, step.inputs))
        for step in program.steps
        if any(value.size != 0 for value in step.outputs)
    }
    kernels = {key: generate(step, gpu) for key, step in {key: step for step, key in keys.items()}.items()}
    return {step: kernels[key] for step, key in keys.items()}
