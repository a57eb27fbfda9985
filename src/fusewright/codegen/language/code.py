"""The kernel IR, and the builder that tracing fills.

The IR is structured SSA. The builder merges equal pure instructions and lifts them out of loops as they
are made, so kernels may recompute freely and printers need no optimiser.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Protocol, TypeVar

import numpy as np

from fusewright.ir import Dimension, DType
from fusewright.ir.dimensions import Atom
from fusewright.machine import Machine
from fusewright.machine.variants import Variant

BOOL: DType = np.dtype(np.bool_)
BYTE: DType = np.dtype(np.uint8)
INT: DType = np.dtype(np.int32)
INDEX: DType = np.dtype(np.int64)
POINTER: DType = np.dtype("V8")
VOID: DType = np.dtype("V0")


class Effect(Enum):
    NONE = "may run anywhere"
    GUARDED = "gives the same result each time, but may run only where it would have anyway"
    ORDERED = "runs exactly where it stands"


@dataclass(eq=False)
class Block:
    """A list of instructions. `repeats` marks a loop's body, and `certain` one that runs at least once."""

    depth: int
    repeats: bool = False
    certain: bool = False
    sealed: bool = False
    """Nothing is lifted out of it."""
    open: bool = True
    instructions: list[Instruction] = field(default_factory=list)


class Instruction:
    """An operation and its result. `detail` is a constant part, and `blocks` are the bodies of control flow."""

    __slots__ = ("block", "blocks", "detail", "dtype", "lanes", "opcode", "operands")

    def __init__(self, opcode: str, dtype: DType, lanes: int = 1, operands: Sequence[Any] = (), detail: Any = None):
        self.opcode, self.dtype, self.lanes, self.operands, self.detail = opcode, dtype, lanes, operands, detail
        self.blocks: Sequence[Block] = ()
        self.block = _EVERYWHERE


_EVERYWHERE = Block(0)
Made = TypeVar("Made", bound=Instruction)


@dataclass(eq=False)
class Function:
    """A traced function. `can_fail` says whether callers must look for an error after it."""

    name: str
    parameters: list[Any]
    body: Block
    result: DType = VOID
    can_fail: bool = False
    helpers: list[Function] = field(default_factory=list)
    """Functions that only this one calls, to be printed with it."""
    variants: dict[str, None] = field(default_factory=dict)
    """The names of the variants in it, as an ordered set."""


def walk(block: Block) -> Iterator[Instruction]:
    """Each instruction, followed by those of its blocks."""
    pending = block.instructions[::-1]
    while pending:
        yield (instruction := pending.pop())
        for inner in reversed(instruction.blocks):
            pending += reversed(inner.instructions)


class Instrumentation(Protocol):
    """What checked mode adds to a trace."""

    def allocate(self, allocate: Callable[[], Any], count: Dimension, thread_stride: Dimension) -> Any: ...

    def count(self, variant: Variant) -> None: ...


class Builder:
    """The state of one trace. `evaluate` emits the arithmetic of an index."""

    def __init__(self, function: Function, evaluate: Callable[[Dimension], Any]) -> None:
        self.function, self.evaluate = function, evaluate
        self.machine: Machine | None = None
        """The processor, while a CPU's kernel is traced."""
        self.instrumentation: Instrumentation | None = None
        self.blocks = [function.body]
        self.bound: dict[Atom, Any] = {}
        """The instruction that holds each symbol's value."""
        self.scratch_count = 0
        self.last_choice: Instruction | bool = False
        self._known: dict[Hashable, Any] = {}

    def add(self, instruction: Made, effect: Effect) -> Made:
        depth = len(self.blocks) - 1
        if effect is not Effect.ORDERED:
            operands = instruction.operands
            key = (instruction.opcode, instruction.dtype, instruction.lanes, instruction.detail, *map(id, operands))
            if (known := self._known.get(key)) is not None and known.block.open:
                return known
            self._known[key] = instruction
            for block in self.blocks[depth : max([item.block.depth for item in operands], default=0) : -1]:
                if block.sealed or not (block.certain or effect is Effect.NONE):
                    break
                depth = block.depth - 1 if block.repeats else depth
        instruction.block = self.blocks[depth]
        instruction.block.instructions.append(instruction)
        return instruction

    def intern(self, key: Hashable, instruction: Made) -> Made:
        """One object for each constant, so that instructions on equal constants merge."""
        return self._known.setdefault(key, instruction)

    @contextmanager
    def nested(self, *, repeats: bool = False, certain: bool = False, sealed: bool = False) -> Iterator[Block]:
        self.blocks.append(block := Block(len(self.blocks), repeats, certain, sealed))
        yield block
        self.blocks.pop().open = False


_current: ContextVar[Builder] = ContextVar("builder")
builder = _current.get


@contextmanager
def building(state: Builder) -> Iterator[Builder]:
    token = _current.set(state)
    try:
        yield state
    finally:
        _current.reset(token)
