"""Buffers and variables."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fusewright.codegen.language.code import POINTER, VOID, Effect, builder
from fusewright.codegen.language.control import THREAD, loop, mark, otherwise, when
from fusewright.codegen.language.indices import (
    THREADS,
    Ramp,
    below,
    each_lane,
    first_lane,
    lane_stride,
    let,
    ramp_in,
    same,
    summands,
)
from fusewright.codegen.language.values import Condition, Expression, Operand, emit, lift, shuffle, vector
from fusewright.ir import Array, Dimension, DType, Symbol
from fusewright.ir.dimensions import ceil_divide, substitute
from fusewright.machine import CACHE_LINE
from fusewright.machine.variants import variant

SHUFFLED_LOADS = variant("shuffled_loads", "Reads strided or repeated elements by whole vectors and shuffles.")
LINES_BETWEEN_THREADS = 65
"""More than a page, so that one core's prefetcher does not take the lines that another is writing."""


@dataclass(frozen=True, eq=False)
class Buffer:
    """Elements in memory. `buffer[offset]` reads or writes a scalar, or a vector if the offset involves a ramp.

    Reads of a `fixed` buffer, which does not change under them, are merged and lifted out of loops.
    """

    pointer: Expression
    dtype: DType
    offset: Dimension = 0
    fixed: bool = False
    check: Callable[[Buffer, Expression, Dimension, Expression | None], Expression] | None = None
    """In checked mode: takes an access's address, its count of elements and what it stores. Gives the address."""

    def __add__(self, offset: Dimension) -> Buffer:
        return Buffer(self.pointer, self.dtype, self.offset + offset, self.fixed, self.check)

    def address(self, offset: Dimension = 0) -> Expression:
        pointer = self.pointer
        for term in summands(self.offset + offset):
            pointer = emit("advance", POINTER, 1, [pointer, term], self.dtype.itemsize)
        return pointer

    def view(self, dtype: DTypeLike) -> Buffer:
        """The same memory as elements of another dtype."""
        return replace(self, pointer=self.address(), dtype=np.dtype(dtype), offset=0)

    def load(self, offset: Dimension, lanes: int = 1, count: Dimension | None = None) -> Expression:
        """Consecutive elements. Lanes from `count` on touch no memory, and hold zero."""
        operands = self._operands(offset, lanes, count, None)
        return emit("load", self.dtype, lanes, operands, effect=Effect.GUARDED if self.fixed else Effect.ORDERED)

    def load_for(self, index: Dimension, offset: Dimension) -> Expression:
        """Consecutive elements, one for each lane of the `index` that is in use."""
        return self.load(offset, used.lanes, used.count) if (used := ramp_in(index)) else self.load(offset)

    def store(self, offset: Dimension, value: Operand, lanes: int = 1, count: Dimension | None = None) -> None:
        value = lift(value, self.dtype, lanes)
        assert value.dtype == self.dtype, (value.dtype, self.dtype)
        address, *mask = self._operands(offset, value.lanes, count, value)
        emit("store", VOID, 1, [address, value, *mask], effect=Effect.ORDERED)

    def _operands(
        self, offset: Dimension, lanes: int, count: Dimension | None, stored: Expression | None
    ) -> list[Expression]:
        address, count = self.address(offset), lanes if count is None else count
        address = self.check(self, address, count, stored) if self.check else address
        return [address] if count == lanes else [address, first_lane(count)]

    def prefetch(self, offset: Dimension, write: bool = False) -> None:
        """Asks for an element to be cached. It need not exist."""
        emit("prefetch", VOID, 1, [self.address(offset)], write, Effect.ORDERED)

    def __getitem__(self, offset: Dimension) -> Expression:
        position = self.offset + offset
        lanes = ramp_in(position)
        if lanes is None or (stride := lane_stride(position, lanes)) == 0:
            return self.load(offset)
        if stride == 1:
            return self.load(offset, lanes.lanes, lanes.count)

        if (shuffled := self._shuffled(offset, lanes)) is not None:
            return shuffled

        def gathered() -> Expression:
            return vector([self.load(item - self.offset) for item in each_lane(position, lanes)])

        dense = stride is not None and same(stride, 1)
        if dense is False:
            return gathered()
        return choose(dense, lambda: self.load(offset, lanes.lanes, lanes.count), gathered, self.dtype, lanes.lanes)

    def _shuffled(self, offset: Dimension, lanes: Ramp) -> Expression | None:
        """If the lanes lie close together at fixed distances, loads the whole range and picks them from it."""
        if builder().machine is None or not isinstance(lanes.count, int):
            return None
        first, *others = (substitute(self.offset + offset, {lanes: lanes.start + lane}) for lane in range(lanes.count))
        distances = [0, *(item - first for item in others)]
        steps = [step for step in distances if isinstance(step, int)]
        low, span, width = min(steps), max(steps) - min(steps) + 1, lanes.lanes
        places, starts = [step - low for step in steps] + [0] * (width - lanes.count), [0]
        for place in sorted(places):
            if place >= starts[-1] + width:
                starts.append(min(place, span - width))  # The last load ends with the range.
        if len(steps) < lanes.count or not SHUFFLED_LOADS.wanted(2 * len(starts) <= lanes.count):
            return None
        mark(SHUFFLED_LOADS)
        result: Expression | None = None
        for start in starts:
            part = self.load(first + low + start - self.offset, width, min(width, span))
            picked = [
                place - start if 0 <= place - start < width else width + lane for lane, place in enumerate(places)
            ]
            result = shuffle(part, picked, part if result is None else result)
        return result

    def __setitem__(self, offset: Dimension, value: Operand) -> None:
        position = self.offset + offset
        if (lanes := ramp_in(position)) is None:
            self.store(offset, value)
        elif lane_stride(position, lanes) == 1:
            self.store(offset, value, lanes.lanes, lanes.count)
        else:
            for lane, item in enumerate(each_lane(position, lanes)):
                with when(lane == 0 or below(lane, lanes.count)):
                    self.store(item - self.offset, lift(value, self.dtype).lane(lane))


