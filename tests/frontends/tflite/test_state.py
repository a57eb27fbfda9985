"""What a model keeps from one call to the next, against TFLite Micro or, where that has no kernel, LiteRT."""

from functools import partial

import numpy as np
import pytest
from c_support import on_host
from support import assert_close
from tflite_models import RELU, TANH, Builder

import fusewright as fw

CALLS = 5


def svdf(b, state_dtype=None):
    x, features = b.input(2, 7), b.weights(6, 7)
    if b.quantised:
        limit = np.iinfo(state_dtype).max
        state = b.tensor([2, 24], state_dtype, scale=4 / limit, state=True)
        times = b.tensor([6, 4], state_dtype, scale=0.4 / limit, zero=0, data=b.random.integers(-limit, limit, (6, 4)))
    else:
        state, times = b.tensor([2, 24], state=True), b.weights(6, 4)
    operands = [x, features, times, b.bias(3, state, times), state]
    b.add("SVDF", operands, b.tensor([2, 3]), "SVDF", rank=2, fusedActivationFunction=RELU)


def lstm_weights(b, x, width=6, coupled=False, peepholes=False, projected=None):
    def gates(make):
        return [None if coupled and not number else make() for number in range(4)]

    weights = gates(lambda: b.weights(width, x.shape[-1], reach=0.8))
    recurrent = gates(lambda: b.weights(width, projected or width, reach=0.8))
    watching = gates(lambda: b.weights(width))[:3] if peepholes else [None] * 3
    projection = [b.weights(projected, width, reach=2), b.weights(projected)] if projected else [None] * 2
    return [*weights, *recurrent, *watching, *(item and b.bias(width, x, item) for item in weights), *projection]


def lstm_states(b, hidden=6):
    memory = b.tensor([2, 6], np.int16 if b.quantised else None, scale=2.0**-12, state=True)
    return [b.tensor([2, hidden], reach=1, state=True), memory]


def lstm(b, shape=(2, 3, 5), norms=False, activation=TANH, **variations):
    x, states = b.input(*shape, reach=2), lstm_states(b, variations.get("projected", 6))
    gains = [b.weights(6, reach=1) if norms else None for _ in range(4)]
    operands, y = [x, *lstm_weights(b, x, **variations), *states, *gains], b.tensor([*shape[:-1], 6], like=states[0])
    kind, table = (
        ("LSTM", "LSTM") if len(shape) == 2 else ("UNIDIRECTIONAL_SEQUENCE_LSTM", "UnidirectionalSequenceLSTM")
    )
    b.add(kind, operands, y, table, fusedActivationFunction=activation, cellClip=0.9, projClip=0.5)


def bidirectional_lstm(b, auxiliary):
    """LiteRT misplaces the states of merged outputs whose batch comes first, so there time does."""
    x, extra = (b.input(2, 3, 5), b.input(2, 3, 5)) if auxiliary else (b.input(3, 2, 5), None)
    extras = [b.weights(6, 5) if auxiliary == "weighted" else None for _ in range(8)]
    operands = [
        x,
        *lstm_weights(b, x),
        *lstm_weights(b, x, peepholes=True),
        *lstm_states(b),
        *lstm_states(b),
        extra,
        *extras,
    ]
    outputs = [b.tensor([]) for _ in range(2 if auxiliary else 1)]
    options = {"fusedActivationFunction": TANH, "timeMajor": not auxiliary, "mergeOutputs": not auxiliary}
    b.add("BIDIRECTIONAL_SEQUENCE_LSTM", operands, outputs, "BidirectionalSequenceLSTM", **options)


def rnn(b, kind, table, shape, **options):
    def direction():
        return [b.weights(6, 5), b.weights(6, 6), b.weights(6), b.tensor([2, 6], state=True)]

    operands = [b.input(*shape), *direction()]
    operands += [*direction(), b.input(*shape), b.weights(6, 5), b.weights(6, 5)] if "BI" in kind else []
    b.add(kind, operands, b.tensor([]), table, fusedActivationFunction=TANH, **options)


