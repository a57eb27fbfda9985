"""Finds single steps of LSTM, GRU and RNN cells by their elementwise arithmetic.

A first state of zeros or ones may have been simplified away, so the patterns have alternatives without it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fusewright import ops
from fusewright.ir import DType, Graph, Value
from fusewright.ops.recurrent import Activation
from fusewright.rewrite import Match, Pattern, as_query, either
from fusewright.rules.recurrence.affine import (
    Affine,
    AffineReader,
    before_reshapes,
    is_all,
    row_count,
    same_matrix,
    stretches,
)

GATE_ACTIVATIONS = (ops.sigmoid, ops.hard_sigmoid)
CELL_ACTIVATIONS = (ops.tanh, ops.relu)
DTYPES = (np.float32, np.float16)
"""Few runtimes have recurrent layers for other dtypes, so rolling those would break a saved model."""


def _gate(pattern: Pattern) -> Pattern:
    return pattern.where(lambda value: value.op in GATE_ACTIVATIONS, "a gate")


def _activated(pattern: Pattern) -> Pattern:
    return pattern.where(lambda value: value.op in CELL_ACTIVATIONS, "an activation")


def ones(pattern: Pattern) -> Pattern:
    return pattern.where(lambda value: is_all(value, 1), "all ones")


def _kept(gate: Pattern, previous: Pattern, term: Pattern) -> Pattern:
    return either(gate * previous, gate).named(term)


def _previous(match: Match, dtype: DType) -> Value | None:
    """The state that a step starts from, unless it is zero and gone."""
    if match["previous"] is not None:
        return before_reshapes(match["previous"])
    return match["kept"] and ops.constant(1, dtype)


@as_query
def gated(gate: Pattern, x: Pattern) -> Pattern:
    return _gate(gate) * x


@as_query
def memory_update(admit: Pattern, candidate: Pattern, keep: Pattern, previous: Pattern, kept: Pattern) -> Pattern:
    admitted = _gate(admit) * _activated(candidate)
    return either(_kept(_gate(keep), previous, kept) + admitted, admitted)


@as_query
def blend_that_keeps(update: Pattern, candidate: Pattern, previous: Pattern, kept: Pattern, one: Pattern) -> Pattern:
    update, candidate = _gate(update), _activated(candidate)
    admitted = (ones(one) - update) * candidate
    towards = either(previous - candidate, -candidate)
    return either(admitted + _kept(update, previous, kept), update * towards + candidate, admitted)


@as_query
def blend_that_admits(update: Pattern, candidate: Pattern, previous: Pattern, kept: Pattern, one: Pattern) -> Pattern:
    update, candidate = update.where(lambda value: value.op is ops.sigmoid, "a sigmoid"), _activated(candidate)
    admitted = update * candidate
    return either(
        admitted + _kept(ones(one) - update, previous, kept),
        previous + update * (candidate - previous),
        previous.where(lambda value: is_all(value, 0), "all zeros") + admitted,
        admitted,
    )


@dataclass(eq=False)
class Step:
    """One application of a cell.

    `gates` are in a layer's order, and None where they are not needed. A GRU's candidate counts as two: the part
    beside the reset gate, and the part that it scales. `admits` marks an update gate that is open for the candidate.
    """

    cell: str
    activations: tuple[Activation, ...]
    gates: Sequence[Affine | None]
    result: Value
    hidden: Value | None = None
    memory: Value | None = None
    previous_hidden: Value | None = None
    previous_memory: Value | None = None
    reset_after: bool | None = None
    admits: bool = False

    @property
    def form(self) -> Hashable:
        return self.cell, self.activations, self.admits, self.width

    @property
    def width(self) -> int:
        width = self.result.shape[-1]
        assert isinstance(width, int)
        return width


def find_steps(graph: Graph) -> Iterator[Step]:
    """Everything that could be a step, in the order of the graph. Only a chain of them is evidence of a layer."""
    reader = AffineReader()
    for node in graph.nodes:
        value = node.output
        if node.op in (ops.add, ops.multiply) and _can_be_state(value):
            step = next(_lstm_steps(graph, value, reader), None) or next(_gru_steps(value, reader), None)
            yield from filter(None, [step])
        elif (
            node.op in (*CELL_ACTIVATIONS, *GATE_ACTIVATIONS)
            and _can_be_state(value)
            and (gate := reader.read(node.inputs[0]))
        ):
            yield Step("rnn", (_activation(value),), [gate], value, hidden=value)


def _can_be_state(value: Value) -> bool:
    return value.dtype in DTYPES and value.rank > 0 and isinstance(value.shape[-1], int)


def _activation(value: Value) -> Activation:
    assert value.node is not None
    return value.node.op.name, *value.node.attributes.values()


def _argument(value: Value) -> Value:
    assert value.node is not None
    return value.node.inputs[0]


def _read_gates(gates: Sequence[Value | None], result: Value, reader: AffineReader) -> list[Affine | None] | None:
    """What goes into each gate that is present, if they all have the width of `result`."""
    forms = []
    for gate in gates:
        form = reader.read(_argument(gate)) if gate and _covers(gate, result) else None
        if gate and not form:
            return None
        forms.append(form)
    return forms


def _covers(operand: Value, result: Value) -> bool:
    return operand.shape[-1:] == result.shape[-1:] and stretches(operand, result)


def _lstm_steps(graph: Graph, value: Value, reader: AffineReader) -> Iterator[Step]:
    for match in gated.at(value):
        if match["x"].op in CELL_ACTIVATIONS:
            yield from _memory_steps(_argument(match["x"]), value, match["gate"], match["x"], reader)
    # The last step has no output gate if only its memory is wanted.
    if value.op is ops.add and not any(user.op in CELL_ACTIVATIONS for user in graph.users.get(value, ())):
        yield from _memory_steps(value, value, None, None, reader)


def _memory_steps(
    memory: Value, result: Value, output: Value | None, activated: Value | None, reader: AffineReader
) -> Iterator[Step]:
    for match in memory_update.at(memory):
        admit, keep, candidate = match["admit"], match["keep"], match["candidate"]
        previous = _previous(match, memory.dtype)
        if row_count(memory) != row_count(result) or (previous and not stretches(previous, result)):
            continue
        gates = _read_gates([admit, output, keep, candidate], result, reader)
        if not gates or len({_activation(gate) for gate in (admit, output, keep) if gate}) > 1:
            continue
        # A first memory that comes from a tanh looks like the candidate, but does not read what the gates read.
        if len({frozenset(gate.sources.values()) for gate in gates if gate}) == 1:
            activations = tuple(map(_activation, (admit, candidate, activated or candidate)))
            yield Step("lstm", activations, gates, result, output and result, memory, None, previous)


def _gru_steps(value: Value, reader: AffineReader) -> Iterator[Step]:
    for query in (blend_that_keeps, blend_that_admits):
        for match in query.at(value):
            update, candidate, previous = match["update"], match["candidate"], _previous(match, value.dtype)
            gates = _read_gates([update, candidate], value, reader)
            if not gates or not gates[1] or (previous and not stretches(previous, value)):
                continue
            reset, scaled, after = _take_reset(gates[1], update, previous, value, reader)
            resets = _read_gates([reset], value, reader)
            if resets and (reset or previous is None or is_all(previous, 0)):
                activations = _activation(update), _activation(candidate)
                yield Step(
                    "gru",
                    activations,
                    [gates[0], *resets, gates[1], scaled],
                    value,
                    hidden=value,
                    previous_hidden=previous,
                    reset_after=after,
                    admits=query is blend_that_admits,
                )


def _take_reset(
    candidate: Affine, update: Value, previous: Value | None, result: Value, reader: AffineReader
) -> tuple[Value | None, Affine | None, bool | None]:
    """Removes the term with the reset gate. Returns the gate, what it scales, and whether it follows the product."""

    def resets(term: Value) -> Iterator[tuple[Value, Value]]:
        matches = gated.at(term) if _covers(term, result) else ()
        return ((match["gate"], match["x"]) for match in matches if _activation(match["gate"]) == _activation(update))

    for term, start in candidate.others:
        for reset, product in resets(term):
            if _covers(product, result) and (scaled := reader.read(product)):
                candidate.others.remove((term, start))
                return reset, scaled, True
    for block, source in candidate.sources.items():
        alone = source.op is update.op and _activation(source) == _activation(update)
        for reset, state in [(source, ops.constant(1, result.dtype))] if alone else resets(source):
            if _covers(source, result) and (same_matrix(state, previous) if previous else is_all(state, 0)):
                del candidate.sources[block]
                return reset, Affine(np.zeros_like(candidate.bias[:1]), {block: previous or state}), False
    return None, None, None
