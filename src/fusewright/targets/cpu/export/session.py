"""One call of an exported model, in generated code: it adds the state to the caller's inputs, and keeps the results.

It follows a `StatePlan` as `targets/state/session.py` does in Python. A model without state has an empty plan.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import cast

import numpy as np

from fusewright.codegen.language import (
    BOOL,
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
    local,
    loop,
    table,
    when,
)
from fusewright.ir import Dimension, TensorType
from fusewright.ir.attributes import symbols_in
from fusewright.ir.dimensions import LARGEST_SIZE
from fusewright.ir.types import LARGEST_TENSOR_BYTES
from fusewright.runtime import held_tensors
from fusewright.runtime.failures import has_failed, insist
from fusewright.runtime.held_tensors import Held
from fusewright.runtime.layout import Layout, Output, Tensor, Word
from fusewright.runtime.words import copy_bytes, leave_if, null, words
from fusewright.runtime.workspace import output_record, reserve
from fusewright.targets.cpu.guards import PAST_THE_LIMIT
from fusewright.targets.cpu.input_check import bind_sizes
from fusewright.targets.cpu.weights import Weights
from fusewright.targets.state.plan import Cache, State, StatePlan

STARTED, FLAG, LENGTHS = range(3)
"""A session's first words. Each cache's length is followed by a 0, and so is the shape of its empty marker."""


class Session:
    """After those words come a `Tensor` for each of the model's inputs, and a `Held` for each result and each cache."""

    def __init__(self, plan: StatePlan, layout: Layout, weights: Weights) -> None:
        self.plan, self.result_count = plan, layout.outputs
        members = [member for cache in plan.caches for member in cache.members]
        self._held_of_state = [
            self.result_count + members.index(place) if place in members else len(plan.outputs) + place
            for place in range(len(plan.states))
        ]
        self._first_tensor = LENGTHS + 2 * len(plan.caches)
        self._first_held = self._first_tensor + layout.inputs * Tensor.WORDS
        self.held_count = self.result_count + len(members)
        self.words = self._first_held + self.held_count * Held.WORDS
        initial = {state.name: plan.defaults[state.name] for state in plan.states if state.name in plan.defaults}
        self._initial = {name: (weights.offset_of(array), array.shape) for name, array in initial.items()}

    def functions(self) -> list[Function]:
        """`run_session` takes a workspace, the session's words, and the caller's inputs and outputs."""
        start = [define("start_session", [POINTER] * 3, self._start)] if self.plan.states else []
        caches = held_tensors.functions() if self.plan.caches else []
        return [*caches, *start, define("run_session", [POINTER] * 4, self._run)]

    def held(self, session: Buffer, number: Dimension) -> Buffer:
        return session + self._first_held + number * Held.WORDS

    def _state(self, session: Buffer, place: int) -> Buffer:
        return self.held(session, self._held_of_state[place])

    def _update(self, session: Buffer, place: int) -> Buffer:
        return self.held(session, len(self.plan.outputs) + place)

    def _caches(self, session: Buffer) -> Iterator[tuple[Cache, Buffer]]:
        """Each with the word of its length."""
        return ((cache, session + LENGTHS + 2 * number) for number, cache in enumerate(self.plan.caches))

    def _make_room(
        self, workspace: Expression, session: Buffer, cache: Cache, kept: Expression, needed: Expression
    ) -> None:
        for member in cache.members:
            item_bytes = self.plan.states[member].type.dtype.itemsize
            call("make_room", workspace, self._state(session, member).address(), cache.axis, item_bytes, kept, needed)
        leave_if(has_failed(workspace))

    def _start(self, workspace: Expression, address: Expression, inputs: Expression) -> None:
        """Gives each state its initial value. Its open sizes come from the inputs, or else are 1."""
        session = words(address)
        bind_sizes(cast("dict[str, TensorType]", self.plan.inputs), workspace, inputs)
        for place, state in enumerate(self.plan.states):
            self._initialise(workspace, self._state(session, place), state)
        for cache, length in self._caches(session):
            length[0] = self._state(session, cache.members[0])[Held.SHAPE + cache.axis]
            self._make_room(workspace, session, cache, length[0], length[0] + 1)

    def _initialise(self, workspace: Expression, held: Buffer, state: State) -> None:
        offset, shape = self._initial.get(state.name, (None, state.first_shape))
        for symbol in symbols_in(tuple(shape)):
            builder().bound.setdefault(symbol, lift(1))
        sizes = [at_least(lift(size), 0) for size in shape]
        elements = math.prod((size.to(np.float64) for size in sizes), start=lift(1, np.dtype(np.float64)))
        insist(workspace, elements <= LARGEST_TENSOR_BYTES, f"the state {state.name!r} would be {PAST_THE_LIMIT}")
        size = math.prod(sizes, start=lift(state.type.dtype.itemsize))
        data = reserve(workspace, held + Held.CURRENT, size)
        if offset is None:
            held_tensors.clear_bytes(data, size)
        else:
            copy_bytes(data, words(workspace)[Word.WEIGHTS] + offset, size)
        held[Held.RANK] = len(sizes)
        for axis, length in enumerate(sizes):
            held[Held.SHAPE + axis] = length

    def _is_later_call(self, session: Buffer) -> Expression:
        lengths = [length[0] for _, length in self._caches(session)] or [
            self._state(session, place)[Held.SHAPE + state.growing_axis]
            for place, state in enumerate(self.plan.states)
            if state.growing_axis is not None
        ]
        return sum(lengths, lift(0)).to(BOOL)

    def _arguments(self, session: Buffer, inputs: Expression) -> Expression:
        plan, first = self.plan, session + self._first_tensor
        copy_bytes(first.address(), inputs, 8 * Tensor.WORDS * len(plan.inputs))
        tensors = (first + position * Tensor.WORDS for position in itertools.count(len(plan.inputs)))
        if plan.flag is not None:
            session[FLAG] = self._is_later_call(session).to(INDEX)
            ones = table(np.ones(len(plan.flag) + 1, np.int64))
            held_tensors.describe(next(tensors), session.address(FLAG), ones.address(), len(plan.flag))
        for place in range(len(plan.states)):
            held_tensors.describe_held(next(tensors), self._state(session, place))
        for _, length in self._caches(session):
            held_tensors.describe(next(tensors), null(), length.address(), 2)
        return first.address()

    def _placement(self, workspace: Expression, cache: Cache, length: Expression) -> tuple[Buffer, Expression]:
        """Where each batch entry's new positions start, followed by the new length; and the number of starts."""
        if cache.placement is not None:
            output = output_record(workspace, len(self.plan.outputs) + cache.placement)
            return words(output[Output.DATA]), output[Output.SHAPE] - 1
        placement, added = local(INDEX, 2), output_record(workspace, len(self.plan.outputs) + cache.members[0])
        placement[0], placement[1] = length, length + added[Output.SHAPE + cache.axis]
        return placement, lift(1)

    def _run(self, workspace: Expression, address: Expression, inputs: Expression, outputs: Expression) -> None:
        plan, session = self.plan, words(address)
        if plan.states:
            with when(session[STARTED].equals(0)):
                call("start_session", workspace, address, inputs)
                leave_if(has_failed(workspace))
        arguments = self._arguments(session, inputs)
        for function, prepare in ("check_inputs", held_tensors.provide), ("run_model", held_tensors.collect):
            call(function, workspace, arguments)
            leave_if(has_failed(workspace))
            for number in loop(self.result_count):
                prepare(workspace, self.held(session, number), output_record(workspace, number))
        placements = []
        for cache, length in self._caches(session):
            starts, count = self._placement(workspace, cache, length[0])
            end = clamp(starts[let(count)], 0, LARGEST_SIZE)
            self._make_room(workspace, session, cache, length[0], end)
            placements.append((starts, count, end))
        self._commit(workspace, session)
        for (cache, length), (starts, count, end) in zip(self._caches(session), placements, strict=True):
            for member in cache.members:
                tensors = self._state(session, member).address(), self._update(session, member).address()
                item_bytes = plan.states[member].type.dtype.itemsize
                call("append_positions", *tensors, cache.axis, item_bytes, length[0], starts.address(), count, end)
            length[0] = end
        for number in loop(len(plan.outputs)):
            held_tensors.describe_held(words(outputs) + number * Tensor.WORDS, self.held(session, number))

    def _commit(self, workspace: Expression, session: Buffer) -> None:
        written_once = np.zeros(self.result_count + 1, np.int64)
        written_once[len(self.plan.outputs) :][: len(self.plan.states)] = [
            state.written_once for state in self.plan.states
        ]
        for number in loop(self.result_count):
            with when((table(written_once)[number] & session[FLAG]).equals(0)):
                held_tensors.commit(self.held(session, number), output_record(workspace, number))
        session[STARTED] = 1
