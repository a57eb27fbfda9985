"""What the engine sees to, so that no rule has to."""

import numpy as np
import onnx
import pytest
from support import assert_close, normal, run

import fusewright as fw
from fusewright import ops
from fusewright.ir import composite, originating_from, primitive
from fusewright.rewrite import Explanation, each_node, need, repeated, rewrite, rule, whole_graph

x, y = (ops.input(name, [2, 2]) for name in "xy")
FEED = {"x": normal(2, 2), "y": normal(2, 2, seed=1)}


@composite
def dense_relu(a, b):
    return ops.relu(a @ b)


@rule(lambda a, b: ops.relu(a @ b))
def fuse(a, b):
    return dense_relu(a, b)


def names(graph):
    return [node.op.name for node in graph.nodes if node.op is not ops.constant_op]


def checked(graph, *rules, feed=FEED):
    result = rewrite(graph, rules)
    assert list(result.outputs) == list(graph.outputs)
    for got, want in zip(*(run(item, feed, "interpreter", optimize=False) for item in (result, graph)), strict=True):
        assert_close(got, want)
    return result


@pytest.mark.parametrize(("other", "reason"), [(ops.exp, "also used by exp"), (lambda value: value, "is an output")])
def test_an_inner_value_that_is_needed_elsewhere(other, reason):
    product = x @ y
    graph, explanation = fw.Graph([x, y], [ops.relu(product), other(product)]), Explanation()
    assert names(rewrite(graph, [fuse], explanation=explanation)) == names(graph)
    (miss,) = explanation.near_misses
    assert miss.node == "matmul" and reason in miss.reason
    for keeping in (
        rule(lambda a, b: ops.relu(a @ b), shared=True)(fuse.replacement),
        rule(lambda a, b: ops.relu((a @ b).shared()))(fuse.replacement),
    ):
        assert names(checked(graph, keeping))[:2] == ["dense_relu", "matmul"]


def test_the_argument_is_not_changed():
    graph = fw.Graph([x, y], {"b": -ops.relu(x @ y), "a": ops.relu(y @ x)})
    before = str(graph), [node.inputs for node in graph.nodes]
    assert names(checked(graph, fuse)) == ["dense_relu", "negative", "dense_relu"]
    assert (str(graph), [node.inputs for node in graph.nodes]) == before


def test_overlapping_matches_replace_each_node_once():
    @rule(lambda a: ops.exp(ops.exp(a)))
    def twice(a):
        return np.e ** (np.e**a)

    assert names(checked(fw.Graph([x, y], ops.exp(ops.exp(ops.exp(x * 0.1)))), twice))[1:] == ["power", "power", "exp"]


