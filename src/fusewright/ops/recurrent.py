"""The recurrent layer: an LSTM, a GRU or a plain RNN over time, in one direction or two."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusewright.errors import GraphError
from fusewright.ir import TensorType, Value, composite, primitive, require
from fusewright.ops.activations import clip, elu, hard_sigmoid, leaky_relu, relu, softplus
from fusewright.ops.control import while_loop
from fusewright.ops.elementwise import absolute, as_dtype, common_dtype, equal, sigmoid, tanh, where
from fusewright.ops.indexing import checked_index, gather
from fusewright.ops.linear import matmul
from fusewright.ops.movement import assume_shape, concatenate, flip, full, move_axis, slice_axis, squeeze, unsqueeze
from fusewright.ops.sources import as_value

Activation = tuple[Any, ...]
"""A name in `ACTIVATIONS`, followed by its parameters."""

ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "sigmoid": sigmoid,
    "tanh": tanh,
    "relu": relu,
    "softplus": softplus,
    "softsign": lambda x: x / (absolute(x) + 1),
    "affine": lambda x, alpha, beta: x * alpha + beta,
    "leaky_relu": leaky_relu,
    "thresholded_relu": lambda x, alpha: where(x <= alpha, 0, x),
    "scaled_tanh": lambda x, alpha, beta: tanh(x * beta) * alpha,
    "hard_sigmoid": lambda x, alpha, beta: hard_sigmoid(x, alpha=alpha, beta=beta),
    "elu": lambda x, alpha: elu(x, alpha=alpha),
}
GATES = {"lstm": 4, "gru": 3, "rnn": 1}
USUAL_ACTIVATIONS: dict[str, tuple[Activation, ...]] = {
    "lstm": (("sigmoid",), ("tanh",), ("tanh",)),
    "gru": (("sigmoid",), ("tanh",)),
    "rnn": (("tanh",),),
}
REVERSED = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


@dataclass(frozen=True)
class Cell:
    """The elementwise arithmetic of one step in one direction.

    For each gate, `inputs` holds `x @ W.T` plus the input bias, and `products` holds `h @ R.T` plus the hidden bias.
    """

    kind: str
    reverse: bool
    activations: tuple[Activation, ...]
    limit: float | None
    reset_after: bool
    coupled: bool

    @property
    def resets_first(self) -> bool:
        """Whether the last gate's product is of `reset_hidden` instead of the hidden state."""
        return self.kind == "gru" and not self.reset_after

    def reset_hidden(self, inputs: Sequence[Value], products: Sequence[Value], hidden: Value) -> Value:
        return self._gate(0, inputs[1] + products[1]) * hidden

    def advance(
        self, inputs: Sequence[Value], products: Sequence[Value], states: Sequence[Value], peepholes: Sequence[Value]
    ) -> list[Value]:
        """The next states: the hidden state and, for an LSTM, the memory. `peepholes` has three entries or none."""
        if self.kind == "rnn":
            return [self._gate(0, inputs[0] + products[0])]
        if self.kind == "gru":
            update = self._gate(0, inputs[0] + products[0])
            product = self.reset_hidden(inputs, products, products[2]) if self.reset_after else products[2]
            return [(1 - update) * self._gate(1, inputs[2] + product) + update * states[0]]

        def opening(gate: int, memory: Value) -> Value:
            total = inputs[gate] + products[gate]
            return self._gate(0, total + peepholes[gate] * memory if peepholes else total)

        admit = opening(0, states[1])
        keep = 1 - admit if self.coupled else opening(2, states[1])
        memory = keep * states[1] + admit * self._gate(1, inputs[3] + products[3])
        return [opening(1, memory) * self._activate(2, memory), memory]

    def _gate(self, activation: int, x: Value) -> Value:
        return self._activate(activation, x if self.limit is None else clip(x, -self.limit, self.limit))

    def _activate(self, activation: int, x: Value) -> Value:
        name, *parameters = self.activations[activation]
        return ACTIVATIONS[name](x, *parameters)


def cells(*, cell: str, direction: str, activations: tuple[Activation, ...], **options: Any) -> list[Cell]:
    """The cell of each direction, from the attributes of a `recurrent` node."""
    count = len(USUAL_ACTIVATIONS[cell])
    return [
        Cell(cell, reverse, activations[index * count : (index + 1) * count] or USUAL_ACTIVATIONS[cell], **options)
        for index, reverse in enumerate(REVERSED[direction])
    ]