def history(b):
    """A resource variable holds the last two inputs. It starts at values of its own."""

    def initialise(s):
        s.add("ASSIGN_VARIABLE", [s.handle("past"), s.tensor([2, 3], scale=0.1, zero=0, data=np.arange(6))], [])
        return []

    b.add("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=b.subgraph(initialise))
    x, handle = b.input(1, 3, scale=0.1, zero=0), b.handle("past")
    past = b.add("READ_VARIABLE", [handle], b.tensor([2, 3], like=x))
    window = b.add("CONCATENATION", [past, x], b.tensor([3, 3], like=x), "Concatenation")
    recent = b.add("SLICE", [window, b.integers([1, 0]), b.integers([2, 3])], b.tensor([2, 3], like=x))
    b.add("ASSIGN_VARIABLE", [handle, recent], [])
    b.add("FULLY_CONNECTED", [window, b.weights(4, 9)], b.tensor([1, 4]), "FullyConnected")


def variable_in_control_flow(b):
    """A loop adds its input to a variable twice, and a branch then doubles that if the input is positive."""

    def change(s, kind, operand):
        handle = s.handle("total")
        old = s.add("READ_VARIABLE", [handle], s.tensor([1]))
        s.add("ASSIGN_VARIABLE", [handle, s.add(kind, [old, operand], s.tensor([1]), kind.title())], [])

    def initialise(s):
        s.add("ASSIGN_VARIABLE", [s.handle("total"), s.floats([3])], [])
        return []

    def body(s):
        count, x = s.input(dtype=np.int32), s.input(1)
        change(s, "ADD", x)
        return [s.add("ADD", [count, s.integers(1)], s.tensor([], np.int32), "Add"), x]

    def test(s):
        count, _ = s.input(dtype=np.int32), s.input(1)
        return [s.add("LESS", [count, s.integers(2)], s.tensor([], np.bool_))]

    def side(factor):
        return b.subgraph(lambda s: change(s, "MUL", s.floats([factor])) or [s.add("NEG", [s.input(1)], s.tensor([1]))])

    b.add("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=b.subgraph(initialise))
    x, indices = b.input(1), {"condSubgraphIndex": b.subgraph(test), "bodySubgraphIndex": b.subgraph(body)}
    b.add("WHILE", [b.integers(0), x], [b.tensor([], np.int32), b.tensor([1])], "While", **indices)
    positive = b.add("GREATER", [x, b.floats([0])], b.tensor([1], np.bool_))
    b.add("IF", [positive, x], b.tensor([1]), "If", thenSubgraphIndex=side(2), elseSubgraphIndex=side(1))
    b.add("READ_VARIABLE", [b.handle("total")], b.tensor([1]))


def circular_buffer(b):
    x = b.input(1, 1, 2, 3)
    window = b.add("CIRCULAR_BUFFER", [x], b.tensor([1, 3, 2, 3], like=x, state=True), cycles_max=1)
    b.add("FULLY_CONNECTED", [window, b.weights(4, 18)], b.tensor([1, 4]), "FullyConnected")


def periodic_buffer(b):
    x = b.input(1, 1, 2, 3)
    b.add("CIRCULAR_BUFFER", [x], [b.tensor([1, 3, 2, 3], like=x, state=True), b.tensor([1], np.bool_)], cycles_max=3)


def random(b, kind):
    operands = [b.input(3, 6), b.integers(5)] if kind == "MULTINOMIAL" else [b.integers([3, 3])]
    b.add(kind, operands, b.tensor([], np.int64 if kind == "MULTINOMIAL" else None), "Random", seed=-7, seed2=2**40 + 5)


ON_MICRO = {
    "svdf": ("float32", svdf),
    "svdf-int16-state": ("int8", partial(svdf, state_dtype=np.int16)),
    "svdf-int8-state": ("int8", partial(svdf, state_dtype=np.int8)),
    "lstm": ("float32", lstm),
    "lstm-int8": ("int8", lstm),
    "history": ("int8", history),
    "circular-buffer": ("int8", circular_buffer),
    "periodic-buffer": ("int8", periodic_buffer),
}
ON_LITERT = {
    "lstm-coupled-peepholes": partial(lstm, coupled=True, peepholes=True, activation=RELU),
    "lstm-projected-norms": partial(lstm, projected=4, norms=True, peepholes=True),
    "lstm-one-step": partial(lstm, shape=(2, 5), projected=4),
    **{f"bidirectional-lstm-{x}": partial(bidirectional_lstm, auxiliary=x) for x in (None, "weighted", "alone")},
    "rnn": partial(rnn, kind="RNN", table="RNN", shape=(2, 5)),
    "sequence-rnn": partial(
        rnn, kind="UNIDIRECTIONAL_SEQUENCE_RNN", table="SequenceRNN", shape=(3, 2, 5), timeMajor=True
    ),
    "bidirectional-rnn": partial(
        rnn, kind="BIDIRECTIONAL_SEQUENCE_RNN", table="BidirectionalSequenceRNN", shape=(2, 3, 5), mergeOutputs=True
    ),
    "control-flow": variable_in_control_flow,
    **{kind: partial(random, kind=kind) for kind in ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL")},
}
RUNS = [(name, "interpreter") for name in (*ON_MICRO, *ON_LITERT)]
RUNS += [
    (name, target) for name in ("svdf-int16-state", "lstm-int8", "history", "control-flow") for target in ("cpu", "c")
]


@pytest.mark.parametrize(("name", "target"), RUNS)
def test_state_carries_over_until_a_reset(name, target, tmp_path):
    dtype, build = ON_MICRO.get(name) or ("float32", ON_LITERT[name])
    build(builder := Builder(dtype))
    path, oracle = builder.save(tmp_path), builder.micro() if name in ON_MICRO else builder.litert()
    model = on_host(path, tmp_path) if target == "c" else fw.compile(path, target=target)
    feeds = [builder.feed() for _ in range(CALLS)]
    expected = [oracle(feed) for feed in feeds]
    for number in (*range(CALLS), 0):
        for got, want in zip(model.run(feeds[number]).values(), expected[number], strict=True):
            assert_close(got, want, 1e-4)
        if number == CALLS - 1:
            model.reset()


def test_a_circular_buffer_holds_back_what_follows_it(tmp_path):
    b = Builder("int8")
    x = b.input(1, 1, 1, 1, zero=0)
    pair = b.add("CIRCULAR_BUFFER", [x], b.tensor([1, 2, 1, 1], like=x, state=True), cycles_max=2)
    last = b.add(
        "CIRCULAR_BUFFER",
        [b.add("RESHAPE", [pair], b.tensor([1, 1, 2, 1], like=x))],
        b.tensor([1, 2, 2, 1], like=x, state=True),
        cycles_max=1,
    )
    b.add("RESHAPE", [last], b.tensor([4], like=x))
    model = fw.compile(b.save(tmp_path), target="interpreter")
    outputs = [model(np.full(x.shape, number, np.int8)).tolist() for number in range(1, 6)]
    assert outputs == [[0, 0, 0, 0], [0, 0, 1, 2], [0, 0, 1, 2], [1, 2, 3, 4], [1, 2, 3, 4]]


@pytest.mark.parametrize("batch", [4, "batch"])
def test_a_resized_batch_has_state_for_each_row(batch, tmp_path):
    lstm(builder := Builder("int8"))
    model, oracles = (
        fw.compile(builder.save(tmp_path), target="interpreter", shapes={"t0": (batch, 3, 5)}),
        [builder.micro() for _ in "ab"],
    )
    for _ in range(2):
        feeds = [builder.feed() for _ in oracles]
        want = np.concatenate([oracle(feed)[0] for oracle, feed in zip(oracles, feeds, strict=True)])
        assert_close(model(np.concatenate([feed["t0"] for feed in feeds])), want)


def test_a_variable_that_no_call_assigns_is_a_constant(tmp_path):
    history(builder := Builder("float32"))
    del builder.graph.operators[-2]
    assert [value.name for value in fw.load(builder.save(tmp_path)).inputs] == list(builder.feed())
