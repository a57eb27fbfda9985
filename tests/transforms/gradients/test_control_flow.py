"""Gradients through branches and loops."""

import numpy as np
import pytest
from gradient_checks import check_against_interpreter, check_gradients, graph_of
from support import assert_close, normal, run

import fusewright as fw
from fusewright import ops
from fusewright.ir import subgraphs
from fusewright.ops.recurrent import recurrent


def arrays(*shapes):
    return [normal(*shape, seed=position, dtype=np.float64) for position, shape in enumerate(shapes)]


@pytest.mark.parametrize("taken", [True, False])
def test_branches(taken):
    def function(x, y, flag):
        first, second = ops.if_else(flag, lambda: [ops.sin(x) * y, x], lambda: [x * x, ops.exp(x)])
        return first * second + y

    check_gradients(*graph_of(function, [*arrays((2, 3), (3,)), np.array(taken)]), order=2)


@pytest.mark.parametrize("taken", [True, False])
def test_branches_that_differ_in_shape(taken):
    def function(x, flag):
        return ops.tanh(ops.if_else(flag, lambda: ops.concatenate(x, x * x, axis=0), lambda: x)[0])

    check_gradients(*graph_of(function, [*arrays((3,)), np.array(taken)], [("N",), ()]), order=2)


def test_a_branch_that_fails_is_harmless_until_taken():
    def function(x, flag):
        return ops.if_else(flag, lambda: x * x, lambda: ops.fail(message="no way", types=[x.type]))

    graph, feed = graph_of(function, [*arrays((3,)), np.array(True)])
    check_gradients(graph, feed)
    with pytest.raises(fw.Error, match="no way"):
        run(fw.grad(graph), {**feed, "b": np.array(False)}, "interpreter")


def scan(xs, state, matrix):
    def step(iteration, hidden, count):
        hidden = ops.tanh(hidden @ matrix + ops.gather(xs, iteration) * ops.cast(count, dtype=xs.dtype))
        return True, hidden, count + 1, hidden * hidden

    last, _, squares = ops.while_loop(step, [state, 1], xs.shape[0])
    return ops.reduce_sum(squares, axes=0) + last


@pytest.mark.parametrize("steps", [0, 1, 4])
def test_a_counted_loop(steps):
    operands = arrays((steps, 2, 3), (2, 3), (3, 3))
    check_gradients(*graph_of(scan, operands, [("T", "B", 3), ("B", 3), (3, 3)]), order=2)


def test_states_whose_shapes_prove_steady_only_at_run_time():
    graph, feed = graph_of(scan, arrays((4, 2, 3), (2, 3), (3, 3)), [(None, None, 3), (None, 3), (3, 3)])
    check_gradients(graph, feed, order=2)
    with pytest.raises(fw.Error, match="must equal"):
        run(fw.grad(graph), {**feed, "b": feed["b"][:1]}, "interpreter")


def test_loops_compile(target):
    operands = [array.astype(np.float32) for array in arrays((4, 2, 3), (2, 3), (3, 3))]
    graph, feed = graph_of(scan, operands, [("T", "B", 3), ("B", 3), (3, 3)])
    check_against_interpreter(fw.grad(graph), feed, target)


def test_the_backward_loop_carries_no_whole_sequence():
    graph, _ = graph_of(scan, arrays((50, 2, 3), (2, 3), (3, 3)))
    bodies = [body for node in fw.grad(graph).nodes for body in subgraphs(node).values()]
    assert max(value.size for body in bodies for node in body.nodes for value in node.outputs) <= 9


def test_a_recurrent_layer_runs_once_forwards_and_multiplies_once_a_step():
    shapes = (5, 2, 3), (1, 16, 3), (1, 16, 4), (1, 32)
    graph, feed = graph_of(lambda *operands: recurrent(*operands, cell="lstm")[0], arrays(*shapes))
    nodes = fw.grad(graph).nodes
    bodies = [body for node in nodes for body in subgraphs(node).values()]
    assert [sum(node.op is ops.matmul for node in body.nodes) for body in bodies] == [1, 1]
    assert not {recurrent, ops.scatter} & {node.op for node in nodes}
    check_gradients(graph, feed, order=2)
    check_against_interpreter(fw.grad(graph), feed, "cpu")


