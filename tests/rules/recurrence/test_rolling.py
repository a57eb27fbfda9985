"""Unrolled cells become layers. The oracle is the unrolled graph itself, which NumPy runs node by node."""

import itertools
from collections import Counter

import numpy as np
import onnx
import pytest
from support import assert_close, normal, run, run_onnxruntime

import fusewright as fw
from fusewright import ops
from fusewright.ir import originating_from

TIME, BATCH, WIDTH = 4, 3, 5
GATES = {"lstm": 4, "gru": 3, "rnn": 1}
seeds = itertools.count()


@pytest.fixture(autouse=True)
def same_weights_whichever_tests_run():
    global seeds
    seeds = itertools.count()


def weights(*shape):
    return normal(*shape, seed=next(seeds)) / 2


def split(x, count):
    size = x.shape[-1] // count
    return [ops.slice_axis(x, -1, index * size, (index + 1) * size) for index in range(count)]


def gates(count, features=WIDTH, width=WIDTH, style="two products"):
    """A function from x and h to what goes into each gate."""
    left, right, bias = weights(features, count * width), weights(width, count * width), weights(count * width)
    whole, parts = np.vstack([left, right]), [np.split(array, count, -1) for array in (left, right, bias)]
    return {
        "two products": lambda x, h: split(x @ left + bias + h @ right, count),
        "swapped": lambda x, h: split(bias[None] + (h @ right + x @ left), count),
        "no bias": lambda x, h: split(x @ left + h @ right, count),
        "concatenated": lambda x, h: split(ops.concatenate(h, x, axis=-1) @ whole + bias, count),
        "separate": lambda x, h: [x @ w + (h @ r + b) for w, r, b in zip(*parts, strict=True)],
        "copied": lambda x, h: split(x @ left.copy() + h @ right.copy() + bias.copy(), count),
        "expanded": lambda x, h: split(
            x @ left + h @ right + ops.broadcast_to(ops.reshape(bias, shape=(1, -1)), shape=(x.shape[0], bias.size)),
            count,
        ),
    }[style]


def lstm(gates, order="ifgo", gate=ops.sigmoid):
    def cell(x, h, c):
        i, f, g, o = (dict(zip(order, parts, strict=True))[name] for parts in [gates(x, h)] for name in "ifgo")
        c = gate(f + 1) * c + gate(i) * ops.tanh(g)
        return gate(o) * ops.tanh(c), c

    return cell


BLENDS = {
    "keep": lambda z, n, h: (1 - z) * n + z * h,
    "admit": lambda z, n, h: h * (1 - z) + n * z,
    "from the candidate": lambda z, n, h: (h - n) * z + n,
    "from the state": lambda z, n, h: h + z * (n - h),
}


def gru(reset_after=True, blend="keep", features=WIDTH):
    openings, left, right, bias = gates(2, features), weights(features, WIDTH), weights(WIDTH, WIDTH), weights(WIDTH)

    def cell(x, h):
        r, z = map(ops.sigmoid, openings(x, h))
        total = x @ left + r * (h @ right + bias) + 0.25 if reset_after else x @ left + (r * h) @ right + bias
        return [BLENDS[blend](z, ops.tanh(total), h)]

    return cell


def rnn(gates, activation=ops.tanh):
    return lambda x, h: [activation(gates(x, h)[0])]


def zeros(count, batch=BATCH, width=WIDTH):
    return [ops.full(ops.input("like", [batch, width]).shape, 0.0)] * count


def sequence(batch=BATCH, time=TIME, axis=0):
    x = ops.input("x", [batch, time, WIDTH] if axis else [time, batch, WIDTH])
    return x, [ops.squeeze(ops.slice_axis(x, axis, now, now + 1), axis) for now in range(time)]


def unroll(cell, steps, states):
    """For each kind of state, its value after every step."""
    return list(zip(*[states := cell(x, *states) for x in steps], strict=True))


def stack(values, axis=0):
    return ops.concatenate(*(ops.unsqueeze(value, axis) for value in values), axis=axis)


def optimised(inputs, outputs):
    """The optimised graph, once it has given the right values, and the feed."""
    graph = fw.Graph(inputs, outputs)
    shapes = {value.name: [size if isinstance(size, int) else 2 for size in value.shape] for value in inputs}
    feed = {name: weights(*shape) for name, shape in shapes.items()}
    result = fw.optimize(graph)
    wanted = run(graph, feed, "interpreter", optimize=False)
    for got, want in zip(run(result, feed, "interpreter", optimize=False), wanted, strict=True):
        assert_close(got, want)
    return result, feed, wanted


def census(inputs, outputs):
    return Counter(node.op.name for node in optimised(inputs, outputs)[0].nodes if node.output.constant is None)


