"""Subgraphs, functions, sequences and whatever else runs on the host."""

import pickle

import numpy as np
import pytest
from onnx_text import assert_like_onnxruntime, op_names, parse
from support import assert_close, normal, run_onnxruntime

import fusewright as fw

SQUEEZE_IF_ONE = """
    shape = Shape(x)
    last = Gather(shape, one)
    single = Equal(last, one)
    z = If(single) <then_branch = a () => (p) { p = Squeeze(x, ones) }, else_branch = b () => (q) { q = Neg(x) }>
"""
WIDE_AND_NARROW = [{"x": normal(3, 1)}, {"x": normal(3, 2)}]


def test_a_known_condition_leaves_no_branch():
    model = parse(f"(float[N, M] x) => (z) {{ {SQUEEZE_IF_ONE} }}", one=1, ones=[1])
    assert op_names(fw.load(model, shapes={"x": (None, 2)})) == ["negative"]


def test_branches_of_different_ranks_take_in_what_follows(target):
    rest = "r = Relu(z) \n other = Abs(x) \n s = Sub(r, other) \n t = Flatten<axis=0>(r) \n y = Exp(t)"
    model = parse(f"(float[N, M] x) => (y, s) {{ {SQUEEZE_IF_ONE} {rest} }}", one=1, ones=[1])
    assert_like_onnxruntime(model, *WIDE_AND_NARROW, target=target)


def test_an_output_whose_rank_never_settles(target):
    model = parse(f"(float[N, M] x) => (y) {{ {SQUEEZE_IF_ONE} y = Softmax(z) }}", one=1, ones=[1])
    assert_like_onnxruntime(model, *WIDE_AND_NARROW, target=target, strict=False)


def test_squeeze_without_axes_sees_the_sizes_of_each_call(target):
    model = parse("(float[N, 1, M] x) => (y) { s = Squeeze(x) \n y = Relu(s) }")
    feeds = [{"x": normal(rows, 1, columns)} for rows in (1, 2) for columns in (1, 3)]
    assert_like_onnxruntime(model, *feeds, target=target, strict=False)


@pytest.mark.parametrize("bad", [True, False])
def test_an_ill_typed_branch_fails_only_when_taken(bad, target):
    good, wrong = "a () => (p) { p = Neg(x) }", "b () => (q) { q = MatMul(x, x) }"
    then, otherwise = (wrong, good) if bad else (good, wrong)
    model = parse(f"(float[2, 3] x, bool c) => (y) {{ y = If(c) <then_branch = {then}, else_branch = {otherwise}> }}")
    compiled = fw.compile(model, target=target)
    assert_close(compiled(normal(2, 3), np.array(not bad)), -normal(2, 3))
    with pytest.raises(fw.Error, match="MatMul"):
        compiled(normal(2, 3), np.array(bad))


def test_a_loop_with_a_growing_state_a_condition_and_no_iterations(target):
    model = parse(
        """(float[N] x, int64 count, bool go) => (grown, sums) {
            grown, sums = Loop(count, go, x) <body = body (int64 i, bool c, float[M] s) => (bool d, t, float total) {
                t = Concat<axis=0>(s, x)
                total = ReduceSum<keepdims=0>(t)
                d = Less(i, two)
            }>
        }""",
        two=2,
    )
    feeds = [{"x": normal(2), "count": count, "go": go} for count, go in ((2, True), (9, True), (0, True), (4, False))]
    assert_like_onnxruntime(model, *feeds, target=target)


def test_scan_with_axes_and_directions(target):
    model = parse(
        """(float[2] start, float[2, T] x) => (last, all) {
            last, all = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
                scan_output_axes = [-1], scan_output_directions = [1],
                body = body (float[2] s, float[2] row) => (float[2] t, float[2] u) { t = Sub(row, s) \n u = Abs(t) }>
        }"""
    )
    assert_like_onnxruntime(model, {"start": normal(2), "x": normal(2, 5)}, target=target)


def test_scan_of_opset_8_with_lengths(target):
    model = parse(
        """(int64[2] lengths, float[2, 1] start, float[2, 3, 1] x) => (last, all) {
            last, all = Scan(lengths, start, x) <num_scan_inputs = 1, directions = [1],
                body = body (float[1] s, float[1] row) => (float[1] t, float[1] u) { t = Sub(row, s) \n u = Abs(t) }>
        }""",
        opset=8,
    )
    feed = {"lengths": np.array([3, 2]), "start": normal(2, 1), "x": normal(2, 3, 1)}
    assert_like_onnxruntime(model, feed, target=target)


