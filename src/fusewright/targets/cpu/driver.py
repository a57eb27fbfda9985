"""The one native function that runs a whole program: it lays out memory, calls kernels, branches and loops."""

from __future__ import annotations

import time
from collections.abc import Hashable
from typing import Any

from fusewright import ops
from fusewright.codegen.language import (
    BYTE,
    INDEX,
    INT,
    POINTER,
    Buffer,
    Expression,
    Function,
    at_least,
    builder,
    call,
    clamp,
    define,
    leave,
    let,
    lift,
    when,
)
from fusewright.ir import Array, Dimension, Graph, Requirement, TensorType, Value
from fusewright.ir.attributes import symbols_in
from fusewright.ir.node import describe
from fusewright.ir.types import LARGEST_TENSOR_BYTES
from fusewright.lower import Program, Step
from fusewright.lower.generation import function_of, structure, symbols_of_step
from fusewright.lower.program import depends_on_data, padded, place_in_slot
from fusewright.machine import CACHE_LINE, Machine
from fusewright.targets.cpu import guards
from fusewright.targets.cpu.control import CONTROL
from fusewright.targets.cpu.interface import Status, Word
from fusewright.targets.cpu.runtime import report, reserve, words

TIMES_REGION = 0


class Arguments:
    """The words through which the entry and the driver speak: input sizes, then pointers, then shapes found late."""

    def __init__(self, graph: Graph) -> None:
        self.sizes = {symbol: position for position, symbol in enumerate(graph.input_symbols)}
        values = (*graph.inputs, *graph.outputs.values())
        self.pointers = {value: position for position, value in enumerate(values, len(self.sizes))}
        self.shapes: dict[Value, int] = {}
        self.count = len(self.sizes) + len(values)
        for value in graph.outputs.values():
            if depends_on_data(graph, value):
                self.shapes[value] = self.count
                self.count += value.rank

    def bind_sizes(self, arguments: Buffer) -> None:
        builder().bound.update({symbol: arguments[position] for symbol, position in self.sizes.items()})