class Variable:
    """A register that can be assigned, through `value`."""

    def __init__(self, initial: Operand | None = None, dtype: DTypeLike | None = None, lanes: int = 1) -> None:
        if initial is not None:
            initial = lift(initial, np.dtype(np.int64 if dtype is None else dtype), lanes)
            dtype, lanes = initial.dtype, initial.lanes
        self.slot = emit("variable", np.dtype(dtype), lanes, effect=Effect.ORDERED)
        if initial is not None:
            self.value = initial

    @property
    def value(self) -> Expression:
        return emit("read", self.slot.dtype, self.slot.lanes, [self.slot], effect=Effect.ORDERED)

    @value.setter
    def value(self, new: Operand) -> None:
        emit("assign", VOID, 1, [self.slot, lift(new, self.slot.dtype, self.slot.lanes)], effect=Effect.ORDERED)


class BufferVariable:
    """A register that can be assigned one of several buffers of a dtype, through `value`."""

    def __init__(self, initial: Buffer) -> None:
        self._choices, self._pointer, self._choice = [initial], Variable(initial.address()), Variable(0)

    @property
    def value(self) -> Buffer:
        first = self._choices[0]
        return Buffer(self._pointer.value, first.dtype, check=first.check and partial(self._check, self._choice.value))

    @value.setter
    def value(self, new: Buffer) -> None:
        self._pointer.value, self._choice.value = new.address(), len(self._choices)
        self._choices.append(new)

    def _check(self, choice: Expression, buffer: Buffer, address: Expression, *access: Any) -> Expression:
        result = Variable(address)
        for number, source in enumerate(self._choices):
            with when(choice.equals(number)):
                result.value = source.check(buffer, address, *access) if source.check else address
        return result.value


def choose(
    condition: Condition, first: Callable[[], Any], second: Callable[[], Any], dtype: DType, lanes: int = 1
) -> Any:
    """Like `select`, but runs only the side that it takes."""
    if isinstance(condition, bool):
        return first() if condition else second()
    result = Variable(None, dtype, lanes)
    with when(condition):
        result.value = first()
    with otherwise():
        result.value = second()
    return result.value


def lane_by_lane(lanes: Ramp, dtype: DType, element: Callable[[dict[Symbol, Dimension]], Expression]) -> Expression:
    """A vector made by a scalar loop. `element` gets the substitution that picks one lane of the ramp."""
    parts = local(dtype, lanes.lanes)
    for lane in loop(lanes.count):
        parts[lane] = element({lanes: let(lanes.start + lane, lanes.limit)})
    return parts.load(0, lanes.lanes, lanes.count)


def _allocated(allocate: Callable[[], Buffer], count: Dimension, thread_stride: Dimension = 0) -> Buffer:
    instrumentation = builder().instrumentation
    return instrumentation.allocate(allocate, count, thread_stride) if instrumentation else allocate()


def local(dtype: DTypeLike, count: int) -> Buffer:
    """A small array on the stack."""
    kind = np.dtype(dtype)
    return _allocated(lambda: Buffer(emit("local", POINTER, 1, (), count * kind.itemsize, Effect.ORDERED), kind), count)


def scratch(dtype: DTypeLike, count: Dimension, per_thread: bool = False) -> Buffer:
    """Memory until the kernel ends. Ask outside `parallel`. If it is `per_thread`, each thread sees its own."""
    kind, state = np.dtype(dtype), builder()
    line = CACHE_LINE // kind.itemsize
    stride = let((ceil_divide(count, line) + LINES_BETWEEN_THREADS) * line) if per_thread else 0

    def allocate() -> Buffer:
        size = first_lane((count + stride * (THREADS - 1)) * kind.itemsize)
        pointer = emit("scratch", POINTER, 1, [size], state.scratch_count, Effect.ORDERED)
        state.scratch_count += 1
        state.function.can_fail = True
        return Buffer(pointer, kind, THREAD.dimension * stride)

    return _allocated(allocate, count, stride)


def table(array: Array) -> Buffer:
    """A small constant array."""
    return _allocated(
        lambda: Buffer(emit("table", POINTER, detail=array.tobytes()), array.dtype, fixed=True), array.size
    )
