"""Checked mode, for tests: kernels traced inside `checking()` test every load and store as they run.

Each buffer gets a descriptor, and each one that the kernel writes gets a shadow that says which bytes it has written.
An access first calls `check_access`, which records the first fault and turns a stray address into a harmless one.
"""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from enum import IntEnum
from functools import cache, partial
from itertools import islice

import numpy as np

from fusewright.codegen.language import (
    BYTE,
    INDEX,
    POINTER,
    THREAD,
    THREADS,
    Buffer,
    Effect,
    Expression,
    Function,
    Variable,
    builder,
    define,
    emit,
    first_lane,
    forever,
    leave,
    let,
    lift,
    local,
    loop,
    otherwise,
    scratch,
    select,
    stop,
    vectors,
    when,
)
from fusewright.ir import Dimension
from fusewright.machine.variants import Variant

Extents = Sequence[tuple[Buffer, Dimension]]
"""Buffers, each with its number of elements."""
Stored = Expression | None


class KernelFault(AssertionError):
    """A kernel broke one of the rules of checked mode."""


class Fault(IntEnum):
    OUTSIDE_ITS_BUFFER = 1
    READS_WHAT_WAS_NOT_WRITTEN = 2
    CHANGES_A_FINISHED_RESULT = 3
    READS_AN_OPERAND_THAT_THE_RESULT_HAS_REPLACED = 4
    LEAVES_A_RESULT_UNWRITTEN = 5
    WRITES_TO_AN_OPERAND = 6


class Field(IntEnum):
    """The words of a buffer's descriptor."""

    START = 0
    BYTES = 1
    THREAD_STRIDE = 2
    SHADOW = 3
    """How far the shadow lies from the buffer, or 0 for an operand, which is all written."""
    RESULT = 4
    """For an operand: the descriptor of the result, which may have taken its memory. Not 0 for a final result."""
    LOG = 5


class Log(IntEnum):
    """The words through which the checks speak to Python."""

    FAULT = 0
    SITE = 1
    OFFSET = 2
    BYTES = 3
    VARIANTS = 8
    HARMLESS = 256
    SIZE = 1024


def _check_access(*arguments: Expression) -> Expression:
    """`written` points at what a store is about to write. It is null for a load."""
    descriptor, address, size, site, thread, written = arguments
    fields, place = Buffer(descriptor, INDEX), address.to(INDEX)
    log, offset = Buffer(fields[Field.LOG].to(POINTER), INDEX), place - fields[Field.START]
    offset -= thread * fields[Field.THREAD_STRIDE]

    def refuse(condition: Expression, fault: Fault) -> None:
        with when(condition, rarely=True):
            with when(log[Log.FAULT].equals(0)):
                log[Log.FAULT], log[Log.SITE], log[Log.OFFSET] = int(fault), site, offset
                log[Log.BYTES] = fields[Field.BYTES]
            leave(log.address(Log.HARMLESS))

    def is_outside(words: Buffer, start: Expression) -> Expression:
        return (start < 0) | (start + size > words[Field.BYTES])

    def shadow(words: Buffer) -> Buffer:
        return Buffer((place + words[Field.SHADOW]).to(POINTER), BYTE)

    def any_byte(flags: Buffer, value: int) -> Expression:
        found, done = Variable(0, np.uint64), Variable(0)
        with forever():
            stop(done.value + 8 > size)
            found.value |= (flags + let(done.value)).view(np.uint64)[0] ^ 0x0101010101010101 * (1 - value)
            done.value += 8
        for byte in loop(let(size - done.value)):
            found.value |= (flags[let(done.value) + byte] ^ 1 - value).to(np.uint64)
        return found.value.differs(0)

    with when(size <= 0):
        leave(address)
    refuse(is_outside(fields, offset), Fault.OUTSIDE_ITS_BUFFER)
    is_store, result = written.to(INDEX).differs(0), fields[Field.RESULT]
    with when(fields[Field.SHADOW].equals(0)):
        refuse(is_store, Fault.WRITES_TO_AN_OPERAND)
        with when(result.differs(0)):
            other = Buffer(result.to(POINTER), INDEX)
            with when(~is_outside(other, place - other[Field.START])):
                refuse(any_byte(shadow(other), 1), Fault.READS_AN_OPERAND_THAT_THE_RESULT_HAS_REPLACED)
        leave(address)
    with when(is_store):
        for byte in loop(let(select(result.differs(0), size, 0))):
            changes = Buffer(address, BYTE)[byte].differs(Buffer(written, BYTE)[byte])
            refuse(shadow(fields)[byte].differs(0) & changes, Fault.CHANGES_A_FINISHED_RESULT)
        _fill(shadow(fields), let(size), 1)
    with otherwise():
        refuse(any_byte(shadow(fields), 0), Fault.READS_WHAT_WAS_NOT_WRITTEN)
    return address


@cache
def _access_checker() -> Function:
    return define("check_access", [POINTER, POINTER, INDEX, INDEX, INDEX, POINTER], _check_access, POINTER)


