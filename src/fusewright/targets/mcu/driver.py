"""The function that runs a whole graph. Calls that go by the row are listed in a table, with their offsets."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from fusewright import ops
from fusewright.codegen.c.intrinsics import WORD
from fusewright.codegen.language import (
    BYTE,
    INDEX,
    POINTER,
    Buffer,
    Expression,
    Variable,
    call,
    define,
    let,
    lift,
    loop,
    table,
    when,
)
from fusewright.ir import Dimension, DType, Graph, Value, subgraphs
from fusewright.ir.state import initial_value, state_pairs
from fusewright.lower.generation import structure
from fusewright.targets.mcu.control import CONTROL, Body, control_bytes
from fusewright.targets.mcu.lower.arena import plan_arena
from fusewright.targets.mcu.lower.functions import function_of_task
from fusewright.targets.mcu.lower.pipeline import lower_to_tasks
from fusewright.targets.mcu.lower.schedule import Call
from fusewright.targets.mcu.lower.tasks import PADDING, Task, Use, bytes_of
from fusewright.targets.mcu.source import Source


class OutOfReach(Exception):
    """An offset is too large for the tables."""


def _updated_state(graph: Graph) -> dict[Value, Value]:
    """For each output that is new state, the input that it replaces."""
    pairs = state_pairs(graph)
    return {graph.outputs[pairs[value.name]]: value for value in graph.inputs if value.name in pairs}


@dataclass
class Driver:
    """Adds graphs and their kernels to `source`. Tables hold offsets as `offset_dtype`."""

    source: Source
    offset_dtype: DType
    kernels: dict[Hashable, str] = field(default_factory=dict)
    functions: dict[Task, str] = field(default_factory=dict)
    bodies: dict[Task, dict[str, Body]] = field(default_factory=dict)
    can_fail: bool = False

    def add(self, graph: Graph, outermost: bool = True) -> Body:
        """Adds a function of the arena and the status. That of a subgraph takes the addresses of its inputs too."""
        graph, tasks = lower_to_tasks(graph, has_dsp=self.source.spelling is not None)
        for task in tasks:
            self._prepare(task)
        arena = plan_arena(
            tasks, graph.inputs if outermost else (), list(graph.outputs.values()), _updated_state(graph)
        )
        body = Body(f"run_{len(self.source.functions)}", graph, arena)
        spans = (use.row_bytes * use.parts for task in tasks for use in task.sources if use.parts > 1)
        if max([arena.bytes, *spans, *(task.calls for task in tasks), len(tasks)]) >= np.iinfo(self.offset_dtype).max:
            raise OutOfReach
        parameters = [POINTER] * (2 if outermost else 2 + len(graph.inputs))
        self.source.add(define(body.name, parameters, lambda *pointers: _Run(self, body, *pointers).emit()))
        return body

    def add_reset(self, body: Body) -> str:
        """Adds a function of the arena that gives all state its initial value, and returns its name."""

        def reset(memory: Expression) -> None:
            for value in _updated_state(body.graph).values():
                initial = np.frombuffer(initial_value(body.graph, value).tobytes(), BYTE)
                for byte in loop(len(initial)):
                    content = int(initial[0]) if np.all(initial == initial[0]) else table(initial)[byte]
                    Buffer(memory, BYTE)[body.arena.offsets[value] + byte] = content

        return self.source.add(define("reset_state", [POINTER], reset)).function.name

    def _prepare(self, task: Task) -> None:
        anchor = task.step.anchor
        if anchor and anchor.op in CONTROL:
            self.bodies[task] = {name: self.add(body, outermost=False) for name, body in subgraphs(anchor).items()}
            task.scratch = control_bytes(self.bodies[task])
            self.can_fail |= anchor.op is ops.fail
            return
        key = structure(task.step), task.calls
        if key not in self.kernels:
            self.kernels[key] = f"{task.step.kind}_{len(self.source.functions)}"
            self.can_fail |= self.source.add(function_of_task(task, self.kernels[key], self.offset_dtype)).can_fail
        self.functions[task] = self.kernels[key]
        task.scratch = self.source.functions[self.kernels[key]].scratch_bytes


class _Run:
    """Traces the calls of one graph."""

    def __init__(self, driver: Driver, body: Body, memory: Expression, status: Expression, *inputs: Expression) -> None:
        self.driver, self.memory, self.status = driver, memory, status
        self.arena, self.state = body.arena, _updated_state(body.graph)
        self.outside: Mapping[Value, Expression] = dict(zip(body.graph.inputs, inputs, strict=False))

    def emit(self) -> None:
        timed, copies, start = list(enumerate(self.arena.schedule.calls)), self.arena.schedule.copies, 0
        for update in sorted(copies, key=copies.__getitem__):
            self._calls(timed[start : copies[update] + 1])
            self._copy_state(update)
            start = copies[update] + 1
        self._calls(timed[start:])

    def _copy_state(self, update: Value) -> None:
        words, rest = divmod(bytes_of(update), WORD.itemsize)
        source, target = (Buffer(self.memory, BYTE) + self.arena.offsets[x] for x in (update, self.state[update]))
        for word in loop(words):
            target.view(WORD)[word] = source.view(WORD)[word]
        for byte in range(4 * words, 4 * words + rest):
            target[byte] = source[byte]

    def _calls(self, timed: Sequence[tuple[int, Call]]) -> None:
        for by_rows, calls in itertools.groupby(timed, lambda item: item[1][0].calls > 1):
            if by_rows:
                self._from_table([(task, self._entry(time, task, number)) for time, (task, number) in calls])
                continue
            for time, (task, number) in calls:
                entry = self._entry(time, task, number)
                count = 2 + len(task.reads) + len(task.writes)
                window = table(np.array(entry[count:], self.driver.offset_dtype)) if task.window else None
                self._call(task, entry[:count], window)

    def _entry(self, time: int, task: Task, number: int) -> list[int]:
        """The offset of the scratch memory, the number of the call, then the offset of each row that it touches."""
        uses, absent = (*task.reads, *task.writes, *filter(None, [task.window])), np.iinfo(self.driver.offset_dtype).max
        rows = (absent if row == PADDING else self.arena.offset(use, row) for use in uses for row in use.rows(number))
        return [self.arena.offsets.get(time, 0), number, *rows]

    def _varying(self, task: Task) -> list[bool]:
        """Which of an entry's numbers before the window's go into the table."""
        kept = self.driver.source.functions[self.driver.functions[task]].kept
        rows = (use.parts > 1 for use in (*task.reads, *task.writes))
        return [0 in kept, 2 in kept, *rows]

    def _from_table(self, calls: Sequence[tuple[Task, list[int]]]) -> None:
        examples = dict(calls)
        numbers = {task: number for number, task in enumerate(examples)}
        varying = {task: self._varying(task) for task in examples}

        def stored(task: Task, entry: list[int]) -> list[int]:
            return [numbers[task], *itertools.compress(entry, itertools.chain(varying[task], itertools.repeat(True)))]

        entries = table(
            np.array([item for task, entry in calls for item in stored(task, entry)], self.driver.offset_dtype)
        )
        position = Variable(0, WORD)
        for _ in loop(len(calls)):
            here = entries + let(position.value.to(INDEX))
            for task, example in examples.items():
                with when(here[0].equals(numbers[task])):
                    places = itertools.count(1)
                    pairs = zip(example, varying[task], strict=False)
                    fields = [let(here[next(places)].to(INDEX)) if varies else item for item, varies in pairs]
                    self._call(task, fields, here + next(places))
                    position.value += len(stored(task, example))

    def _base(self, use: Use) -> Expression:
        constant = use.value.constant
        return self.outside.get(use.value, self.memory) if constant is None else table(constant).pointer

    def _call(self, task: Task, fields: Sequence[Dimension], window: Buffer | None) -> None:
        scratch, number, *offsets = fields
        room = Buffer(self.memory, BYTE) + scratch
        uses = (*task.reads, *task.writes)
        pointers = [Buffer(self._base(use), BYTE).address(offset) for use, offset in zip(uses, offsets, strict=True)]
        if task in self.driver.bodies and task.step.anchor:
            places = {use.value: pointer for use, pointer in zip(uses, pointers, strict=True)}
            return CONTROL[task.step.anchor.op](task.step, self.driver.bodies[task], places, room, self.status)
        if task.window and window:
            pointers += [self._base(task.window), window.address()]
        call(self.driver.functions[task], room.address(), self.status, lift(number, WORD), *pointers)