def assert_rolled(counts, layers=1):
    assert counts["recurrent"] == layers
    assert not counts.keys() & {"sigmoid", "hard_sigmoid", "tanh", "relu", "exp", "matmul"}


@pytest.mark.parametrize(
    "style", ["two products", "swapped", "no bias", "concatenated", "separate", "copied", "expanded"]
)
@pytest.mark.parametrize("batch", [1, BATCH, "N"])
def test_any_arrangement_of_the_products(style, batch):
    x, steps = sequence(batch)
    hidden, _ = unroll(lstm(gates(4, style=style)), steps, zeros(2, batch))
    assert census([x], stack(hidden)) == {"recurrent": 1}


@pytest.mark.parametrize("order", ["iofg", "gfio", "fogi"])
def test_any_order_of_gates(order):
    x, steps = sequence(axis=1)
    hidden, memory = unroll(lstm(gates(4), order), steps, zeros(2))
    counts = census([x], [stack(hidden, 1), memory[-1]])
    assert_rolled(counts)
    assert "concatenate" not in counts


@pytest.mark.parametrize("blend", BLENDS)
@pytest.mark.parametrize("reset_after", [False, True])
@pytest.mark.parametrize(("batch", "first"), [(1, 0.0), (BATCH, 0.0), (BATCH, 1.0)])
def test_gru(blend, reset_after, batch, first):
    x, steps = sequence(batch)
    assert_rolled(census([x], stack(*unroll(gru(reset_after, blend), steps, [ops.full([batch, WIDTH], first)]))))


@pytest.mark.parametrize("activation", [ops.tanh, ops.relu, ops.sigmoid])
def test_plain_rnn(activation):
    x, steps = sequence()
    assert census([x], stack(*unroll(rnn(gates(1), activation), steps, zeros(1)))) == {"recurrent": 1}


def test_hard_sigmoid_gates():
    x, steps = sequence()
    hidden, _ = unroll(lstm(gates(4), gate=lambda x: ops.hard_sigmoid(x, alpha=0.3)), steps, zeros(2))
    assert_rolled(census([x], stack(hidden)))


@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize("first", ["input", "constant", "one row", "ones", "computed"])
def test_any_first_state(kind, first):
    x, steps = sequence()
    cell = {"lstm": lstm(gates(4)), "gru": gru(), "rnn": rnn(gates(1))}[kind]
    given = ops.input("state", [BATCH, WIDTH])
    state = {
        "input": given,
        "constant": ops.constant(weights(BATCH, WIDTH)),
        "one row": ops.constant(weights(1, WIDTH)),
        "ones": ops.full(given.shape, 1.0),
        "computed": ops.tanh(given),
    }[first]
    counts = census([x, given], stack(unroll(cell, steps, [state] * (1 + (kind == "lstm")))[0]))
    assert_rolled(counts - Counter(tanh=first == "computed"))


@pytest.mark.parametrize("rows", [0, 1, BATCH])
def test_a_first_state_that_is_folded_away(rows):
    x, steps = sequence()
    left, right, bias = weights(WIDTH, 4 * WIDTH), weights(WIDTH, 4 * WIDTH), weights(4 * WIDTH)
    i, _, g, o = split(steps[0] @ left + (weights(rows, WIDTH) @ right + bias if rows else bias), 4)
    memory = ops.sigmoid(i) * ops.tanh(g)
    first = ops.sigmoid(o) * ops.tanh(memory)
    hidden, _ = unroll(lstm(lambda x, h: split(x @ left + h @ right + bias, 4)), steps[1:], [first, memory])
    assert census([x], stack([first, *hidden])) == {"recurrent": 1}


def test_a_first_step_that_no_state_explains_stays_outside():
    x, steps = sequence()
    left, right = weights(WIDTH, 4 * WIDTH), weights(WIDTH, 4 * WIDTH)
    first = lstm(lambda x, h: split(x @ left + weights(4 * WIDTH), 4))(steps[0], *zeros(2))
    hidden, _ = unroll(lstm(lambda x, h: split(x @ left + h @ right, 4)), steps[1:], first)
    counts = census([x], stack(hidden))
    assert (counts["recurrent"], counts["tanh"]) == (1, 2)


def test_weights_that_are_inputs():
    x, steps = sequence()
    left, right, bias = ops.input("w", [WIDTH, 20]), ops.input("r", [20, WIDTH]), ops.input("b", [20])
    cell = lstm(lambda x, h: split(x @ left + h @ ops.transpose(right, permutation=(1, 0)) + bias, 4))
    assert_rolled(census([x, left, right, bias], stack(unroll(cell, steps, zeros(2))[0])))