class Driver:
    """Traces `run_model(workspace, weights, arguments)`, and gathers the kernels, weights and messages that it needs.

    If `timed`, it notes the time before each of the outermost steps and after the last.
    """

    def __init__(self, program: Program, machine: Machine, timed: bool = False) -> None:
        self.machine = machine
        self.kernels: dict[Hashable, Function] = {}
        self.weights: dict[int, tuple[int, Array]] = {}
        """By each array's identity: its offset, and the array."""
        self.weight_bytes, self.regions = 0, TIMES_REGION + 1
        self.messages: list[str] = []
        self.function = define("run_model", [POINTER] * 3, lambda *pointers: self._run_model(program, timed, *pointers))

    def _run_model(
        self, program: Program, timed: bool, workspace: Expression, weights: Expression, address: Expression
    ) -> None:
        self.workspace, self.weight_memory = workspace, Buffer(weights, BYTE)
        layout, arguments = Arguments(program.graph), Buffer(address, INDEX)
        layout.bind_sizes(arguments)
        given = {
            value: arguments[word].to(POINTER) for value, word in layout.pointers.items() if value not in layout.shapes
        }
        times = Buffer(reserve(workspace, TIMES_REGION, 16 * len(program.steps) + 16), INDEX) if timed else None
        pointers = self.run(program, given, checked_already=True, times=times)
        for value, word in layout.shapes.items():
            arguments[layout.pointers[value]] = pointers[value].to(INDEX)
            for axis, size in enumerate(value.shape):
                arguments[word + axis] = size

    def new_region(self) -> int:
        self.regions += 1
        return self.regions - 1

    def insist(self, condition: Any, message: str, first: Any = 0, second: Any = 0) -> None:
        """Fails unless the condition holds. `\\1` and `\\2` in the message stand for the two numbers."""
        with when(not condition if isinstance(condition, bool) else ~condition):
            report(self.workspace, Status.FAILED, first, second)
            self.end_with(message)

    def end_with(self, message: str) -> None:
        words(self.workspace)[Word.MESSAGE] = len(self.messages)
        self.messages.append(message)
        leave()

    def run(
        self, program: Program, given: dict[Value, Expression], checked_already: bool = False, times: Any = None
    ) -> dict[Value, Expression]:
        """Emits a program, from the addresses of its inputs. Returns the address of every value."""
        graph, pointers = program.graph, dict(given)
        pending: list[Any] = [*program.requirements, *guards.symbolic_types(program)]
        pending = self._check(pending, silently=checked_already)
        self._place_arena(program, pointers)
        for value in filter(
            graph.sizes_from, (*graph.inputs, *(node.output for node in graph.nodes if node.op is ops.constant_op))
        ):
            self._learn_sizes(graph, value, pointers)
        pending = self._check(pending)
        for number, step in enumerate((*program.steps, None)):
            if times:
                call("clock_gettime", lift(time.CLOCK_MONOTONIC, INT), times.address(2 * number), result=INT)
            if step is None:
                break
            pointers.update(
                {value: self._weight(value.constant) for value in step.inputs if value.constant is not None}
            )
            if step.anchor and step.anchor.op in CONTROL:
                CONTROL[step.anchor.op](self, step, pointers)
            else:
                self._call_kernel(step, pointers)
            if deciding := [value for value in step.outputs if graph.sizes_from(value)]:
                for value in deciding:
                    self._learn_sizes(graph, value, pointers)
                pending = self._check(pending)
        return pointers

    def _check(self, pending: list[Requirement | TensorType], silently: bool = False) -> list[Any]:
        """Checks the requirements and types whose sizes are known by now, and returns the others."""
        later = []
        for item in pending:
            if not guards.is_known(item.symbols if isinstance(item, Requirement) else symbols_in(item)):
                later.append(item)
            elif isinstance(item, Requirement) and not silently:
                self.insist(guards.holds(item), f"{item.subject}: \1 must {item.relation} \2", item.left, item.right)
            elif isinstance(item, TensorType) and not silently:
                self.insist(
                    guards.within_limits([item]),
                    f"a tensor of {item} is past the limit of {LARGEST_TENSOR_BYTES >> 30} GiB",
                )
        return later

    def _place_arena(self, program: Program, pointers: dict[Value, Expression]) -> None:
        end: Dimension = 0
        offsets: dict[Value, Dimension] = {}
        for slot in program.slots:
            sizes = list(dict.fromkeys(value.tensor.bytes for value in slot.values))
            largest: Any = max((size for size in sizes if isinstance(size, int)), default=0)
            for size in (size for size in sizes if not isinstance(size, int)):
                largest = at_least(size, largest)
            room = padded(let(largest))
            offsets |= {value: end + place_in_slot(value.tensor.bytes, room) for value in slot.values}
            end = let(end + room)
        if program.slots:
            arena = Buffer(reserve(self.workspace, self.new_region(), end), BYTE)
            pointers.update({value: arena.address(offset) for value, offset in offsets.items()})

    def _weight(self, array: Array) -> Expression:
        if id(array) not in self.weights:
            self.weights[id(array)] = self.weight_bytes, array
            self.weight_bytes += -(-array.nbytes // CACHE_LINE) * CACHE_LINE
        return self.weight_memory.address(self.weights[id(array)][0])

    def _learn_sizes(self, graph: Graph, value: Value, pointers: dict[Value, Expression]) -> None:
        for symbol, axis in graph.sizes_from(value):
            if axis is None:
                size = Buffer(pointers[value], INDEX)[0] if value.constant is None else lift(int(value.constant))
                if symbol.low == 0:
                    label = value.node.label if value.node else repr(value.name)
                    self.insist((size >= 0) & (size <= symbol.high), f"{label} gives \1, which is no valid size", size)
                builder().bound[symbol] = clamp(size, symbol.low, symbol.high)

    def _call_kernel(self, step: Step, pointers: dict[Value, Expression]) -> None:
        for value in step.outputs:
            if value not in pointers:
                pointers[value] = reserve(self.workspace, self.new_region(), value.tensor.bytes)
        if (key := structure(step)) not in self.kernels:
            self.kernels[key] = function_of(step, self.machine, f"kernel_{len(self.kernels)}")
        sizes = [symbol.dimension for symbol in symbols_of_step(step)]
        call(self.kernels[key], self.workspace, *(pointers[value] for value in (*step.inputs, *step.outputs)), *sizes)
        if self.kernels[key].can_fail:
            indexing = [node.label for node in step.nodes if node.op in INDEXING]
            with when(words(self.workspace)[Word.STATUS].differs(0)):
                self.end_with(" or ".join(dict.fromkeys(indexing)) or describe(step.kind, step.origins))


INDEXING = (ops.gather, ops.gather_elements, ops.checked_index, ops.scatter)
