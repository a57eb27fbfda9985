import numpy as np
from support import normal
from tflite_models import Builder
from tool_models import cnn, embedder, parsed, with_branch, with_unknown_op

import fusewright as fw
from fusewright import ops
from fusewright.ir import composite
from fusewright.tools import summarise, units


def test_layers_have_the_costs_worked_out_by_hand():
    summary = summarise(cnn())
    assert (summary.inputs, summary.sizes) == ({"image": "float32[batch, 3, 8, 8]"}, {"batch": 1})
    assert [layer.name for layer in summary.layers] == ["Conv_c1", "Conv_c2", "MatMul_product"]
    assert [layer.parameters for layer in summary.layers] == [112, 216, 35]
    first = summary.layers[0]
    assert first.nodes == ["Conv_c1", "Relu_r1"]
    assert first.operations == 2 * 27 * 256 + 256
    assert first.bytes == 4 * (192 + 112 + 256)
    assert (len(summary.nodes), summary.parameter_bytes) == (9, 4 * 363)


def test_costs_follow_the_shapes():
    assert summarise(cnn(), shapes={"image": (5, 3, 8, 8)}).operations == 5 * summarise(cnn()).operations


def test_a_lookup_reads_only_its_rows():
    (lookup,) = [row for row in summarise(embedder(), shapes={"ids": (1, 2)}).nodes if row.name == "Gather_words"]
    assert (lookup.parameters, lookup.bytes) == (200, 2 * 8 + 2 * 2 * 16)


def test_a_shared_weight_counts_once_even_behind_a_transpose():
    x, weights = ops.input("x", [1, 4]), ops.constant(normal(4, 6))
    assert summarise(fw.Graph([x], x @ weights @ ops.transpose(weights, permutation=(1, 0)))).parameters == 24


def test_a_recurrent_layer_counts_every_step():
    text = "g (float[10, 1, 8] x) => (float[10, 1, 1, 16] y) { y = LSTM <hidden_size = 16> (x, w, r) }"
    products = 10 * 2 * 64 * (8 + 16)
    assert products <= summarise(parsed(text, w=normal(1, 64, 8), r=normal(1, 64, 16))).operations < 1.2 * products


def test_preparing_a_weight_inside_a_composite_is_no_operation():
    scaled_product = composite(lambda x, weights: x @ (weights * 2))
    x = ops.input("x", [1, 4])
    assert summarise(fw.Graph([x], scaled_product(x, normal(4, 6)))).operations == 2 * 4 * 6


def test_a_branch_lists_both_bodies_and_costs_the_dearer():
    x, flag = ops.input("x", [1, 4]), ops.input("flag", [], np.bool_)
    summary = summarise(fw.Graph([x, flag], ops.if_else(flag, lambda: [x @ normal(4, 4)], lambda: [-x])))
    assert [(row.depth, row.ops) for row in summary.nodes] == [(0, ["branch"]), (1, ["matmul"]), (1, ["negative"])]
    assert (summary.operations, summary.parameters) == (32, 16)


def test_unsupported_ops_are_marked():
    assert [row.runs for row in summarise(with_unknown_op()).nodes] == ["compiled", "unsupported", "unknown"]


def test_nodes_are_counted_and_named_as_the_file_has_them():
    text = """g (float[2, 3] x) => (float[6] y) {
        size = Constant <value = int64[1] {6}> ()
        product = Gemm(x, w, b)
        y = Reshape(product, size)
    }"""
    summary = summarise(parsed(text, w=normal(3, 3), b=normal(3)))
    assert summary.op_counts == {"Constant": 1, "Gemm": 1, "Reshape": 1}
    assert [row.ops for row in summary.nodes] == [["Gemm"], ["Reshape"]]
    assert summarise(with_branch()).op_counts == {"If": 1, "MatMul": 2, "Tanh": 1, "Neg": 1}


def test_a_tflite_file_has_its_own_names_for_ops(tmp_path):
    model = Builder(np.int8)
    x, weights = model.input(2, 16), model.weights(8, 16)
    model.add("FULLY_CONNECTED", [x, weights, model.bias(8, x, weights)], model.tensor([2, 8]), "FullyConnected")
    summary = summarise(model.save(tmp_path))
    assert summary.op_counts == {"FULLY_CONNECTED": 1} and [row.ops for row in summary.nodes] == [["FULLY_CONNECTED"]]


def test_long_formulas_and_unnamed_sizes_get_short_names():
    text = """g (float[?, 1, s1] x) => (float[?, 1, ?] y) {
        y = MaxPool <kernel_shape = [3], strides = [2], pads = [1, 1]> (x)
    }"""
    summary = summarise(parsed(text))
    assert (summary.inputs, summary.outputs) == ({"x": "float32[s2, 1, s1]"}, {"y": "float32[s2, 1, s3]"})
    assert summary.size_names == {"s2": "axis 0 of x", "s3": "((s1 + 1) // 2)"}


def test_units():
    assert [units.count(number) for number in (0, 999, 1234, 999_900, np.int64(10**16))] == [
        "0",
        "999",
        "1.23 k",
        "1 M",
        "10000 T",
    ]
    assert (units.size(1500), units.duration(0.0123)) == ("1.5 kB", "12.3 ms")
