"""The fused LSTM. Every run starts from the reset state."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.errors import UnsupportedError
from fusewright.frontends.tensorflow_common.contents import permuted
from fusewright.frontends.tflite.approximations import sigmoid16, tanh16
from fusewright.frontends.tflite.conversion import converts
from fusewright.frontends.tflite.layers import dense_steps
from fusewright.frontends.tflite.model import Operator, Tensor
from fusewright.frontends.tflite.scaling import FUSED_TANH, real_value, rescaled
from fusewright.ir import Value
from fusewright.ops.fixed_point import narrowed

GATE_SCALE, OPENING_SCALE = 2.0**-12, 2.0**-15
"""The scales of a gate's sum and of its sigmoid or tanh."""

Step = Callable[[Value, Value, Value], tuple[Value, Value]]
"""From one time's input, the hidden state and the memory to the next hidden state and memory."""


@converts("UNIDIRECTIONAL_SEQUENCE_LSTM")
def _lstm(operator: Operator, x: Tensor, *rest: Any) -> Value:
    gates = list(zip(rest[0:4], rest[4:8], rest[11:15], strict=True))
    hidden, memory = rest[17:19]
    if any((*rest[8:11], *rest[15:17], *rest[19:])) or not all(all(gate) for gate in gates):
        raise UnsupportedError("peepholes, projections, layer norms and coupled gates are not supported")
    if operator.options["FusedActivationFunction"] != FUSED_TANH:
        raise UnsupportedError("its activation must be tanh")
    limit, time = operator.options["CellClip"], 0 if operator.options["TimeMajor"] else 1
    step = _integer_step(x, gates, hidden, memory, limit) if x.quantised else _float_step(gates, limit)

    def body(iteration: Value, *states: Value) -> list[Value]:
        following = step(ops.gather(x.value, iteration, axis=time), *states)
        return [ops.constant(True), *following, following[0]]

    shape = x.value.shape[1 - time], gates[0][0].shape[0]
    initial = [
        ops.full(shape, state.zero_point, state.dtype) if state.is_state else ops.reshape(state.value, shape=shape)
        for state in (hidden, memory)
    ]
    return ops.move_axis(ops.while_loop(body, initial, x.value.shape[time])[-1], 0, time)


def _float_step(gates: Sequence[Sequence[Tensor]], limit: float) -> Step:
    matrices = [[permuted(real_value(weights), 1, 0) for weights in gate[:2]] for gate in gates]

    def step(x: Value, hidden: Value, memory: Value) -> tuple[Value, Value]:
        admit, keep, candidate, emit = (
            x @ weights + gate[2].value + hidden @ recurrent
            for (weights, recurrent), gate in zip(matrices, gates, strict=True)
        )
        memory = ops.sigmoid(keep) * memory + ops.sigmoid(admit) * ops.tanh(candidate)
        memory = ops.clip(memory, -limit, limit) if limit > 0 else memory
        return ops.sigmoid(emit) * ops.tanh(memory), memory

    return step


def _saturated(x: Value) -> Value:
    return ops.clip(x, -(2**15), 2**15 - 1)


def _integer_step(source: Tensor, gates: Sequence[Sequence[Tensor]], state: Tensor, cell: Tensor, limit: float) -> Step:
    power = round(math.log2(cell.scale / GATE_SCALE))

    def product(x: Value, like: Tensor, weights: Tensor, bias: Tensor | None) -> Value:
        return _saturated(dense_steps(x, like, weights, bias, GATE_SCALE))

    def step(x: Value, hidden: Value, memory: Value) -> tuple[Value, Value]:
        admit, keep, candidate, emit = (
            _saturated(product(x, source, weights, bias) + product(hidden, state, recurrent, None)) * 3
            for weights, recurrent, bias in gates
        )
        kept = rescaled(sigmoid16(keep) * ops.cast(memory, dtype=np.int32), OPENING_SCALE)
        added = rescaled(sigmoid16(admit) * tanh16(candidate), OPENING_SCALE**2 / float(cell.scale))
        memory = _saturated(kept + _saturated(added))
        if limit > 0:
            steps = int(min(limit / float(cell.scale), 2**15 - 1))
            memory = ops.clip(memory, -steps, steps)
        argument = memory * (3 << power) if power >= 0 else ops.shift_right(memory * 3 + (1 << -power - 1), -power)
        shown = rescaled(sigmoid16(emit) * tanh16(argument), OPENING_SCALE**2 / float(state.scale))
        return narrowed(shown, state.dtype, state.zero_point), ops.cast(memory, dtype=cell.dtype)

    return step
