"""LSTM, GRU and RNN."""

from __future__ import annotations

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.node import Converted, OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.frontends.shape_arithmetic import is_equal
from fusewright.ir import Value
from fusewright.ops.recurrent import ACTIVATIONS, REVERSED, USUAL_ACTIVATIONS, Activation, recurrent

DEFAULT_PARAMETERS = {
    "affine": (1.0, 0.0),
    "leaky_relu": (0.01,),
    "thresholded_relu": (1.0,),
    "scaled_tanh": (1.0, 1.0),
    "hard_sigmoid": (0.2, 0.5),
    "elu": (1.0,),
}


@converts("LSTM", "GRU", "RNN")
def layer(
    node: OnnxNode,
    x: Value,
    input_weights: Value,
    hidden_weights: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    first_hidden: Value | None = None,
    first_memory: Value | None = None,
    peepholes: Value | None = None,
) -> Converted:
    node.ignore("output_sequence")  # It only says whether the first output may be left out.
    cell, direction = node.op_type.lower(), node.choice("direction", *REVERSED)
    directions, batch_first = len(REVERSED[direction]), node.flag("layout")

    def swapped(value: Value | None) -> Value | None:
        return ops.move_axis(value, 0, 1) if value and batch_first else value

    sequence, *states = recurrent(
        swapped(x),
        input_weights,
        hidden_weights,
        bias,
        lengths,
        swapped(first_hidden),
        swapped(first_memory),
        peepholes,
        cell=cell,
        direction=direction,
        activations=_activations(node)[: directions * len(USUAL_ACTIVATIONS[cell])],
        limit=node.number("clip") if node.has("clip") else None,
        reset_after=node.flag("linear_before_reset"),
        coupled=node.flag("input_forget"),
    )
    (time, batch, _), width = sequence.shape, hidden_weights.shape[2]
    if node.has("hidden_size") and is_equal(node.integer("hidden_size"), width) == 0:
        raise GraphError(f"hidden_size is {node.integer('hidden_size')}, but the weights have a width of {width}")
    if directions == 1 and not batch_first:
        return [ops.unsqueeze(sequence, 1), *states]
    sequence = ops.reshape(sequence, shape=(time, batch, directions, width))
    return [ops.move_axis(sequence, 1, 0 if batch_first else 2), *map(swapped, states)]


def _activations(node: OnnxNode) -> list[Activation]:
    """Only the activations that have an alpha or a beta consume an entry of these lists."""
    names = {name.replace("_", ""): name for name in ACTIVATIONS}
    supplies = [iter(node.numbers(key, ())) for key in ("activation_alpha", "activation_beta")]
    activations = []
    for given in node.texts("activations", ()):
        name = names.get(given.lower(), given)
        activations.append((name, *map(next, supplies, DEFAULT_PARAMETERS.get(name, ()))))
    return activations
