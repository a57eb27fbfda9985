"""LSTM and RNN layers: a single step, a sequence, or a sequence in both directions. Their state outlasts the call."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError, UnsupportedError
from fusewright.frontends.tflite.approximations import sigmoid16, tanh16
from fusewright.frontends.tflite.conversion import CONVERTERS
from fusewright.frontends.tflite.layers import dense_steps, float_dense
from fusewright.frontends.tflite.model import Operator, Tensor
from fusewright.frontends.tflite.scaling import FUSED_TANH, as_real, as_stored, real_value, recurrent_activation
from fusewright.ir import Dimension, Value
from fusewright.ops.fixed_point import rescale

SUM_SCALE, GATE_SCALE = 2.0**-12, 2.0**-15
"""In integers, the scales of a gate's sum and of its sigmoid or tanh."""
NORM_EPSILON = 1e-8

Operands = Sequence[Tensor | None]


@dataclass
class Gate:
    """`weights` has a matrix for each of the layer's inputs."""

    weights: list[Tensor]
    recurrent: Tensor
    bias: Tensor | None
    peephole: Tensor | None = None
    norm: Tensor | None = None


@dataclass
class Cell:
    """`step` maps one time's `inputs`, and the `states`, to the next states. The first of these is the result."""

    inputs: list[Tensor]
    states: list[Tensor]
    step: Callable[[Sequence[Value], Sequence[Value]], list[Value]]

    def first_states(self, batch: Dimension) -> list[Value]:
        return [read_state(tensor, batch) for tensor in self.states]

    def keep(self, values: Sequence[Value]) -> None:
        for tensor, value in zip(self.states, values, strict=True):
            write_state(tensor, value)


def read_state(tensor: Tensor, batch: Dimension) -> Value:
    """As [batch, width]."""
    stored = math.prod(tensor.shape[:-1])
    value = (
        tensor.variable.read(None if batch == stored else (batch, tensor.shape[-1]))
        if tensor.variable
        else tensor.value
    )
    return value if value.rank == 2 else ops.reshape(value, shape=(batch, -1))


def write_state(tensor: Tensor, value: Value) -> None:
    if tensor.variable:
        shape = tensor.value.shape
        tensor.value = value if value.shape == shape else ops.reshape(value, shape=shape)


def _present(*operands: Tensor | None) -> list[Tensor]:
    if not all(operands):
        raise GraphError("an operand that it needs is absent")
    return list(filter(None, operands))


def _over_time(operator: Operator, cell: Cell, backwards: bool = False) -> Value:
    x = cell.inputs[0].value
    if x.rank == 2:
        operator.option("time_major", None)
        cell.keep(states := cell.step([item.value for item in cell.inputs], cell.first_states(x.shape[0])))
        return states[0]
    time = 0 if operator.option("time_major", False) else 1
    sequences, length = [item.value for item in cell.inputs], x.shape[time]

    def body(iteration: Value, *states: Value) -> list[Value]:
        now = length - 1 - iteration if backwards else iteration
        following = cell.step([ops.gather(sequence, now, axis=time) for sequence in sequences], states)
        return [ops.constant(True), *following, following[0]]

    *last, results = ops.while_loop(body, cell.first_states(x.shape[1 - time]), length)
    cell.keep(last)
    return ops.move_axis(ops.flip(results, [0]) if backwards else results, 0, time)


def _in_both_directions(operator: Operator, forward: Cell, backward: Cell) -> list[Value]:
    results = [_over_time(operator, forward), _over_time(operator, backward, backwards=True)]
    return [ops.concatenate(*results, axis=-1)] if operator.option("merge_outputs", False) else results


def _sum(gate: Gate, inputs: Sequence[Value], hidden: Value, is_diagonal: bool = False) -> Value:
    total = hidden * real_value(gate.recurrent) if is_diagonal else float_dense(hidden, gate.recurrent)
    for x, weights in zip(inputs, gate.weights, strict=True):
        total = float_dense(x, weights) + total
    return total


def _rnn(operator: Operator, inputs: list[Tensor], operands: Operands, auxiliary: Tensor | None = None) -> Cell:
    weights, recurrent, bias, state = _present(*operands)
    gate, activation = Gate([weights, *filter(None, [auxiliary])], recurrent, bias), recurrent_activation(operator)
    return Cell(inputs, [state], lambda xs, states: [activation(_sum(gate, xs, states[0]) + bias.value)])