@pytest.mark.parametrize("batch", [1, BATCH])
def test_one_input_product_for_all_steps(batch):
    x, right = ops.input("x", [batch, TIME, 7]), weights(WIDTH, 20)
    projected = x @ weights(7, 20) + weights(20)
    steps = [ops.gather(projected, np.array(now), axis=1) for now in range(TIME)]
    hidden, _ = unroll(lstm(lambda x, h: split(x + h @ right, 4)), steps, zeros(2, batch))
    counts = census([x], stack(hidden, 1))
    assert_rolled(counts)
    assert "concatenate" not in counts


@pytest.mark.parametrize("fault", ["overlapping", "unequal", "weights differ", "bias differs", "bias varies by row"])
def test_what_is_no_layer(fault):
    x, steps = sequence(4 * WIDTH)
    left, right, by_row = weights(WIDTH, 20), weights(WIDTH, 20), weights(20, 1)
    spans = {"overlapping": [(0, 5), (3, 8), (10, 15), (15, 20)], "unequal": [(0, 1), (5, 10), (10, 15), (15, 20)]}

    def faulty(x, h):
        total = x @ left + h @ (weights(WIDTH, 20) if fault == "weights differ" else right)
        total += {"bias differs": weights(20), "bias varies by row": by_row}.get(fault, 1)
        return [ops.slice_axis(total, 1, *span) for span in spans[fault]] if fault in spans else split(total, 4)

    assert "recurrent" not in census([x], stack(unroll(lstm(faulty), steps, zeros(2, 4 * WIDTH))[0]))


def test_one_step_and_dense_layers_stay():
    x, steps = sequence()
    shared = weights(WIDTH, WIDTH)
    outputs = [
        lstm(gates(4))(steps[0], steps[1], steps[2])[0],
        ops.tanh(ops.tanh(ops.tanh(x @ shared) @ shared) @ shared),
    ]
    assert "recurrent" not in census([x], outputs)


@pytest.mark.parametrize(("numerator", "offset", "found"), [(1, 1, True), (2, 1, False), (1, 2, False)])
def test_spelled_out_sigmoid(numerator, offset, found):
    x = ops.input("x", [BATCH, WIDTH])
    counts = census([x], ops.full(x.shape, float(numerator)) / (offset + ops.exp(-x)))
    assert (counts == {"sigmoid": 1}) if found else ("sigmoid" not in counts)


def test_ones_that_stretch_a_sigmoid():
    x = ops.input("x", [WIDTH])
    assert census([x], np.ones((2, WIDTH), np.float32) / (1 + ops.exp(-x)))["sigmoid"] == 1


def test_middle_values_are_kept():
    x, steps = sequence()
    inner, seen = gates(4), []
    hidden, memory = unroll(lstm(lambda x, h: seen.append(inner(x, h)) or seen[-1]), steps, zeros(2))
    assert census([x], [hidden[-1], hidden[1], ops.sigmoid(seen[2][0])])["recurrent"] == 1
    assert census([x], [hidden[-1], memory[0], memory[2]]).keys() <= {"tapped_lstm", "slice", "reshape"}


def test_only_the_last_state():
    x, steps = sequence()
    hidden, memory = unroll(lstm(gates(4)), steps, zeros(2))
    assert census([x], hidden[-1]) == census([x], memory[-1]) == {"recurrent": 1, "reshape": 1}


@pytest.mark.parametrize("batch", [BATCH, "N"])
@pytest.mark.parametrize(("taps", "layers"), [([1], 1), ([0, 2], 3)])
def test_middle_memories_are_saved(batch, taps, layers, tmp_path):
    (x, steps), state = sequence(batch), ops.input("state", [batch, WIDTH])
    hidden, memory = unroll(lstm(gates(4)), steps, [state, -state])
    graph, feed, wanted = optimised([x, state], [stack(hidden), memory[-1], *(memory[tap] for tap in taps)])
    fw.save(graph, tmp_path / "saved.onnx")
    assert [node.op_type for node in onnx.load(tmp_path / "saved.onnx").graph.node].count("LSTM") == layers
    for got, want in zip(run_onnxruntime(tmp_path / "saved.onnx", feed), wanted, strict=True):
        assert_close(got, want)


def test_a_stack_of_unequal_widths_copies_nothing():
    x, steps = sequence()
    for features, width in [(WIDTH, 8), (8, 8), (8, 2)]:
        steps, _ = unroll(lstm(gates(4, features, width)), steps, zeros(2, width=width))
    assert census([x], stack(steps)) == {"recurrent": 3}


def test_a_stack_of_plain_layers():
    x, steps = sequence()
    for _ in range(3):
        (steps,) = unroll(rnn(gates(1)), steps, zeros(1))
    assert census([x], stack(steps)) == {"recurrent": 3}


def test_a_reversed_direction():
    x, steps = sequence()
    (hidden,) = unroll(gru(), steps[::-1], zeros(1))
    assert census([x], stack(hidden[::-1])) == {"recurrent": 1}
    assert_rolled(census([x], stack(hidden)))


