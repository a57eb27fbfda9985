"""Building, printing, tracing, inlining and specialising graphs."""

import numpy as np
import pytest
from support import assert_close, normal

import fusewright as fw
from fusewright import ops
from fusewright.evaluate import interpret
from fusewright.ir import inline, originating_from, rebuild, specialise, symbol, trace
from fusewright.ir.dimensions import as_symbol

N = as_symbol(symbol("N"))


def positives(x):
    return ops.gather(x, ops.true_positions(x > 0))


def test_printing():
    x = ops.input("x", ["N", 3])
    y = ops.reduce_sum(ops.relu(x @ normal(3, 8) + 1), axes=1)
    assert str(fw.Graph([x], {"y": y}, name="dense")).splitlines() == [
        "dense(x: float32[N, 3]):",
        "  %0: float32[N, 8] = matmul(x, <float32[3, 8]>)",
        "  %1: float32[N, 8] = add(%0, 1.0)",
        "  %2: float32[N, 8] = relu(%1)",
        "  %3: float32[N] = reduce_sum(%2, axes=(1,))",
        "  return y=%3",
    ]


def test_printing_shows_bodies():
    x, flag = ops.input("x", [2]), ops.input("flag", [], bool)
    text = str(fw.Graph([x, flag], ops.if_else(flag, lambda: ops.sin(x), lambda: ops.cos(x))))
    assert text.index("then=") < text.index("sin(captured_0)") < text.index("otherwise=") < text.index("cos(")


def test_a_graph_holds_only_what_its_outputs_need_in_order():
    x = ops.input("x", [2])
    shared, _ = ops.exp(x), ops.log(x)
    graph = fw.Graph([x], shared * shared + shared)
    assert [node.op for node in graph.nodes] == [ops.exp, ops.multiply, ops.add]
    assert [node.op for node in graph.users[shared]] == [ops.multiply, ops.multiply, ops.add]


def test_inputs_must_be_declared_and_distinct():
    x, y = ops.input("x", [2]), ops.input("x", [2])
    with pytest.raises(fw.Error, match="not among the graph's inputs"):
        fw.Graph([x], x + y)
    with pytest.raises(fw.Error, match="distinct names"):
        fw.Graph([x, y], x + y)


def test_errors_name_the_source_node():
    with originating_from(["layer/add"]), pytest.raises(fw.Error, match=r"add \(node 'layer/add'\): broadcasting"):
        ops.input("x", [2]) + ops.input("y", [3])


def test_rebuild_keeps_origins_and_leaves_its_argument_alone():
    x = ops.input("x", [2])
    with originating_from(["first"]):
        graph = fw.Graph([x], -ops.sin(x))
    changed = rebuild(graph, lambda node, inputs: ops.cos(*inputs) if node.op is ops.sin else None)
    assert [(node.op, node.origins) for node in changed.nodes] == [(ops.cos, ("first",)), (ops.negative, ("first",))]
    assert [node.op for node in graph.nodes] == [ops.sin, ops.negative]


def test_a_requirement_outlives_its_node():
    x, y = ops.input("x", ["N"]), ops.input("y", ["M"])
    graph = rebuild(fw.Graph([x, y], ops.assume_shape(x, shape=y.shape)), lambda node, inputs: inputs[0])
    assert not graph.nodes
    with pytest.raises(fw.Error, match=r"'x' of shape \[2\] and 'y' of shape \[3\]"):
        interpret(graph, {"x": normal(2), "y": normal(3)})


def test_trace_turns_outer_values_into_inputs_of_every_body():
    x = ops.input("x", [2])
    outer = ops.exp(x)
    (first, second), captured = trace([lambda item: [item * outer + 1], lambda item: [x]], [x.type])
    assert captured == [outer, x]
    assert len(first.inputs) == len(second.inputs) == 3
    assert [node.op for node in first.nodes] == [ops.multiply, ops.constant_op, ops.add]


def test_inline_takes_sizes_from_its_arguments():
    x, y = ops.input("x", ["N", 2]), ops.input("y", [3, 2])
    (flat,) = inline(fw.Graph([x], ops.reshape(x, shape=[-1])), [y])
    assert flat.shape == (6,)
    assert_close(interpret(fw.Graph([y], flat), {"y": normal(3, 2)})["output"], normal(3, 2).ravel())


def test_each_inlined_copy_decides_its_own_sizes():
    x = ops.input("x", [4])
    body = fw.Graph([x], positives(x))
    results = interpret(fw.Graph([x], [*inline(body, [x]), *inline(body, [-x])]), {"x": [1, -2, 3, 4]})
    assert [array.tolist() for array in results.values()] == [[1, 3, 4], [2]]


def test_specialise_fixes_sizes_in_types_attributes_and_bodies():
    x = ops.input("x", ["N"])
    (total,) = ops.while_loop(lambda _, state: (True, state + ops.reduce_mean(x) * x.shape[0]), [x], x.shape[0])
    graph = specialise(fw.Graph([x], ops.concatenate(total, x, axis=0)), {N: 2})
    assert graph.outputs["output"].shape == (4,)
    assert interpret(graph, {"x": [1, 2]})["output"].tolist() == [7, 8, 1, 2]


def test_specialise_refuses_sizes_that_cannot_work():
    x = ops.input("x", ["N"])
    with pytest.raises(fw.Error, match="4 must stretch to 3"):
        specialise(fw.Graph([x], x + normal(3)), {N: 4})


@pytest.mark.parametrize("specialised", [False, True])
def test_an_ill_typed_branch_fails_only_when_taken(specialised):
    x, flag = ops.input("x", ["N"]), ops.input("flag", [], bool)
    graph = fw.Graph([x, flag], ops.if_else(flag, lambda: x + normal(3), lambda: -x))
    graph = specialise(graph, {N: 2}) if specialised else graph
    assert interpret(graph, {"x": [1, 2], "flag": False})["output_0"].tolist() == [-1, -2]
    with pytest.raises(fw.Error, match="2 must stretch to 3"):
        interpret(graph, {"x": [1, 2], "flag": True})


def test_a_long_chain_needs_no_recursion():
    x = y = ops.input("x", ["N"], np.int64)
    for _ in range(3000):
        y = -y
    graph = specialise(fw.Graph([x], y), {N: 1})
    assert len(str(graph).splitlines()) == 3002
    assert interpret(graph, {"x": [5]})["output"].tolist() == [5]
