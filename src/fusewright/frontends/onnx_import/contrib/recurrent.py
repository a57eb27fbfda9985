"""The LSTM that ONNX Runtime's dynamic quantiser writes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from fusewright import ops
from fusewright.errors import UnsupportedError
from fusewright.frontends.onnx_import.contrib import DOMAIN
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import Value
from fusewright.ops.packed import dynamic_quantize
from fusewright.ops.recurrent import REVERSED, USUAL_ACTIVATIONS, Cell, equal_parts


def _product_with(weights: Value | None, scale: Value | None, zero_point: Value | None) -> Callable[[Value], Value]:
    def multiply(x: Value) -> Value:
        codes, x_scale, x_zero = dynamic_quantize(x)
        return ops.as_dtype(ops.integer_matmul(codes, weights, x_zero, zero_point), np.float32) * (x_scale * scale)

    return multiply


def _run(
    cell: Cell,
    inputs: Value,
    hidden_product: Callable[[Value], Value],
    states: Sequence[Value],
    peepholes: Value | None,
    lengths: Value,
) -> list[Value]:
    """One direction. Each entry of the batch runs for its own length, and gives zeros after it."""
    time = inputs.shape[0]

    def in_order(sequence: Value) -> Value:
        steps = ops.along_axis(ops.iota(size=time), 0, 3)
        sources = ops.broadcast_to(ops.where(steps < lengths, lengths - 1 - steps, steps), shape=sequence.shape)
        return ops.gather_elements(sequence, sources) if cell.reverse else sequence

    ordered = in_order(inputs)

    def step(number: Value, *old: Value) -> list[Value]:
        gates, products = equal_parts(ops.gather(ordered, number), 4), equal_parts(hidden_product(old[0]), 4)
        new = cell.advance(gates, products, old, equal_parts(peepholes, 3) if peepholes else ())
        kept = [ops.where(number < lengths, *pair) for pair in zip(new, old, strict=True)]
        return [ops.as_value(True), *kept, ops.where(number < lengths, new[0], 0)]

    *last, sequence = ops.while_loop(step, states, time)
    return [in_order(sequence), *last]


@converts("DynamicQuantizeLSTM", domain=DOMAIN)
def _(node: OnnxNode, x: Value, *others: Value | None) -> Sequence[Value]:
    """The input is quantised once, and the hidden state anew at every step."""
    activations = tuple((name.lower(),) for name in node.texts("activations", ()))
    usual, backwards = USUAL_ACTIVATIONS["lstm"], REVERSED[node.choice("direction", *REVERSED)]
    if activations not in ((), usual * len(backwards)):
        raise UnsupportedError("it supports only the usual activations")
    node.ignore("activation_alpha", "activation_beta")  # The usual activations have no parameters.
    time, batch, _ = x.shape
    lengths = (
        ops.full((batch, 1), time, np.int64)
        if others[3] is None
        else ops.unsqueeze(ops.as_dtype(others[3], np.int64), 1)
    )
    zeros = ops.full((batch, node.integer("hidden_size")), 0, np.float32)
    results = []
    for direction, reverse in enumerate(backwards):
        own = [item and ops.gather(item, np.int64(direction)) for item in (*others[:3], *others[4:])]
        input_weights, hidden_weights, bias, hidden, memory, peepholes, *steps = own
        inputs = _product_with(input_weights, *steps[:2])(x)
        inputs = inputs if bias is None else inputs + ops.add(*equal_parts(bias, 2))
        cell = Cell(
            "lstm", reverse, usual, node.number("clip") if node.has("clip") else None, False, node.flag("input_forget")
        )
        states = [ops.assume_shape(state or zeros, shape=zeros.shape) for state in (hidden, memory)]
        results.append(_run(cell, inputs, _product_with(hidden_weights, *steps[2:]), states, peepholes, lengths))
    sequences, hiddens, memories = zip(*results, strict=True)
    return ops.stack(sequences, 1), ops.stack(hiddens, 0), ops.stack(memories, 0)