def _fill(flags: Buffer, count: Dimension, value: int) -> None:
    for offset in vectors(count // 16 * 16, 16):
        flags[offset] = value
    for offset in loop(count % 16):
        flags[count // 16 * 16 + offset] = value


class Checker:
    """Instruments the kernels of one `checking()`, and holds what they find."""

    def __init__(self) -> None:
        self.log = np.zeros(Log.SIZE, np.int64)
        self.sites: dict[str, int] = {}
        self.variants: dict[Variant, int] = {}

    @contextmanager
    def kernel(self, operands: Extents, results: Extents, updated: bool) -> Iterator[list[Buffer]]:
        """Around a kernel's body. Gives checked forms of its buffers, operands first.

        Results that are `updated` may change after they were first written.
        """
        state = builder()
        state.function.helpers.append(_access_checker())
        sizes = [count * buffer.dtype.itemsize for buffer, count in results]
        shadows = scratch(BYTE, sum(sizes))
        _fill(shadows, sum(sizes), 0)
        outputs = [self._describe(*extent, shadows + sum(sizes[:number])) for number, extent in enumerate(results)]
        inputs = [self._describe(*extent, None) for extent in operands]
        for descriptor in (*inputs, *([] if updated else outputs)):
            descriptor[Field.RESULT] = outputs[0].address().to(INDEX)
        state.instrumentation = self
        pairs = zip((*operands, *results), (*inputs, *outputs), strict=True)
        yield [replace(buffer, check=partial(self._check, descriptor)) for (buffer, _), descriptor in pairs]
        state.instrumentation, log = None, self._log()
        for offset in loop(sum(sizes)):
            with when(shadows[offset].equals(0) & log[Log.FAULT].equals(0), rarely=True):
                log[Log.FAULT], log[Log.SITE] = int(Fault.LEAVES_A_RESULT_UNWRITTEN), self._site()
                log[Log.OFFSET], log[Log.BYTES] = offset, sum(sizes)

    def allocate(self, allocate: Callable[[], Buffer], count: Dimension, thread_stride: Dimension) -> Buffer:
        """A checked form of what `allocate` gives. A second such piece of memory is its shadow."""
        with self._paused():
            buffer = allocate()
            shadow = None if buffer.fixed else Buffer(allocate().pointer, BYTE)
            descriptor = self._describe(replace(buffer, offset=0), count, shadow)
            descriptor[Field.THREAD_STRIDE] = thread_stride * buffer.dtype.itemsize
            if shadow:
                _fill(shadow, (count + thread_stride * (THREADS - 1)) * buffer.dtype.itemsize, 0)
        return replace(buffer, check=partial(self._check, descriptor))

    def count(self, variant: Variant) -> None:
        self._log()[Log.VARIANTS + self.variants.setdefault(variant, len(self.variants))] += 1

    def finish(self) -> None:
        for variant, number in self.variants.items():
            variant.count(int(self.log[Log.VARIANTS + number]))
        if fault := int(self.log[Log.FAULT]):
            what, site = Fault(fault).name.lower().replace("_", " "), list(self.sites)[self.log[Log.SITE]]
            raise KernelFault(f"a kernel {what}: byte {self.log[Log.OFFSET]} of {self.log[Log.BYTES]}, at {site}")

    def _log(self) -> Buffer:
        return Buffer(lift(self.log.ctypes.data).to(POINTER), INDEX)

    def _describe(self, buffer: Buffer, count: Dimension, shadow: Buffer | None) -> Buffer:
        descriptor, start = local(INDEX, len(Field)), buffer.address().to(INDEX)
        distance = shadow.address().to(INDEX) - start if shadow else 0
        words = start, count * buffer.dtype.itemsize, 0, distance, 0, self.log.ctypes.data
        for field, word in zip(Field, words, strict=True):
            descriptor[int(field)] = word
        return descriptor

    def _check(
        self, descriptor: Buffer, buffer: Buffer, address: Expression, count: Dimension, value: Stored
    ) -> Expression:
        written = lift(0, POINTER)
        if value is not None:
            with self._paused():
                copy = local(buffer.dtype, value.lanes)
                copy.store(0, value)
            written = copy.pointer
        numbers = [first_lane(number) for number in (count * buffer.dtype.itemsize, self._site(), THREAD.dimension)]
        # The check has the same effect as its load, so that the two leave a loop together.
        effect = Effect.GUARDED if buffer.fixed and value is None else Effect.ORDERED
        return emit("call", POINTER, 1, [descriptor.pointer, address, *numbers, written], "check_access", effect)

    def _site(self) -> int:
        """The number of the lines of Python that are being traced."""
        frames = (frame for frame, _ in traceback.walk_stack(None) if "codegen" not in frame.f_code.co_filename)
        lines = (f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" for frame in islice(frames, 6))
        return self.sites.setdefault(" < ".join(lines), len(self.sites))

    @contextmanager
    def _paused(self) -> Iterator[None]:
        builder().instrumentation = None
        yield
        builder().instrumentation = self


current_checker: ContextVar[Checker | None] = ContextVar("checker", default=None)


@contextmanager
def checking() -> Iterator[None]:
    """Compile and run inside this. It raises a `KernelFault` at its end if any kernel broke a rule.

    The code holds the address of this checker's log, so it must not run afterwards.
    """
    token = current_checker.set(checker := Checker())
    try:
        yield
    finally:
        current_checker.reset(token)
        checker.finish()
