import signal
import threading

import numpy as np
import pytest
from support import assert_close, normal

import fusewright as fw
from fusewright import ops
from fusewright.lower import lower
from fusewright.machine import host


def test_sizes_that_depend_on_data(target):
    x = ops.input("x", ["n"])
    kept = ops.gather(x, ops.true_positions(x > 0))
    model = fw.compile(fw.Graph([x], ops.unsqueeze(kept, 1) * kept), target=target, strict=True)
    for data in (normal(7), normal(300), -np.ones(3, np.float32), normal(0)):
        assert_close(model(data), np.outer(data[data > 0], data[data > 0]))


def test_branches_of_different_shapes(target):
    x = ops.input("x", ["n"])
    (result,) = ops.if_else(ops.reduce_sum(x) > 0, lambda: [ops.concatenate(x, x, axis=0)], lambda: [-x])
    model = fw.compile(fw.Graph([x], result + 1), target=target, strict=True)
    assert model([1.0, 2.0]).tolist() == [2, 3, 2, 3]
    assert model([-1.0, -2.0, 0.0]).tolist() == [2, 3, 1]


def test_a_check_in_a_branch_counts_only_there(target):
    x, flag = ops.input("x", ["n"]), ops.input("flag", [], np.bool_)
    (result,) = ops.if_else(flag, lambda: [ops.reduce_sum(ops.reshape(x, shape=(2, 2)))], lambda: [ops.reduce_max(x)])
    model = fw.compile(fw.Graph([x, flag], result), target=target, optimize=False)
    assert model([1.0, 2.0, 3.0], False) == 3
    with pytest.raises(fw.Error, match="3 must equal 4"):
        model([1.0, 2.0, 3.0], True)


def test_a_loop_whose_state_grows_and_swaps(target):
    count = ops.input("count", [], np.int64)

    def step(iteration, older, newer):
        return [ops.constant(True), newer, ops.concatenate(newer, older, axis=0), iteration * iteration]

    model = fw.compile(
        fw.Graph([count], ops.while_loop(step, [ops.constant([0]), ops.constant([1])], count)), target=target
    )
    assert [part.tolist() for part in model(0)] == [[0], [1], []]
    assert [part.tolist() for part in model(3)] == [[1, 0, 1], [1, 0, 1, 1, 0], [0, 1, 4]]
    assert len(model(20)[1]) == 17711


def test_a_size_from_data_must_be_valid(target):
    count = ops.input("count", [], np.int64)
    model = fw.compile(fw.Graph([count], ops.iota(size=ops.as_size(count))), target=target)
    with pytest.raises(fw.Error, match="-2, which is no valid size"):
        model(-2)


def test_an_interrupt_stops_an_endless_loop(request):
    # A process started in the background inherits a handler that ignores the signal.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    x = ops.input("x", [])
    model = fw.compile(fw.Graph([x], ops.while_loop(lambda _, state: [state < 1, state * 0.5], [x], 2**62)))
    threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        model(0.0)
    assert model(4.0) == 2


def test_host_nodes_run_between_compiled_parts():
    x = ops.input("x", ["n", 2])
    types = [fw.ir.TensorType(np.float32, [ops.decided_size(), 2])]
    with fw.ir.originating_from(["distinct"]):
        (rows,) = ops.opaque(x * 2, kind="Unique", types=types, run=lambda x: [np.unique(x, axis=0)])
    graph = fw.Graph([x], rows + ops.reduce_sum(x))
    model = fw.compile(graph)
    assert model([[1.0, 2.0], [0.0, 0.0], [1.0, 2.0]]).tolist() == [[6, 6], [8, 10]]
    assert model.host_nodes == ("Unique (node 'distinct')",)
    with pytest.raises(fw.Error, match="strict.*distinct"):
        fw.compile(graph, strict=True)


def test_a_loop_does_not_copy_state_that_it_leaves_unchanged():
    table, total = ops.input("table", (50, 8)), ops.input("total", (8,))

    def step(iteration, table, total):
        return [ops.constant(True), table, total + ops.gather(table, iteration), total * 2]

    graph = fw.Graph([table, total], ops.while_loop(step, [table, total], 5))
    (loop,) = (step for step in lower(graph, host()).steps if step.kind == "loop")
    assert all(value.shape != (50, 8) for step in loop.bodies["body"].steps for value in step.outputs)
    rows, start = normal(50, 8), normal(8)
    same, last, doubled = fw.compile(graph)(rows, start)
    sums = np.cumsum([start, *rows[:5]], axis=0)
    np.testing.assert_array_equal(same, rows)
    np.testing.assert_array_equal(last, sums[-1])
    np.testing.assert_array_equal(doubled, 2 * sums[:-1])