def test_two_outputs_with_a_user_between_them():
    @rule(lambda a, b, c: (ops.sin(a) * b, ops.cos(a) * c))
    def together(a, b, c):
        both = ops.concatenate(ops.sin(a), ops.cos(a), axis=0) * ops.concatenate(b, c, axis=0)
        return ops.slice_axis(both, 0, 0, 2), ops.slice_axis(both, 0, 2, 4)

    first = ops.sin(x) * y
    independent = fw.Graph([x, y], {"late": ops.relu(first @ y), "early": ops.cos(x) * ops.exp(y), "first": first})
    assert {"slice", "dense_relu"} <= set(names(checked(independent, together, fuse)))
    with pytest.raises(fw.Error, match="'together'.*cycle"):
        rewrite(fw.Graph([x, y], ops.cos(x) * ops.exp(first)), [together])


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (lambda a: ops.cast(a, dtype=np.int32), "changes the type float32.2, 2. to int32"),
        (lambda a: ops.reshape(a, shape=[4]), "changes the type"),
        (lambda match: -match.output, "cycle"),
        (lambda a: (a, a), "2 results"),
        (lambda a: "exp", "must give values"),
        (lambda a: a + ops.input("stranger", []), "not in the graph"),
        (lambda a: ops.reshape(a, shape=[3]), "number of elements"),
        (lambda a: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_faulty_replacement_is_named(replacement, message):
    with pytest.raises(fw.Error, match=f"'faulty' failed at exp.*{message}"):
        rewrite(fw.Graph([x], ops.exp(x)), [rule(lambda a: ops.exp(a), name="faulty")(replacement)])


def test_a_replacement_takes_only_what_its_pattern_binds():
    with pytest.raises(fw.Error, match="takes 'b', which its pattern does not bind"):
        rule(lambda a: -a)(lambda b: b)


def test_rules_that_undo_each_other_are_named():
    there = rule(lambda a: ops.relu(-a), name="there")(lambda a: -ops.minimum(a, 0))
    back = rule(lambda a: -ops.minimum(a, 0), name="back")(lambda a: ops.relu(-a))
    with pytest.raises(fw.Error, match="never ends.*('there' and 'back'|'back' and 'there')"):
        rewrite(fw.Graph([x], ops.relu(-x)), [there, back])


def test_a_change_may_travel_the_whole_length_of_a_deep_graph():
    hoist = rule(lambda a: -ops.tanh(a))(lambda a: ops.tanh(-a))
    value = x
    for _ in range(1200):
        value = ops.tanh(value)
    assert names(rewrite(fw.Graph([x], -value), [hoist])) == ["negative"] + ["tanh"] * 1200


def test_a_match_is_tried_again_once_the_other_user_has_gone():
    @rule(lambda a, b: ops.minimum(ops.maximum(a, b), a), shared=True)
    def absorb(a):
        return a

    product = x @ y
    graph = fw.Graph([x, y], [ops.relu(product), ops.minimum(ops.maximum(x, product), x)])
    assert names(checked(graph, fuse, absorb)) == ["dense_relu"]


def test_origins_and_names_are_kept():
    with originating_from(["layer"]):
        product = x @ y
    with originating_from(["activation"]):
        result = ops.relu(product)
    result.name = "hidden"
    (node,) = rewrite(fw.Graph([x, y], result), [fuse]).nodes
    assert (node.origins, node.output.name) == (("layer", "activation"), "hidden")


def test_subgraphs_are_rewritten():
    (result,) = ops.while_loop(lambda step, state: [ops.constant(True), ops.relu(state @ y)], [x], 3)
    assert "dense_relu" in names(checked(fw.Graph([x, y], result), fuse).nodes[-1].attributes["body"])


def test_the_source_of_a_size_may_be_replaced():
    count = ops.input("count", [], np.int64)
    graph = fw.Graph([count], ops.iota(size=ops.as_size(count * 2)))
    result = checked(graph, rule(lambda a: a * 2)(lambda a: a + a), feed={"count": np.int64(3)})
    assert names(result) == ["add", "iota"]


def test_requirements_outlive_their_nodes():
    rows = ops.input("rows", ["n"])
    graph = fw.optimize(fw.Graph([rows], ops.reshape(ops.reshape(rows, shape=[2, 3]), shape=["n"])))
    assert names(graph) == []
    with pytest.raises(fw.Error, match="'rows'"):
        run(graph, {"rows": normal(5)}, "interpreter")


def test_a_branch_that_no_sizes_suit_fails_only_if_it_is_taken():
    rows, flag = ops.input("rows", ["n"]), ops.input("flag", [], bool)

    def impossible():
        return [ops.reduce_sum(ops.reshape(ops.reshape(x, shape=["n"]), shape=[5]))]

    graph = fw.Graph([x, rows, flag], ops.if_else(flag, impossible, lambda: [ops.reduce_sum(rows)]))
    assert run(graph, {"x": FEED["x"], "rows": np.ones(4, np.float32), "flag": np.False_}, "interpreter") == [4]


def test_a_repeated_pattern_replaces_its_last_step_or_every_step():
    doubling = repeated(lambda v: v + v, carried="v")
    last = rule(doubling)(lambda v, match: v * 2 ** len(match.steps))
    every = rule(doubling)(lambda v, match: [v * 2 ** (step + 1) for step in range(len(match.steps))])
    values = [x]
    for _ in range(4):
        values.append(values[-1] + values[-1])
    assert names(checked(fw.Graph([x, y], values[4]), last)) == ["multiply"]
    assert names(checked(fw.Graph([x, y], values[2::2]), last)) == ["add"] * 4
    assert names(checked(fw.Graph([x, y], values[2::2]), every)) == ["multiply"] * 2


def test_a_rule_for_the_whole_graph_may_build_on_values_that_it_replaces():
    @rule(whole_graph)
    def respell(graph):
        return {node.output: 0 - node.inputs[0] for node in graph.nodes if node.op is ops.negative}

    assert names(checked(fw.Graph([x, y], -ops.exp(ops.negative(-x))), respell)) == ["subtract"] * 2 + [
        "exp",
        "subtract",
    ]


def test_a_rule_for_single_nodes():
    @rule(each_node(where=lambda op: op.definition is not None))
    def expand(node):
        need(node.op is not ops.relu, "relu stays")
        return node.op.expand(node)

    assert names(checked(fw.Graph([x, y], ops.silu(dense_relu(x, y))), expand)) == [
        *("matmul", "relu", "sigmoid", "multiply")
    ]


def test_an_op_with_only_a_meaning_runs_and_saves_as_a_custom_op(tmp_path, target):
    @primitive
    def hypotenuse(a, b):
        return a.type

    hypotenuse.means(np.hypot)
    mine = rule(lambda a, b: ops.sqrt(a * a + b * b))(lambda a, b: hypotenuse(a, b))
    graph = fw.optimize(fw.Graph([x, y], ops.sqrt(x * x + y * y)), rules=[mine], verify=True)
    assert_close(run(graph, FEED, target)[0], np.hypot(FEED["x"], FEED["y"]))
    fw.save(graph, tmp_path / "model.onnx")
    assert [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node] == ["hypotenuse"]


def test_an_op_with_a_definition_runs_and_saves_as_a_function(tmp_path, target):
    graph = fw.optimize(fw.Graph([x, y], ops.relu(x @ y)), rules=[fuse])
    assert_close(run(graph, FEED, target, strict=target == "cpu")[0], np.maximum(FEED["x"] @ FEED["y"], 0))
    fw.save(graph, tmp_path / "model.onnx")
    assert [function.name for function in onnx.load(tmp_path / "model.onnx").functions] == ["dense_relu"]
