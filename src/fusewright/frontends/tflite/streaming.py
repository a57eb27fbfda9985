"""The layers that keep a window of their past inputs."""

from __future__ import annotations

import numpy as np

from fusewright import ops
from fusewright.frontends.tflite.conversion import CONVERTERS
from fusewright.frontends.tflite.layers import dense_steps, float_dense
from fusewright.frontends.tflite.model import Operator, Tensor
from fusewright.frontends.tflite.recurrent import read_state, write_state
from fusewright.frontends.tflite.scaling import real_value, recurrent_activation, steps_of
from fusewright.ir import Value

UNSTRIDED_LENGTHS = (5, 13, 25)
"""A CIRCULAR_BUFFER that states no period has one of 1 in TFLite Micro if it has one of these lengths, or else of 2."""


def _shifted(window: Value, newest: Value, axis: int) -> Value:
    return ops.concatenate(ops.slice_axis(window, axis, 1, window.shape[axis]), newest, axis=axis)


@CONVERTERS("SVDF")
def _svdf(operator: Operator, x: Tensor, features: Tensor, times: Tensor, bias: Tensor | None, state: Tensor) -> Value:
    """Each filter is a dense layer's unit, weighed over its last results. `rank` neighbouring filters add up."""
    (batch, _), (filters, length), rank = x.value.shape, times.value.shape, operator.option("rank")
    activation = recurrent_activation(operator)
    if x.quantised:
        newest = state.codes.saturate(dense_steps(x.value, x, features, None, float(state.scale)))
    else:
        newest = float_dense(x.value, features)
    window = _shifted(
        ops.reshape(read_state(state, batch), shape=(batch, filters, length)), ops.unsqueeze(newest, 2), 2
    )
    write_state(state, ops.reshape(window, shape=(batch, filters * length)))
    terms = state.codes.centre(window) * steps_of(times) if x.quantised else window * real_value(times)
    total = ops.reduce_sum(ops.reshape(terms, shape=(batch, filters // rank, rank * length)), axes=2)
    total = total + bias.value if bias else total
    if not x.quantised:
        return activation(total)
    # Both runtimes leave an integer SVDF's rectifier to the range of its output.
    factor = float(state.scale) * float(times.scale) / float(operator.output.scale)
    return operator.output.codes.requantize(total, factor, "twice")


@CONVERTERS("CUSTOM CIRCULAR_BUFFER")
def _circular_buffer(operator: Operator, x: Tensor) -> list[Value]:
    """It is ready once in each period. Unless a second output says so, the call ends here when it is not."""
    assert operator.counter is not None
    period = operator.option("cycles_max", 0) or (1 if operator.output.shape[1] in UNSTRIDED_LENGTHS else 2)
    ready = ops.constant(True)
    if period > 1:
        operator.counter.current = ops.remainder(operator.counter.read() + 1, period)
        ready = ops.equal(operator.counter.current, np.int64(0))
        operator.continues = ready if len(operator.outputs) == 1 else None
    flags = [ops.reshape(ready, shape=flag.shape) for flag in operator.outputs[1:]]
    return [_shifted(operator.output.value, x.value, 1), *flags]
