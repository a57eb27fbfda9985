"""Links steps into chains that share their weights. What a step gets from the one before it is its hidden state."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from fusewright import ops
from fusewright.ir import Array, Value
from fusewright.rules.recurrence.affine import Affine, Block, constant_matrix, is_all, row_count, same_matrix
from fusewright.rules.recurrence.cells import Step
from fusewright.rules.recurrence.feedback import Run

ROUNDING = 16 * float(np.finfo(np.float32).eps)
"""How far, for its size, a product that an exporter has folded may lie from ours."""


@dataclass
class Weights:
    """What the steps of a chain share. `blocks` has an entry for the hidden state, then for each input, by gate."""

    step: Step
    blocks: list[list[Block | None]]

    @property
    def gates(self) -> list[Affine]:
        return list(filter(None, self.step.gates))


@dataclass
class Chain:
    weights: Weights
    first_hidden: Value | None
    steps: list[Step]
    inputs: list[list[Value]]
    """For each step, the values that it reads side by side."""

    @property
    def run(self) -> Run:
        matrices = [block.matrix for row in self.weights.blocks for block in row if block]
        biases = [value for gate in self.weights.gates for value, _ in gate.others]
        states = filter(None, (self.first_hidden, self.steps[0].previous_memory))
        results = [list(filter(None, (step.hidden, step.memory))) for step in self.steps]
        return Run([*matrices, *biases, *states], self.inputs, results)


def link(steps: Iterable[Step]) -> list[Chain]:
    """The chains of two steps or more, given the steps in the order of the graph."""
    chains: list[Chain] = []
    ends: dict[Value | None, tuple[Step, Chain | None]] = {}
    for step in steps:
        chain = None
        for hidden in dict.fromkeys(source for gate in step.gates if gate for source in gate.sources.values()):
            before, open_chain = ends.get(hidden, (None, None))
            if before is None or not _follows(step, before):
                continue
            candidate = open_chain or _start(before, step, hidden)
            bound = _bind(step, candidate.weights) if candidate else None
            if candidate and bound and bound.hidden is hidden and not bound.folded:
                chain = candidate
                chain.steps.append(step)
                chain.inputs.append(bound.inputs)
                chains += [] if open_chain else [chain]
                del ends[hidden]
                break
        ends[step.hidden] = step, chain
    return chains


def _follows(step: Step, before: Step) -> bool:
    if step.cell == "gru" and (step.previous_hidden is not before.hidden or step.gates[3] is None):
        return False
    same_rows = row_count(step.result) == row_count(before.result)
    return same_rows and step.form == before.form and step.previous_memory is before.memory


def _start(first: Step, second: Step, hidden: Value) -> Chain | None:
    """A chain that holds only `first`. The weights come from `second`, since parts of `first` may be folded away."""
    weights = _weights_of(second, hidden)
    bound = _bind(first, weights) if weights else None
    if weights is None or bound is None:
        return None
    state = bound.hidden
    if first.cell == "gru":
        state = first.previous_hidden or ops.constant(0, hidden.dtype)
        if bound.hidden and not same_matrix(bound.hidden, state):
            return None
    if bound.folded and (state := _folded_state(bound.folded, state, first)) is None:
        return None
    return Chain(weights, state, [first], [bound.inputs])


def _weights_of(step: Step, hidden: Value) -> Weights | None:
    table: dict[Value, list[Block | None]] = {hidden: [None] * len(step.gates)}
    for index, gate in enumerate(step.gates):
        if gate is None or len(gate.bias) > 1 or any(row_count(value) != 1 for value, _ in gate.others):
            return None
        for block, source in gate.sources.items():
            table.setdefault(source, [None] * len(step.gates))[index] = block
    blocks = list(table.values())
    # Of a GRU's two halves of the candidate, one reads only the inputs and the other only the hidden state.
    gaps = [[2]] + [[3]] * (len(blocks) - 1) if step.cell == "gru" else [[]] * len(blocks)
    if len(blocks) < 2 or gaps != [[index for index, block in enumerate(row) if block is None] for row in blocks]:
        return None
    if any(a.overlaps(b) for row in blocks for a, b in combinations(filter(None, row), 2)):
        return None
    return Weights(step, blocks)


@dataclass
class Binding:
    """What a step multiplies by a chain's weights. `folded` has the constants that stand for some hidden products."""

    hidden: Value | None
    inputs: list[Value]
    folded: list[tuple[Block, Array]]


def _bind(step: Step, weights: Weights) -> Binding | None:
    if step.reset_after not in (None, weights.step.reset_after):
        return None
    sources: dict[int, Value] = {}
    folded = []
    for index, (gate, shared) in enumerate(zip(step.gates, weights.gates, strict=True)):
        if gate is None:
            continue
        if gate.sources.keys() - shared.sources.keys() or Counter(gate.others) != Counter(shared.others):
            return None
        difference, explained = gate.bias - shared.bias, False
        for position, row in enumerate(weights.blocks):
            if (block := row[index]) is None:
                continue
            if position == 0 and block not in gate.sources:
                folded.append((block, difference))
                explained = True
            elif not (source := gate.sources.get(block)) or not same_matrix(
                sources.setdefault(position, source), source
            ):
                return None
        if difference.any() and not explained:
            return None
    return Binding(sources.get(0), [sources[position] for position in range(1, len(weights.blocks))], folded)


def _folded_state(folded: Sequence[tuple[Block, Array]], known: Value | None, step: Step) -> Value | None:
    """The constant first state that an exporter has multiplied out, if there is one that gives these products."""
    blocks, differences = zip(*folded, strict=True)
    products, dtype = np.hstack(np.broadcast_arrays(*differences)), step.result.dtype
    scale = max(np.abs(products).max(), *(np.abs(gate.bias).max() for gate in step.gates if gate))
    if not np.isfinite(scale):
        return None
    if np.abs(products).max() <= ROUNDING * scale and (known is None or is_all(known, 0)):
        return ops.constant(0, dtype)
    if any(block.matrix.constant is None for block in blocks) or (known and constant_matrix(known) is None):
        return None
    matrix = np.hstack([block.array for block in blocks]).astype(np.float64)
    if not np.isfinite(matrix).all():
        return None
    if known is None:
        state = np.linalg.lstsq(matrix.T, products.T)[0].T.astype(dtype)
    else:
        state = np.asarray(constant_matrix(known)) * np.ones(step.width)
    exact = np.abs(state @ matrix - products).max() <= ROUNDING * scale
    # Large terms that cancel would magnify the layer's own rounding.
    return known or ops.constant(state) if exact and (np.abs(state) @ np.abs(matrix)).max() <= 16 * scale else None