def test_a_loop_that_stops_by_itself():
    def function(x, rate):
        def step(iteration, value):
            grown = value * rate
            return ops.reduce_sum(grown) < 100, grown, ops.sqrt(value)

        last, roots = ops.while_loop(step, [x], 2**63 - 1)
        return last + ops.reduce_sum(roots, axes=0)

    check_gradients(*graph_of(function, [np.array([1.0, 2.0]), np.array(1.9)]), order=2)


def test_states_that_start_varying_late_or_swap():
    def function(x):
        zeros = ops.full(x.shape, 0.5, x.dtype)
        return ops.while_loop(lambda _, a, b, c: (True, ops.sin(b), c * a, c + x), [zeros] * 3, 5)[0]

    check_gradients(*graph_of(function, arrays((3,))))


def test_an_operand_that_is_state_table_and_factor():
    def function(x, y):
        def step(iteration, state):
            return (
                True,
                state * ops.gather(x, iteration) + ops.gather(y, iteration, axis=1) * ops.gather(y, 2 - iteration),
                y,
            )

        last, copies = ops.while_loop(step, [x], 3)
        return last * copies

    check_gradients(*graph_of(function, arrays((3,), (3, 3))))


def test_nested_loops_and_branches():
    def function(x, y):
        def outer(count, state):
            (inner,) = ops.while_loop(lambda _, value: (True, ops.sin(value * y)), [state], count)
            return True, *ops.if_else(count < 2, lambda: inner * x, lambda: inner + y)

        return ops.while_loop(outer, [x], 4)

    check_gradients(*graph_of(function, arrays((2,), (2,))), order=2)


def test_weights_inside_bodies():
    x, flag = ops.input("x", [2]), ops.input("flag", [], bool)
    rate = ops.constant([2.0, 3.0], name="rate")
    (y,) = ops.if_else(flag, lambda: ops.while_loop(lambda _, value: (True, value * rate), [x], 3), lambda: x)
    graph = fw.Graph([x, flag], y)
    feed = {"x": np.float32([1, 10]), "flag": True}
    assert_close(run(fw.grad(graph, wrt="rate"), feed, "interpreter")[1], np.float32([12, 270]))
    trainable = fw.grad(fw.weights_as_inputs(graph), wrt="rate")
    assert_close(run(trainable, {**feed, "rate": np.float32([1, 2])}, "interpreter")[1], np.float32([3, 120]))


def test_a_growing_state_is_refused():
    graph, _ = graph_of(lambda x: ops.while_loop(lambda _, y: (True, ops.concatenate(y, y, axis=0)), [x], 2), [[1.0]])
    with pytest.raises(fw.Error, match="loop has no gradient: its states"):
        fw.grad(graph)


def test_a_body_that_cannot_be_repeated_is_refused():
    def function(x):
        return ops.while_loop(lambda _, y: (True, y * ops.opaque(kind="Noise", types=[x.type])[0]), [x], 2)

    with pytest.raises(fw.Error, match="same result twice"):
        fw.grad(graph_of(function, [[1.0]])[0])


@pytest.mark.parametrize(
    ("cell", "gates", "options"),
    [("lstm", 4, {"direction": "bidirectional"}), ("gru", 3, {}), ("gru", 3, {"reset_after": True}), ("rnn", 1, {})],
)
def test_recurrent_layers(cell, gates, options):
    directions = 1 + ("direction" in options)

    def function(x, input_weights, hidden_weights, bias, first, lengths):
        sequence, *last = recurrent(x, input_weights, hidden_weights, bias, lengths, first, cell=cell, **options)
        return sequence * ops.reduce_sum(last[-1])

    shapes = [(4, 2, 3), (directions, gates * 2, 3), (directions, gates * 2, 2), (directions, gates * 4)]
    operands = [*arrays(*shapes, (directions, 2, 2)), np.array([4, 2])]
    check_gradients(*graph_of(function, operands, [("T", "B", 3), *shapes[1:], (directions, "B", 2), ("B",)]))
