"""Replaces each chain of steps by a layer."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence

import numpy as np

from fusewright import ops
from fusewright.ir import Dimension, DType, Graph, Node, Value, originating_from, topological_order
from fusewright.ops.recurrent import join, recurrent, tapped_lstm
from fusewright.rewrite import Match, either, need, rule, whole_graph
from fusewright.rules.recurrence.affine import Affine, is_all, row_count, unstretched
from fusewright.rules.recurrence.cells import find_steps, ones
from fusewright.rules.recurrence.chains import Chain, Weights, link
from fusewright.rules.recurrence.feedback import safe_lengths
from fusewright.rules.recurrence.views import join_now
from fusewright.rules.spellings import stretched


@rule(lambda x, one, also_one: ones(one) / (ones(also_one) + ops.exp(either(-x, x * -1))), shared=True)
def spelled_out_sigmoid(x: Value, match: Match) -> Value:
    """`1 / (1 + exp(-x))` is a sigmoid."""
    shape = match.output.shape
    return ops.sigmoid(stretched(x, shape))


@rule(whole_graph)
def roll_cells(graph: Graph) -> dict[Value, Value]:
    """Two or more steps of an LSTM, GRU or RNN cell that share their weights are one layer over time."""
    chains = link(find_steps(graph))
    replacements: dict[Value, Value] = {}
    sequences: dict[Hashable, Value] = {}
    for chain, length in zip(chains, safe_lengths(graph, [chain.run for chain in chains]), strict=True):
        if not length:
            continue
        del chain.steps[length:], chain.inputs[length:]
        with originating_from(name for node in _replaced_nodes(graph, chain) for name in node.origins):
            results = _layer(graph, chain, sequences)
        for old, (states, time) in results.items():
            replacements[old] = ops.reshape(ops.slice_axis(states, 0, time, time + 1), shape=old.shape)
    need(replacements or not chains, "each step's input is computed from the step before, so the steps must stay apart")
    return replacements


def _replaced_nodes(graph: Graph, chain: Chain) -> list[Node]:
    operands, inputs, results = chain.run
    leaves = set()
    for value in itertools.chain(operands, *inputs):
        # The rows that a step takes from a product for all steps are a view that is not in the graph.
        while value not in graph.users and value.node and value.node.inputs:
            value = value.node.inputs[0]
        leaves.add(unstretched(value))
    return topological_order(itertools.chain(*results), leaves.__contains__, lambda symbol: None)


def _layer(graph: Graph, chain: Chain, sequences: dict[Hashable, Value]) -> dict[Value, tuple[Value, int]]:
    """For each state of the chain, the result of a new layer that holds it, and its index there.

    `sequences` has the inputs of the layers so far, which a chain in the other direction shares.
    """
    steps, model = chain.steps, chain.weights.step
    batch, dtype = row_count(model.result), model.result.dtype
    # A memory has two readers in its chain: its own step's output and the next step.
    taps = [
        index
        for index, step in enumerate(steps[:-1])
        if step.memory and (step.memory in graph.roots or len(graph.users[step.memory]) > 2)
    ]
    inputs = tuple(map(tuple, chain.inputs))
    reverse = not taps and (batch, inputs) not in sequences and (batch, inputs[::-1]) in sequences
    key = batch, inputs[::-1] if reverse else inputs
    if key not in sequences:
        sequences[key] = join([_sequence(column, batch) for column in zip(*inputs, strict=True)], 2)
    operands = sequences[key], *_parameters(chain.weights, dtype)
    states = [_first_state(state, batch, model.width) for state in (chain.first_hidden, steps[0].previous_memory)]
    if taps:
        lengths = [index + 1 for index in taps]
        sequence, *memories = tapped_lstm(*operands, *states, after=lengths, activations=model.activations)
    else:
        sequence, _, *memories = recurrent(
            *operands,
            None,
            *states,
            cell=model.cell,
            direction="reverse" if reverse else "forward",
            activations=model.activations,
            reset_after=bool(model.reset_after),
        )
    results = {steps[index].memory: (memory, 0) for index, memory in zip([*taps, -1], memories, strict=False)}
    for time, step in enumerate(steps[::-1] if reverse else steps):
        results[step.hidden] = sequence, time
    return {old: new for old, new in results.items() if old}


def _one_step(value: Value, rows: Dimension, columns: Dimension) -> Value:
    """`value` as [1, rows, columns]."""
    value = ops.reshape(value, shape=(1, row_count(value), *(value.shape[-1:] or (1,))))
    return stretched(value, (1, rows, columns))


def _sequence(steps: Sequence[Value], batch: Dimension) -> Value:
    """[time, batch, features], with no reshape for each step unless their shapes need one."""
    first, features = steps[0], steps[0].shape[-1]
    if first.rank < 2 or row_count(first) != batch or any(step.shape != first.shape for step in steps):
        steps = [_one_step(step, batch, features) for step in steps]
    return ops.reshape(ops.concatenate(*steps, axis=0), shape=(len(steps), batch, features))


def _first_state(state: Value | None, batch: Dimension, width: int) -> Value | None:
    return None if state is None or is_all(state, 0) else _one_step(unstretched(state), batch, width)


def _parameters(weights: Weights, dtype: DType) -> list[Value | None]:
    """The input weights, the hidden weights and the bias."""

    def oriented(parts: list[Value]) -> Value:
        # Where the update gate admits the candidate, ours is its complement: 1 - sigmoid(x) = sigmoid(-x).
        if weights.step.admits:
            parts[0] = -parts[0] if parts[0].constant is None else ops.constant(-parts[0].constant)
        return join_now(parts, 0)

    hidden, *inputs = [oriented([block.build() for block in row if block]) for row in weights.blocks]
    gates, bias = weights.gates, None
    if any(gate.bias.any() or gate.others for gate in gates):
        biases = [_bias(gate, dtype) for gate in gates]
        hidden_biases = [ops.constant(np.zeros(weights.step.width, dtype))] * len(gates)
        if weights.step.cell == "gru":
            hidden_biases[2:] = [biases.pop()]
        bias = ops.unsqueeze(oriented(biases + hidden_biases), 0)
    return [ops.unsqueeze(join(inputs, 1), 0), ops.unsqueeze(hidden, 0), bias]


def _bias(gate: Affine, dtype: DType) -> Value:
    (row,) = gate.bias
    parts = [
        ops.slice_axis(ops.reshape(value, shape=(-1,)), 0, start, start + len(row)) for value, start in gate.others
    ]
    if row.any() or not parts:
        parts.append(ops.constant(row.astype(dtype)))
    return sum(parts[1:], parts[0])
