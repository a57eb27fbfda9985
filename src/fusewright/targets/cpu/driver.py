"""The one native function that runs a whole program: it lays out memory, calls kernels, branches and loops."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from fusewright import ops
from fusewright.codegen.language import (
    BYTE,
    INDEX,
    POINTER,
    Buffer,
    Expression,
    Function,
    at_least,
    builder,
    call,
    clamp,
    define,
    let,
    lift,
    walk,
)
from fusewright.ir import Array, Dimension, Graph, Value
from fusewright.ir.origins import describe
from fusewright.lower import Program, Step
from fusewright.lower.generation import function_of, structure, symbols_of_step
from fusewright.lower.program import padded, place_in_slot
from fusewright.machine import Machine
from fusewright.runtime.failures import insist, leave_if_kernel_failed
from fusewright.runtime.layout import Layout, Output, Tensor, Word
from fusewright.runtime.words import Number, words
from fusewright.runtime.workspace import output_record, reserve
from fusewright.targets.cpu import guards
from fusewright.targets.cpu.control import CONTROL, Pointers
from fusewright.targets.cpu.input_check import check_function, describe_output
from fusewright.targets.cpu.weights import Weights
from fusewright.targets.progress import progress

INDEXING = (ops.gather, ops.gather_elements, ops.checked_index, ops.scatter)


class Driver:
    """Traces a model's `functions`, and gathers the weights and the regions of memory that they need.

    Each kernel goes to `add_kernel` as soon as it is traced, which must give it a name of its own. `times` has a row
    for each of `Program.all_steps`, to which a run adds the step's nanoseconds and the number of times that it ran.
    """

    def __init__(
        self, program: Program, machine: Machine, add_kernel: Callable[[Function], None], times: Array | None = None
    ) -> None:
        graph = program.graph
        self.program, self.machine, self.weights = program, machine, Weights()
        self.layout = Layout(len(graph.inputs), len(graph.outputs), len(graph.input_symbols))
        self._add_kernel = add_kernel
        self._kernels: dict[Hashable, Function] = {}
        steps = (step for step, _, _ in program.all_steps())
        self._timers = {} if times is None else dict(zip(steps, times, strict=True))
        self.functions = [check_function(program, self.layout), define("run_model", [POINTER] * 2, self._run_model)]

    def _run_model(self, workspace: Expression, inputs: Expression) -> None:
        graph, header = self.program.graph, words(workspace)
        self.workspace, self._weight_memory = workspace, Buffer(header[Word.WEIGHTS].to(POINTER), BYTE)
        for position, symbol in enumerate(graph.input_symbols):
            builder().bound[symbol] = header[self.layout.first_size + position]
        given = {
            value: words(inputs)[position * Tensor.WORDS + Tensor.DATA].to(POINTER)
            for position, value in enumerate(graph.inputs)
        }
        late = {}
        for position, value in enumerate(graph.outputs.values()):
            if graph.depends_on_data(value):
                late[position] = value
            else:
                given[value] = output_record(workspace, position)[Output.DATA].to(POINTER)
        pointers = self.run(self.program, given)
        for position, value in late.items():
            describe_output(workspace, position, value.tensor)
            output_record(workspace, position)[Output.DATA] = pointers[value].to(INDEX)

    def run(self, program: Program, given: Pointers) -> Pointers:
        """Emits a program, from the addresses of its inputs. Returns the address of every value."""
        graph, pointers, is_outermost = program.graph, dict(given), program is self.program
        pending: list[guards.Guarded] = [*program.requirements, *guards.symbolic_types(program)]
        if is_outermost:  # `check_inputs` has seen to the others.
            pending = [item for item in pending if not guards.can_be_checked(item)]
        pending = guards.check_known(self.workspace, pending)
        self._place_arena(program, pointers)
        for value in (*graph.inputs, *(node.output for node in graph.nodes if node.op is ops.constant_op)):
            self._learn_sizes(graph, value, pointers)
        pending = guards.check_known(self.workspace, pending)
        for step in progress(program.steps, "Generating kernels") if is_outermost else program.steps:
            for value in step.inputs:
                if value.constant is not None:
                    pointers[value] = self._weight_memory.address(self.weights.offset_of(value.constant))
            with self._timing(step):
                if step.anchor and step.anchor.op in CONTROL:
                    CONTROL[step.anchor.op](self, step, pointers)
                else:
                    self._call_kernel(step, pointers)
            if deciding := [value for value in step.outputs if graph.sizes_from(value)]:
                for value in deciding:
                    self._learn_sizes(graph, value, pointers)
                pending = guards.check_known(self.workspace, pending)
        return pointers

    @contextmanager
    def _timing(self, step: Step) -> Iterator[None]:
        start = call("read_clock", result=INDEX) if self._timers else None
        yield
        if start is not None:
            timer = words(lift(self._timers[step].ctypes.data))
            timer[0] += call("read_clock", result=INDEX) - start
            timer[1] += 1

    def _place_arena(self, program: Program, pointers: Pointers) -> None:
        end: Dimension = 0
        offsets: dict[Value, Dimension] = {}
        for slot in program.slots:
            sizes = list(dict.fromkeys(value.tensor.bytes for value in slot.values))
            largest: Number = max((size for size in sizes if isinstance(size, int)), default=0)
            for size in (size for size in sizes if not isinstance(size, int)):
                largest = at_least(size, largest)
            room = padded(let(largest))
            offsets |= {value: end + place_in_slot(value.tensor.bytes, room) for value in slot.values}
            end = let(end + room)
        if program.slots:
            arena = Buffer(reserve(self.workspace, self.layout.new_region(), end), BYTE)
            pointers.update({value: arena.address(offset) for value, offset in offsets.items()})

    def _learn_sizes(self, graph: Graph, value: Value, pointers: Pointers) -> None:
        for symbol, axis in graph.sizes_from(value):
            if axis is None:
                size = Buffer(pointers[value], INDEX)[0] if value.constant is None else lift(int(value.constant))
                if symbol.low == 0:
                    label = value.node.label if value.node else repr(value.name)
                    insist(
                        self.workspace,
                        (size >= 0) & (size <= symbol.high),
                        f"{label} gives \1, which is no valid size",
                        size,
                    )
                builder().bound[symbol] = clamp(size, symbol.low, symbol.high)

    def _call_kernel(self, step: Step, pointers: Pointers) -> None:
        for value in step.outputs:
            if value not in pointers:
                pointers[value] = reserve(self.workspace, self.layout.new_region(), value.tensor.bytes)
        kernel, sizes = self._kernel_of(step), [symbol.dimension for symbol in symbols_of_step(step)]
        call(kernel, self.workspace, *(pointers[value] for value in (*step.inputs, *step.outputs)), *sizes)
        if kernel.can_fail:
            indexing = " or ".join(dict.fromkeys(node.label for node in step.nodes if node.op in INDEXING))
            leave_if_kernel_failed(self.workspace, indexing or describe(step.kind, step.origins))

    def _kernel_of(self, step: Step) -> Function:
        if (key := structure(step)) not in self._kernels:
            self._kernels[key] = kernel = function_of(step, self.machine, "kernel")
            instructions = list(walk(kernel.body))
            regions = [item.detail + 1 for item in instructions if item.opcode == "scratch"]
            self.layout.scratch_regions = max([self.layout.scratch_regions, *regions])
            self._add_kernel(kernel)
            # The body is no longer needed. Emptying its blocks frees it at once, without the garbage collector.
            for block in (kernel.body, *(block for item in instructions for block in item.blocks)):
                block.instructions.clear()
        return self._kernels[key]