@primitive
def recurrent(
    x: Value,
    input_weights: Value,
    hidden_weights: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    first_hidden: Value | None = None,
    first_memory: Value | None = None,
    peepholes: Value | None = None,
    *,
    cell: str,
    direction: str = "forward",
    activations: tuple[Activation, ...] = (),
    limit: float | None = None,
    reset_after: bool = False,
    coupled: bool = False,
) -> tuple[TensorType, ...]:
    """A layer of "lstm", "gru" or "rnn" cells on `x` of [time, batch, features].

    It gives every hidden state as [time, batch, directions * width], which the next layer takes as it is, then the
    last hidden state and an LSTM's last memory. States are [directions, batch, width], and start at zero if absent.

    The weights are [directions, gates * width, features or width]. An LSTM's gates are input, output, forget and
    candidate, and the first three may have `peepholes`; a GRU's are update, reset and candidate. Each direction's
    row of `bias` is the input bias, then the hidden bias. Past its entry of `lengths` a sequence gives zeros, and an
    empty one ends in zero states. `limit` clips the gates before their activations, `reset_after` applies a GRU's
    reset gate after the product, and `coupled` makes an LSTM forget what it admits.
    """
    if not x.rank == input_weights.rank == hidden_weights.rank == 3:
        raise GraphError("the input and both weights need three axes each")
    if cell != "lstm" and (first_memory or peepholes):
        raise GraphError("only an LSTM has a memory and peepholes")
    (time, batch, features), width = x.shape, hidden_weights.shape[2]
    directions, rows = len(REVERSED[direction]), GATES[cell] * width
    for role, operand, shape in (
        ("the input weights", input_weights, (directions, rows, features)),
        ("the hidden weights", hidden_weights, (directions, rows, width)),
        ("the bias", bias, (directions, 2 * rows)),
        ("the lengths", lengths, (batch,)),
        ("the first hidden state", first_hidden, (directions, batch, width)),
        ("the first memory", first_memory, (directions, batch, width)),
        ("the peepholes", peepholes, (directions, 3 * width)),
    ):
        if operand is not None:
            require(operand.rank, "equal", len(shape), f"the rank of {role}")
            for size, wanted in zip(operand.shape, shape, strict=True):
                require(size, "equal", wanted, f"{role} of {list(operand.shape)}, where {list(shape)} is needed")
    if lengths is not None:
        common_dtype(lengths, kind="integers")
    floats = filter(None, (x, input_weights, hidden_weights, bias, first_hidden, first_memory, peepholes))
    dtype = common_dtype(*floats, kind="floats")
    state = TensorType(dtype, (directions, batch, width))
    return TensorType(dtype, (time, batch, directions * width)), *[state] * (1 + (cell == "lstm"))


@recurrent.normalises
def _(
    *inputs: Value | None, cell: str, direction: str, activations: tuple[Activation | str, ...], **options: object
) -> dict[str, object]:
    for kind, name, table in (("cell", cell, GATES), ("direction", direction, REVERSED)):
        if name not in table:
            raise GraphError(f"there is no {kind} {name!r}; choose from {', '.join(table)}")
    usual = USUAL_ACTIVATIONS[cell] * len(REVERSED[direction])
    given = tuple((item,) if isinstance(item, str) else item for item in activations) or usual
    if len(given) != len(usual):
        raise GraphError(f"it needs {len(usual)} activations, not {len(given)}")
    for name, *_ in given:
        if name not in ACTIVATIONS:
            raise GraphError(f"there is no activation {name!r}; choose from {', '.join(ACTIVATIONS)}")
    return {"activations": () if given == usual else given}


@recurrent.defined_as
def _(
    x: Value,
    input_weights: Value,
    hidden_weights: Value,
    bias: Value | None,
    lengths: Value | None,
    *rest: Value | None,
    **attributes: Any,
) -> list[Value]:
    if lengths is not None:
        lengths = unsqueeze(assume_shape(checked_lengths(lengths, x), shape=x.shape[1:2]), 1)
    results = []
    for index, cell in enumerate(cells(**attributes)):
        own = [
            item and squeeze(slice_axis(item, 0, index, index + 1), 0)
            for item in (input_weights, hidden_weights, bias, *rest)
        ]
        results.append(_run_direction(cell, x, lengths, *own))
    sequences, *states = zip(*results, strict=True)
    return [join(sequences, 2), *(join([unsqueeze(state, 0) for state in column], 0) for column in states)]