def both_ways(steps, features, states):
    forward, _ = unroll(lstm(gates(4, features)), steps, states)
    backward, _ = unroll(lstm(gates(4, features, style="no bias")), steps[::-1], zeros(2, states[0].shape[0]))
    return [ops.concatenate(*pair, axis=1) for pair in zip(forward, backward[::-1], strict=True)]


@pytest.mark.parametrize("batch", [1, BATCH, "N"])
def test_a_bidirectional_stack_copies_nothing(batch):
    x, steps = sequence(batch)
    for features in (WIDTH, 2 * WIDTH, 2 * WIDTH):
        steps = both_ways(steps, features, zeros(2, batch))
    assert census([x], stack(steps)) == {"recurrent": 3}


def test_both_directions_over_separate_inputs():
    inputs = [ops.input(f"x{now}", [BATCH, WIDTH]) for now in range(TIME + 1)]
    assert_rolled(census(inputs, stack(both_ways(inputs[1:], WIDTH, inputs[:1] * 2))))


def test_a_direction_that_starts_from_the_other_is_not_paired():
    x, steps = sequence()
    (forward,) = unroll(gru(), steps, zeros(1))
    (backward,) = unroll(gru(), steps[::-1], forward[-1:])
    assert_rolled(census([x], [stack(forward), stack(backward)]), layers=2)


def test_steps_that_feed_on_their_output_stay_unrolled():
    x, steps = sequence()
    cell, dense = gru(), weights(WIDTH, WIDTH)
    (hidden,) = unroll(cell, steps, zeros(1))[0][-1:]
    for _ in range(3):
        (hidden,) = cell(hidden @ dense, hidden)
    counts = census([x], hidden)
    assert (counts["recurrent"], counts["tanh"]) == (1, 3)


def test_chains_that_feed_each_other_stay_unrolled():
    states = inputs = [ops.input(name, [BATCH, WIDTH]) for name in "ab"]
    cells = gru(), gru()
    for _ in range(2):
        states = [*cells[0](-states[1], states[0]), *cells[1](-states[0], states[1])]
    assert census(inputs, states)["tanh"] >= 2


def test_a_long_chain():
    x, steps = sequence(1, time=600)
    assert census([x], stack(unroll(lstm(gates(4)), steps, zeros(2, 1))[0])) == {"recurrent": 1}


def one_step_layers(kind):
    parameters = weights(1, GATES[kind] * WIDTH, WIDTH), weights(1, GATES[kind] * WIDTH, WIDTH), None, None
    return lambda x, *states: ops.recurrent(ops.unsqueeze(x, 0), *parameters, *states, cell=kind)[1:]


@pytest.mark.parametrize("kind", GATES)
def test_layers_of_one_step_are_joined(kind):
    x, steps = sequence()
    hidden, *memory = unroll(one_step_layers(kind), steps, [])
    assert census([x], [ops.concatenate(*hidden, axis=0), *(column[-1] for column in memory)]) == {"recurrent": 1}


def test_layers_of_one_step_keep_a_middle_memory_and_feedback():
    x, steps = sequence()
    cell = one_step_layers("lstm")
    hidden, memory = unroll(cell, steps, [])
    assert census([x], [hidden[-1], memory[1]])["recurrent"] == 2
    assert census([x], cell(ops.squeeze(-hidden[-1], 0), hidden[-1], memory[-1]))["recurrent"] == 2


@pytest.mark.parametrize("batch", [1, BATCH, "N"])
@pytest.mark.parametrize("axis", [0, 1])
def test_dense_layers_around_each_step_run_once(batch, axis):
    x, steps = sequence(batch, axis=axis)
    first, last, bias = weights(WIDTH, 7), weights(WIDTH, 2), weights(1, 2)
    (hidden,) = unroll(gru(features=7), [ops.relu(step @ first) for step in steps], zeros(1, batch))
    counts = census([x], stack([bias - state @ last for state in hidden], axis))
    assert (counts["recurrent"], counts["matmul"], counts["concatenate"]) == (1, 2, 0)


def test_work_that_differs_by_row_stays_with_its_step():
    x, steps = sequence()
    by_row = weights(BATCH, 1)
    assert census([x], ops.concatenate(*(step * by_row for step in steps), axis=0))["multiply"] == TIME


def test_a_layer_remembers_the_nodes_that_it_replaces():
    x = ops.input("x", [TIME, BATCH, WIDTH])
    with originating_from(["before"]):
        steps = [ops.gather(-x, np.array(now)) for now in range(TIME)]
    inner = originating_from(["product"])(gates(4))
    with originating_from(["cell"]):
        hidden, _ = unroll(lstm(inner), steps, zeros(2))
    (layer,) = (node for node in fw.optimize(fw.Graph([x], hidden[-1])).nodes if node.op is ops.recurrent)
    assert set(layer.origins) == {"product", "cell"}
