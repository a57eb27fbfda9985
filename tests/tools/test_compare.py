import numpy as np
import pytest
from support import assert_close, normal, run_onnxruntime
from tool_models import cnn, parsed, saved

import fusewright as fw
from fusewright import ops
from fusewright.rewrite import need, rule
from fusewright.tools import compare
from fusewright.tools.agreement import relative_error


@rule(lambda x: ops.tanh(x))
def wrong_tanh(x):
    return ops.clip(x, -1.0, 1.0)


@rule(lambda x, weights, bias: x @ weights + bias)
def wrong_dense(x, weights, bias):
    return x @ weights * 1.01 - bias


@pytest.mark.parametrize("against", ["interpreter", "cpu", "onnxruntime"])
def test_a_right_model_agrees(target, against):
    result = compare(cnn(), target=target, against=against)
    assert result.agrees and result.output_errors["scores"] < 1e-5 and not result.forgiven


@pytest.mark.parametrize(("weight", "node"), [("w1", "Conv_c1"), ("w2", "Conv_c2"), ("b3", "Add_logits")])
def test_a_changed_weight_is_found_however_little_it_matters(weight, node):
    finding = compare(cnn(), cnn(**{weight: 1.01})).finding
    assert finding.nodes == [node]
    assert f"the weight {weight!r} differs by 0.01" in finding.detail


def test_the_reproducer_shows_the_difference_under_onnxruntime(tmp_path):
    compare(cnn(), cnn(w2=1.01), against="onnxruntime").finding.save(tmp_path)
    (got,) = run_onnxruntime(tmp_path / "model.onnx", dict(np.load(tmp_path / "inputs.npz")))
    assert_close(got, np.load(tmp_path / "expected.npz")["c2"] * np.float32(1.01))


def test_an_optimised_copy_agrees(tmp_path):
    fw.save(fw.optimize(fw.load(cnn())), tmp_path / "small.onnx")
    assert compare(saved(cnn(), tmp_path / "cnn.onnx"), tmp_path / "small.onnx").agrees


def test_names_that_two_models_use_for_different_things_raise_no_alarm():
    first = parsed("g (float[9] x) => (float[9] y) { a = Neg(x) \n y = Abs(a) }")
    second = parsed("g (float[9] x) => (float[9] y) { a = Mul(x, x) \n y = Sqrt(a) }")
    result = compare(first, second)
    (forgiven,) = result.forgiven
    assert result.agrees and forgiven.value == "a" and "different things" in forgiven.evidence


def test_an_output_may_be_another_name_for_a_value_in_either_model():
    direct = parsed("g (float[9] x) => (float[9] y) { y = Neg(x) }")
    renamed = parsed("g (float[9] x) => (float[9] y) { a = Neg(x) \n y = Identity(a) }")
    assert compare(direct, renamed).agrees and compare(renamed, direct).agrees


def test_one_wrong_node_is_picked_out_of_its_kernel(target):
    assert compare(cnn(), target=target, rules=[wrong_tanh]).finding.nodes == ["Tanh_t2"]
    assert compare(cnn(), target=target, rules=[wrong_tanh], skip=["wrong_tanh"]).agrees


def test_a_fault_that_needs_the_fusion_names_all_its_nodes(target):
    assert compare(cnn(), target=target, rules=[wrong_dense]).finding.nodes == ["MatMul_product", "Add_logits"]


def test_a_fault_that_only_the_whole_model_shows_is_bisected():
    @rule(ops.tanh)
    def wrong_after_relu(node):
        feeder = node.inputs[0].node
        need(feeder and feeder.inputs[0].op is ops.relu, "it follows no relu")
        return ops.sin(node.inputs[0])

    finding = compare(cnn(), target="interpreter", rules=[wrong_after_relu]).finding
    assert finding.nodes == ["Relu_r1", "Conv_c2", "Tanh_t2"]


def test_rounding_that_the_model_magnifies_neither_alarms_nor_hides():
    def chaotic(last):
        x = state = ops.input("x", [64])
        for _ in range(25):
            state = ops.sin(state * 3.0) * 1.7
        return fw.Graph([x], state * last)

    result = compare(chaotic(1.5), against="onnxruntime", target="interpreter")
    assert result.agrees and result.output_errors["output"] > 1e-2
    (forgiven,) = [item for item in result.forgiven if not item.nodes]
    assert forgiven.error == result.output_errors["output"] and "the reference itself moves by" in forgiven.evidence
    assert compare(chaotic(1.5), chaotic(1.501), against="onnxruntime").finding.ops == ["multiply"]


def test_the_first_nan_is_the_one_that_reaches_the_output(target):
    text = """g (float[4] x) => (float[4] y) {
        masked = Log(x)
        bad = IsNaN(masked)
        clean = Where(bad, x, masked)
        root = Sqrt(clean)
        y = Neg(root)
    }"""
    finding = compare(parsed(text), feed={"x": np.float32([-1, 2, 3, 4])}, target=target).finding
    assert (finding.kind, finding.nodes) == ("nan", ["Sqrt_root"])


def test_a_nan_in_a_weight_is_named():
    assert "the weight 'w2' holds a NaN" in compare(cnn(w2=np.nan), target="interpreter").finding.detail


def test_models_of_different_inputs_are_refused():
    with pytest.raises(fw.Error, match="no input 'image'"):
        compare(cnn(), parsed("g (float[9] x) => (float[9] y) { y = Neg(x) }"))


@pytest.mark.parametrize(
    ("got", "want", "error"),
    [
        ([1.0, np.nan, np.inf], [1.0, np.nan, np.inf], 0),
        ([1.0, np.nan], [1.0, 2.0], np.inf),
        ([1.0, 2.0], [1.0, np.inf], np.inf),
        ([1.5, -3e38], [2.0, -3e38], 0.25),
        ([1.0], [1.0, 1.0], np.inf),
        ([2**62 + 1], [2**62], 2**-62),
        ([-3, 4], [1, 4], 1),
        ([True], [False], 1),
    ],
)
def test_relative_error(got, want, error):
    assert relative_error(np.array(got), np.array(want)) == error
    assert relative_error([np.array(got), normal(2)], [np.array(want), normal(2)]) == error