@composite
def tapped_lstm(
    x: Value,
    input_weights: Value,
    hidden_weights: Value,
    bias: Value | None = None,
    first_hidden: Value | None = None,
    first_memory: Value | None = None,
    *,
    after: tuple[int, ...],
    activations: tuple[Activation, ...] = (),
) -> list[Value]:
    """A forward LSTM that gives every hidden state, its memory `after` each of these numbers of steps, and its last."""
    states: list[Value | None] = [first_hidden, first_memory]
    pieces, memories = [], []
    for start, stop in zip((0, *after), (*after, x.shape[0]), strict=True):
        operands = slice_axis(x, 0, start, stop), input_weights, hidden_weights, bias, None, *states
        piece, *states = recurrent(*operands, cell="lstm", activations=activations)
        pieces.append(piece)
        memories.append(states[1])
    return [join(pieces, 0), *memories]


def checked_lengths(lengths: Value, x: Value) -> Value:
    """The lengths as int64. The run fails unless they lie between zero and the length of `x`."""
    lengths, past_end = as_dtype(lengths, np.int64), x.shape[0] + 1
    return checked_index(where(lengths < 0, past_end, lengths), size=past_end)


def join(parts: Sequence[Value], axis: int) -> Value:
    return concatenate(*parts, axis=axis) if len(parts) > 1 else parts[0]


def equal_parts(x: Value, count: int) -> list[Value]:
    """`x` cut along its last axis."""
    size = x.shape[-1] // count
    return [slice_axis(x, -1, index * size, (index + 1) * size) for index in range(count)]


def _run_direction(cell: Cell, x: Value, lengths: Value | None, *operands: Any) -> list[Value]:
    """Every hidden state, then the last states. The operands have lost their axis of directions."""
    input_weights, hidden_weights, bias, first_hidden, first_memory, peepholes = operands
    (time, batch, _), width, gates = x.shape, hidden_weights.shape[1], GATES[cell.kind]
    x = flip(x, [0]) if cell.reverse else x
    projected, matrix = matmul(x, move_axis(input_weights, 0, 1)), move_axis(hidden_weights, 0, 1)
    if bias is not None:
        input_bias, hidden_bias = equal_parts(bias, 2)
        projected = projected + (input_bias if cell.kind == "gru" else input_bias + hidden_bias)

    def products_of(hidden: Value, start: int, stop: int) -> list[Value]:
        columns = (-1, start * width, stop * width)
        product = matmul(hidden, slice_axis(matrix, *columns))
        return equal_parts(product if bias is None else product + slice_axis(hidden_bias, *columns), stop - start)

    def step(iteration: Value, *states: Value) -> list[Value]:
        now = as_value(time - 1, np.int64) - iteration if cell.reverse else iteration
        row = gather(projected, iteration)
        if cell.kind == "gru":
            inputs, products = equal_parts(row, gates), products_of(states[0], 0, gates - cell.resets_first)
        else:  # With one sum for all the gates, both of its terms share one gradient.
            inputs, products = equal_parts(row + states[0] @ matrix, gates), [as_value(0, x.dtype)] * gates
        if cell.resets_first:
            products += products_of(cell.reset_hidden(inputs, products, states[0]), 2, 3)
        advanced = cell.advance(inputs, products, states, equal_parts(peepholes, 3) if peepholes else ())
        advanced = [assume_shape(state, shape=(batch, width)) for state in advanced]
        if lengths is None:
            return [as_value(True), *advanced, advanced[0]]
        kept = [where(now < lengths, new, old) for new, old in zip(advanced, states, strict=True)]
        return [as_value(True), *kept, where(now < lengths, advanced[0], 0)]

    first = [
        assume_shape(state, shape=(batch, width)) if state else full((batch, width), 0, x.dtype)
        for state in (first_hidden, first_memory)[: 1 + (cell.kind == "lstm")]
    ]
    *last, sequence = while_loop(step, first, time)
    if lengths is not None:
        last = [where(equal(lengths, 0), 0, state) for state in last]
    return [flip(sequence, [0]) if cell.reverse else sequence, *last]
