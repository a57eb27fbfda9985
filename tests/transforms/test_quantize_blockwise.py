"""Quantisation without samples: its accuracy, its size, and its way through an ONNX file."""

import numpy as np
import onnx
import pytest
from machines import integers, kinds
from support import normal, run, run_onnxruntime

import fusewright as fw
from fusewright import ops
from fusewright.ir import originating_from
from fusewright.transforms.quantize.block_weights import encode_blocks

FEED = {"tokens": np.arange(-6, 30).reshape(2, 18) * 7}


def language_model():
    """Its last layer reads the embedding table, and one channel is far larger than the others."""
    tokens, table = ops.input("tokens", ["batch", "length"], np.int64), ops.constant(normal(500, 96), name="table")
    with originating_from(["embed"]):
        x = ops.layer_norm(ops.gather(table, tokens)) * np.float32([6] + [1] * 95)
    with originating_from(["mlp"]):
        x = x + ops.gelu(x @ (normal(96, 200, seed=1) / 10) + normal(200)) @ (normal(200, 96, seed=2) / 14)
    with originating_from(["/lm_head/MatMul"]):
        return fw.Graph([tokens], x @ ops.move_axis(table, 0, 1))


def error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@pytest.mark.parametrize(("bits", "most_error", "most_size"), [(8, 0.025, 1 / 3), (4, 0.15, 0.4)])
def test_a_saved_model_is_small_and_loads_back_alike(bits, most_error, most_size, tmp_path):
    graph = fw.quantize(language_model(), bits=bits)
    fw.save(language_model(), real := tmp_path / "real.onnx")
    fw.save(graph, path := tmp_path / "small.onnx")
    onnx.checker.check_model(path, full_check=True)
    (want,), (got,) = run_onnxruntime(real, FEED), run(graph, FEED, "cpu")
    assert error(got, want) < most_error and error(run_onnxruntime(path, FEED)[0], want) < most_error
    assert error(run(graph, FEED, "interpreter")[0], got) < 0.003
    assert path.stat().st_size < most_size * real.stat().st_size
    assert kinds(fw.load(path)) == kinds(graph)
    np.testing.assert_array_equal(run(fw.load(path), FEED, "cpu")[0], got)


def test_the_report_gives_each_form():
    report = fw.quantize(language_model(), bits=4, block_size=64, exclude="lm_head*").metadata["quantisation_report"]
    assert [(layer.name, layer.form, layer.reason) for layer in report] == [
        ("embed", "8 bits, blocks of 64", ""),
        *[("mlp", "4 bits, blocks of 64", "")] * 2,
        ("/lm_head/MatMul", "float", "it is excluded"),
    ]
    assert report.bytes_before == pytest.approx(4 * 96 * 900, rel=0.01) and report.error_after is None


@pytest.mark.parametrize("bits", [8, 4])
def test_pointwise_convolutions_need_no_transposes_between(bits):
    x, feed = ops.input("x", [2, 8, 9, 7]), {"x": normal(2, 8, 9, 7)}
    y = ops.relu(ops.conv(ops.conv(x, normal(40, 8, 3, 3)), normal(48, 40, 1, 1), normal(48)))
    graph = fw.Graph([x], ops.conv(y, normal(8, 48, 3, 3)))
    quantised = fw.quantize(graph, bits=bits)
    assert [layer.quantised for layer in quantised.metadata["quantisation_report"]] == [False, True, False]
    assert len(kinds(quantised)) == len(kinds(graph))
    assert 0 < error(run(quantised, feed, "cpu")[0], run(graph, feed, "interpreter")[0]) < {8: 0.02, 4: 0.12}[bits]


def test_the_layers_in_a_branch_are_quantised(tmp_path):
    x, flag, weights = ops.input("x", [3, 64]), ops.input("flag", [], bool), ops.constant(normal(64, 64))
    graph = fw.Graph([x, flag], ops.if_else(flag, lambda: [x @ weights], lambda: [ops.tanh(x) @ weights]))
    fw.save(quantised := fw.quantize(graph), tmp_path / "model.onnx")
    report, feed = quantised.metadata["quantisation_report"], {"x": normal(3, 64), "flag": np.array(False)}
    assert report.bytes_after < report.bytes_before / 3
    (got,) = run(fw.load(tmp_path / "model.onnx"), feed, "cpu")
    np.testing.assert_array_equal(got, run(quantised, feed, "cpu")[0])
    assert error(got, np.tanh(feed["x"]) @ weights.constant) < 0.02


def test_four_bit_scales_favour_the_large_channels_of_a_norm():
    weights = np.random.default_rng(0).standard_t(5, (64, 300)).astype(np.float32)
    blocks = weights.reshape(2, 32, 300)
    low, step = blocks.min(1, keepdims=True), np.ptp(blocks, 1, keepdims=True) / 15
    zero = np.rint(-low / step)
    covering = (np.clip(np.rint(blocks / step) + zero, 0, 15) - zero) * step
    x = ops.input("x", [50, 64])
    gains, feed = np.float32([12, 1, 1, 1, 1, 1, 1, 1] * 8), {"x": normal(50, 64)}
    (normed,) = run(fw.Graph([x], norm := ops.rms_norm(x, gains)), feed, "interpreter")
    (got,) = run(fw.quantize(fw.Graph([x], norm @ weights), bits=4), feed, "interpreter")
    assert error(got, normed @ weights) < 0.9 * error(normed @ covering.reshape(64, 300), normed @ weights)


@pytest.mark.parametrize("bits", [8, 4])
def test_blocks_of_zeros_and_of_extreme_sizes(bits):
    weights = np.tile(np.float32([0, 1e-30, -3, 1e38]), (40, 1))
    codes, form = encode_blocks(weights, bits, 32)
    np.testing.assert_allclose(form.decode(codes), weights, rtol=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 3}, "8 or 4"),
        ({"block_size": 48}, "block_size must be"),
        ({"max_error": 0.01}, "needs samples"),
        ({"samples": [FEED], "bits": 4}, "without samples"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(fw.Error, match=message):
        fw.quantize(language_model(), **options)


@pytest.mark.parametrize(("bits", "zero_points"), [(4, False), (4, True), (8, False)])
def test_a_file_that_allows_int8_activations_gets_the_same_kernel(bits, zero_points, tmp_path):
    arrays = {"words": integers(np.uint8, 40, 3, 4 * bits), "scales": np.exp(normal(120))}
    arrays |= {"zeros": integers(np.uint8, 80, seed=1)} if zero_points else {}
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        layer (float[5, 90] x) => (float[5, 40] y) {{
            y = com.microsoft.MatMulNBits <K = 90, N = 40, bits = {bits}, block_size = 32> (x, {", ".join(arrays)})
        }}""")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in arrays.items())
    onnx.save(model, tmp_path / "float.onnx")
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("accuracy_level", 4))
    loaded, feed = fw.load(model), {"x": normal(5, 90)}
    assert ops.block_matmul in {node.op for node in loaded.nodes}
    assert error(run(loaded, feed, "cpu")[0], run_onnxruntime(tmp_path / "float.onnx", feed)[0]) < 0.012