@CONVERTERS("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
def _forward_rnn(operator: Operator, x: Tensor, *operands: Tensor) -> Value:
    return _over_time(operator, _rnn(operator, [x], operands))


def _inputs_by_direction(x: Tensor, auxiliary: Tensor | None, has_weights: bool) -> tuple[list[Tensor], list[Tensor]]:
    """An auxiliary input without weights of its own is the backward direction's only input."""
    return ([x, *_present(auxiliary)],) * 2 if has_weights else ([x], [auxiliary or x])


@CONVERTERS("BIDIRECTIONAL_SEQUENCE_RNN")
def _bidirectional_rnn(operator: Operator, x: Tensor, *rest: Tensor | None) -> list[Value]:
    auxiliary, forward_weights, backward_weights = rest[8:]
    forward, backward = _inputs_by_direction(x, auxiliary, bool(forward_weights))
    return _in_both_directions(
        operator,
        _rnn(operator, forward, rest[:4], forward_weights),
        _rnn(operator, backward, rest[4:8], backward_weights),
    )


@CONVERTERS("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def _forward_lstm(operator: Operator, x: Tensor, *rest: Tensor | None) -> Value:
    if operator.option("kernel_type", 0):
        raise UnsupportedError("the basic kernel of the first converters is not supported")
    return _over_time(operator, _lstm(operator, [x], rest[:17], rest[17:19], norms=rest[19:] or [None] * 4))


@CONVERTERS("BIDIRECTIONAL_SEQUENCE_LSTM")
def _bidirectional_lstm(operator: Operator, x: Tensor, *rest: Tensor | None) -> list[Value]:
    forward, backward = _inputs_by_direction(x, rest[38], any(rest[39:]))
    return _in_both_directions(
        operator,
        _lstm(operator, forward, rest[:17], rest[34:36], auxiliary=rest[39:43]),
        _lstm(operator, backward, rest[17:34], rest[36:38], auxiliary=rest[43:]),
    )


def _lstm(
    operator: Operator,
    inputs: list[Tensor],
    operands: Operands,
    states: Operands,
    norms: Operands = (None,) * 4,
    auxiliary: Operands = (None,) * 4,
) -> Cell:
    """The gates are input, forget, candidate and output. Without the first, it admits as much as it forgets.

    `operands` are their weights, recurrent weights, peepholes (but for the candidate) and biases, then a projection's.
    """
    peepholes, (projection, projection_bias) = (*operands[8:10], None, operands[10]), operands[15:]
    columns = zip(operands[:4], auxiliary, operands[4:8], operands[11:15], peepholes, norms, strict=True)
    gates = [Gate([w, *filter(None, [extra])], *_present(r), *rest) for w, extra, r, *rest in columns if w]
    hidden, memory = _present(*states)
    limit, projection_limit = operator.option("cell_clip", 0), operator.option("proj_clip", 0)
    activation, is_diagonal = recurrent_activation(operator), operator.option("diagonal_recurrent_tensors", False)
    is_plain = len(gates) == 4 and not any((*peepholes, *norms, *auxiliary, projection, is_diagonal))
    if inputs[0].quantised and is_plain and operator.option("fused_activation_function") == FUSED_TANH:
        return Cell(inputs, [hidden, memory], _integer_step(inputs[0], gates, hidden, memory, limit))

    def step(xs: Sequence[Value], codes: Sequence[Value]) -> list[Value]:
        xs, (h, c) = list(map(as_real, xs, inputs)), map(as_real, codes, (hidden, memory))

        def total(gate: Gate, c: Value) -> Value:
            result = _sum(gate, xs, h, is_diagonal)
            result = result + c * real_value(gate.peephole) if gate.peephole else result
            result = ops.layer_norm(result, real_value(gate.norm), epsilon=NORM_EPSILON) if gate.norm else result
            return result + real_value(gate.bias) if gate.bias else result

        forget = ops.sigmoid(total(gates[-3], c))
        admit = ops.sigmoid(total(gates[0], c)) if len(gates) == 4 else 1 - forget
        c = _clipped(forget * c + admit * activation(total(gates[-2], c)), limit)
        h = ops.sigmoid(total(gates[-1], c)) * activation(c)
        h = _clipped(float_dense(h, projection, projection_bias), projection_limit) if projection else h
        return [as_stored(h, hidden), as_stored(c, memory)]

    return Cell(inputs, [hidden, memory], step)


def _clipped(x: Value, limit: float) -> Value:
    return ops.clip(x, -limit, limit) if limit > 0 else x


def _saturated(x: Value) -> Value:
    return ops.clip(x, -(2**15), 2**15 - 1)


def _integer_step(
    source: Tensor, gates: Sequence[Gate], state: Tensor, cell: Tensor, limit: float
) -> Callable[[Sequence[Value], Sequence[Value]], list[Value]]:
    power = round(math.log2(cell.scale / SUM_SCALE))

    def total(gate: Gate, x: Value, hidden: Value) -> Value:
        from_input = _saturated(dense_steps(x, source, gate.weights[0], gate.bias, SUM_SCALE))
        return _saturated(from_input + _saturated(dense_steps(hidden, state, gate.recurrent, None, SUM_SCALE))) * 3

    def step(inputs: Sequence[Value], states: Sequence[Value]) -> list[Value]:
        admit, forget, candidate, emit = (total(gate, inputs[0], states[0]) for gate in gates)
        kept = rescale(sigmoid16(forget) * ops.cast(states[1], dtype=np.int32), GATE_SCALE)
        added = rescale(sigmoid16(admit) * tanh16(candidate), GATE_SCALE**2 / float(cell.scale))
        memory = _saturated(kept + _saturated(added))
        if limit > 0:
            steps = int(min(limit / float(cell.scale), 2**15 - 1))
            memory = ops.clip(memory, -steps, steps)
        argument = memory * (3 << power) if power >= 0 else ops.shift_right(memory * 3 + (1 << -power - 1), -power)
        hidden = state.codes.requantize(sigmoid16(emit) * tanh16(argument), GATE_SCALE**2 / float(state.scale), "twice")
        return [hidden, ops.cast(memory, dtype=cell.dtype)]

    return step