def test_local_functions_with_references_defaults_and_absent_inputs():
    model = parse(
        """(float[N] x) => (y) { t = local.Outer<slope = 0.5>(x) \n y = local.Inner(t, top) }
        <domain: "local", opset_import: ["": 21, "local": 1]>
        Outer <slope> (x) => (y) { y = local.Inner<alpha: float = @slope>(x) }
        <domain: "local", opset_import: ["": 21]>
        Inner <alpha: float = 3.0> (x, high) => (y) { t = LeakyRelu<alpha: float = @alpha>(x) \n y = Clip(t, , high) }
        """,
        domains=["local"],
        top=1.0,
    )
    assert_close(fw.compile(model, target="interpreter")([-2, 0.5, 4]), np.array([-3, 0.5, 1], np.float32))


def test_sequences_of_known_length_need_no_host(target):
    model = parse(
        """(float[N, 5] x, int64 i) => (y, picked, count) {
            parts = SplitToSequence<axis=1, keepdims=0>(x)
            first = SequenceAt(parts, zero)
            fewer = SequenceErase(parts, zero)
            turned = SequenceInsert(fewer, first)
            y = ConcatFromSequence<axis=0, new_axis=1>(turned)
            picked = SequenceAt(turned, i)
            count = SequenceLength(fewer)
        }""",
        zero=0,
    )
    assert_like_onnxruntime(model, {"x": normal(2, 5), "i": -2}, target=target)


APPENDING = """(float[N] x, int64 count) => (y) {
    empty = SequenceEmpty()
    all = Loop(count, , empty) <body = body (int64 i, bool c, seq(float[K]) s) => (bool d, seq(float[K]) t) {
        d = Identity(c)
        end = Unsqueeze(i, zeros)
        part = Slice(x, zeros, end)
        t = SequenceInsert(s, part)
    }>
    joined = ConcatFromSequence<axis=0>(all)
    y = Softmax(joined)
}"""


def test_a_sequence_that_a_loop_fills_runs_on_the_host(target):
    model = parse(APPENDING, zeros=[0])
    assert "softmax" in op_names(fw.load(model))
    assert_like_onnxruntime(model, {"x": normal(5), "count": 4}, target=target, strict=False)


def test_strict_refuses_host_nodes_and_the_model_lists_them():
    model = parse("(string[N] a) => (y) { [join] y = StringConcat(a, a) }")
    assert fw.compile(model).host_nodes == ("StringConcat (node 'join')",)
    with pytest.raises(fw.Error, match="join"):
        fw.compile(model, strict=True)


def test_what_runs_a_host_node_pickles():
    (node,) = fw.load(parse("(string[N] a) => (y) { y = StringConcat(a, a) }")).nodes
    words = np.array(["ab"], object)
    node.attributes["run"](words, words)
    assert pickle.loads(pickle.dumps(node.attributes["run"]))(words, words)[0].tolist() == ["abab"]


@pytest.mark.parametrize("given", [normal(2), [normal(2, 2)], [np.zeros(2)]])
def test_a_sequence_input_is_checked(given, target):
    model = parse("(seq(float[N]) items) => (y) { y = ConcatFromSequence<axis=0>(items) }")
    with pytest.raises(fw.Error, match="'items' must be"):
        fw.compile(model, target=target)(given)


def test_a_classifier_with_labels_and_maps(target):
    model = parse(
        """(float[N, 2] x) => (label, chances, number) {
            label, scores = ai.onnx.ml.LinearClassifier<classlabels_strings = ["a", "b", "c"],
                coefficients = [1.0, 0.0, 0.0, 1.0, -1.0, -1.0], intercepts = [0.0, 0.5, 0.0],
                post_transform = "SOFTMAX">(x)
            chances = ai.onnx.ml.ZipMap<classlabels_strings = ["a", "b", "c"]>(scores)
            number = ai.onnx.ml.CategoryMapper<cats_strings = ["a", "b"], cats_int64s = [7, 8]>(label)
        }""",
        domains=["ai.onnx.ml"],
    )
    feed = {"x": normal(6, 2)}
    (label, chances, number), want = fw.compile(model, target=target)(feed["x"]), run_onnxruntime(model, feed)
    assert (label.tolist(), number.tolist()) == (want[0].tolist(), want[2].tolist())
    assert chances == [pytest.approx(row, rel=1e-5) for row in want[1]]


def test_a_map_becomes_a_tensor():
    model = parse(
        '(map(int64, float) m) => (y) { y = ai.onnx.ml.CastMap<map_form = "SPARSE", max_map = 3>(m) }',
        domains=["ai.onnx.ml"],
    )
    assert fw.compile(model, target="interpreter")({2: 1.5, 0: 4.0}).tolist() == [[4, 0, 1.5]]
