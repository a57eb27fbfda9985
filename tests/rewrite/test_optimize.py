"""The options of `optimize`: further rules, skipping, explanations and verification."""

import dataclasses
import json

import numpy as np
import pytest

import fusewright as fw
from fusewright import ops
from fusewright.ir import originating_from
from fusewright.rewrite import ChangedResult, constant, need, rule
from fusewright.rules import all_rules, load_rules

x, y = (ops.input(name, [2, 2]) for name in "xy")
RULES_FILE = '''
import fusewright as fw

@fw.rule(lambda x: fw.ops.log(x + 1))
def use_log1p(x):
    """Keeps the precision of small numbers."""
    return fw.ops.log1p(x)
'''


@rule(lambda a, w, b: ops.elu(a @ constant(w) + b))
def watched(b):
    need(b.rank == 1, "the bias is no vector")
    return ops.broadcast_to(b, shape=(2, 2))


def layer(weights=None, alpha=1.0, bias=None, between=lambda value: value):
    with originating_from(["product"]):
        value = x @ (np.eye(2, dtype=np.float32) if weights is None else weights)
    with originating_from(["between"]):
        value = between(value)
    with originating_from(["tail"]):
        return fw.Graph([x, y], ops.elu(value + (bias or np.float32([1, 2])), alpha=alpha))


def test_a_firing_names_its_source_nodes():
    explanation = fw.explain(layer(), rules=[watched]).about("watched")
    (firing,) = explanation.firings
    assert (firing.origins, firing.matched) == (("product", "tail"), ("matmul", "add", "elu"))
    assert not explanation.near_misses
    assert json.dumps(dataclasses.asdict(explanation)) and "fired at elu" in str(explanation)


@pytest.mark.parametrize(
    ("graph", "origin", "reason"),
    [
        (layer(alpha=0.5), "tail", "alpha is 0.5, not 1.0"),
        (layer(weights=y), "product", "the input 'y' (float32[2, 2]) is not a constant"),
        (layer(bias=y), "tail", "the bias is no vector"),
        (layer(between=ops.exp), "between", "stands between matmul and"),
    ],
)
def test_a_near_miss_names_the_node_and_the_condition(graph, origin, reason):
    (miss,) = fw.explain(graph, rules=[watched]).about("watched").near_misses
    assert miss.origins == (origin,) and reason in miss.reason


def test_two_faults_are_no_near_miss():
    assert not fw.explain(layer(alpha=0.5, weights=y), rules=[watched]).about("watched").near_misses


def test_verify_names_the_first_rule_that_changes_a_result():
    right = rule(lambda a: ops.sin(-a), name="right")(lambda a: -ops.sin(a))
    wrong = rule(lambda a: ops.cos(-a), name="wrong")(lambda a: -ops.cos(a))
    also_wrong = rule(lambda a: ops.tanh(a), name="also_wrong")(lambda a: a)
    graph = fw.Graph([x], ops.tanh(ops.sin(-ops.cos(-ops.exp(ops.sin(-x))))))
    fw.optimize(graph, rules=[right], verify=True)
    with pytest.raises(ChangedResult, match="'wrong' changed a result when it fired at cos"):
        fw.optimize(graph, rules=[right, also_wrong, wrong], verify=True)


def test_verify_takes_inputs():
    careless = rule(lambda a: a * 0, name="careless")(lambda a: np.zeros(a.shape, a.dtype))
    graph = fw.Graph([x], x * 0)
    fw.optimize(graph, rules=careless, verify=True)
    with pytest.raises(ChangedResult, match="careless"):
        fw.optimize(graph, rules=careless, verify={"x": np.full((2, 2), np.inf, np.float32)})


def test_skip():
    graph = fw.Graph([x], x * ops.sigmoid(x))
    assert len(fw.optimize(graph, skip=["lower.anything"]).nodes) == 1
    assert len(fw.optimize(graph, skip=["recognise_silu"]).nodes) == 2
    with pytest.raises(fw.Error, match="no rule 'recognize_silu' to skip; did you mean 'recognise_silu'"):
        fw.optimize(graph, skip=["recognize_silu"])


def test_users_rules_see_what_was_recognised_and_have_the_last_word():
    spell_out = rule(lambda a: ops.silu(a))(lambda a: a * ops.sigmoid(a))
    graph = fw.optimize(fw.Graph([x], x / (1 + ops.exp(-x))), rules=[spell_out])
    assert [node.op for node in graph.nodes] == [ops.sigmoid, ops.multiply]


def test_what_is_no_rule_is_refused():
    with pytest.raises(fw.Error, match="is not a rule"):
        fw.optimize(fw.Graph([x], x), rules=[lambda a: a])


def test_built_in_rules_have_distinct_names_and_descriptions():
    rules = all_rules()
    assert len({item.name for item in rules}) == len(rules) and all(item.description for item in rules)


def test_rules_from_a_file(tmp_path):
    (path := tmp_path / "mine.py").write_text(RULES_FILE)
    assert fw.optimize(fw.Graph([x], ops.log(1 + x)), rules=load_rules(path)).nodes[-1].op is ops.log1p
    for text, message in [("", "defines no rule"), ("def", "SyntaxError")]:
        path.write_text(text)
        with pytest.raises(fw.Error, match=message):
            load_rules(path)
    with pytest.raises(fw.Error, match="no Python file"):
        load_rules(tmp_path / "absent.py")


def test_rules_from_an_installed_package(tmp_path, monkeypatch):
    (tmp_path / "precise_rules.py").write_text(RULES_FILE)
    (information := tmp_path / "precise-1.0.dist-info").mkdir()
    (information / "METADATA").write_text("Name: precise\nVersion: 1.0\n")
    (information / "entry_points.txt").write_text("[fusewright.rules]\nprecise = precise_rules\n")
    monkeypatch.syspath_prepend(tmp_path)
    graph = fw.Graph([x], ops.log(1 + x))
    assert all_rules()[0].description == "Keeps the precision of small numbers."
    assert fw.optimize(graph).nodes[-1].op is ops.log1p
    assert fw.optimize(graph, skip="use_log1p").nodes[-1].op is ops.log


def test_a_test_is_not_run_on_what_failed_the_one_before():
    positive = rule(lambda a, b: a - constant(b).where(lambda b: b.constant.min() > 0), name="positive")(lambda a: a)
    (miss,) = fw.explain(fw.Graph([x, y], x - y), rules=[positive]).about("positive").near_misses
    assert "not a constant" in miss.reason
