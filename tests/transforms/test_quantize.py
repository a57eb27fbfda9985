"""Calibration, the report, and accuracy beside ONNX Runtime's quantiser."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from support import assert_close, normal, run, run_onnxruntime

import fusewright as fw
from fusewright import ops
from fusewright.ir import originating_from
from fusewright.lower.qdq.conversion import integer_arithmetic


def samples(count, seed, shape=(4, 3, 12, 12)):
    return [{"x": normal(*shape, seed=seed + index)} for index in range(count)]


def named(name, build):
    with originating_from([name]):
        return build()


def residual_network(ending=lambda x: x):
    x = ops.input("x", ["batch", 3, 12, 12])
    uneven = np.geomspace(0.05, 0.5, 8, dtype=np.float32).reshape(8, 1, 1, 1)
    first = named("first", lambda: ops.relu(ops.conv(x, normal(8, 3, 3, 3) * uneven, normal(8), low=1, high=1)))
    first = ops.max_pool(first, window=2, strides=2)
    second = named("second", lambda: ops.conv(first, normal(8, 8, 3, 3) / 8, normal(8, seed=1), low=1, high=1))
    joined = named("join", lambda: ops.relu(first + second))
    both = ops.concatenate(joined, named("gate", lambda: ops.hard_swish(second)), axis=1)
    pooled = named("pool", lambda: ops.reduce_mean(both, axes=(2, 3)))
    return fw.Graph([x], {"y": ending(named("dense", lambda: pooled @ (normal(16, 10) / 4) + normal(10)))})


@pytest.fixture(scope="module")
def quantised():
    return fw.quantize(residual_network(), iter(samples(8, 0)))


def test_it_is_no_less_accurate_than_onnxruntime(quantised, tmp_path):
    class Reader(quantization.CalibrationDataReader):
        feeds = iter(samples(8, 0))

        def get_next(self):
            return next(self.feeds, None)

    real, ours, theirs = (tmp_path / f"{name}.onnx" for name in ("real", "ours", "theirs"))
    fw.save(residual_network(), real, opset=19)
    fw.save(quantised, ours)
    quantization.quantize_static(real, theirs, Reader(), per_channel=True)
    (unseen,) = samples(1, 100, (64, 3, 12, 12))
    want, *results = (run_onnxruntime(path, unseen)[0] for path in (real, ours, theirs))
    our_error, their_error = (np.linalg.norm(result - want) / np.linalg.norm(want) for result in results)
    assert our_error <= their_error < 0.05


def test_it_saves_as_qdq_with_a_scale_for_each_channel(quantised, tmp_path):
    fw.save(quantised, tmp_path / "model.onnx")
    model = onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    makers = {node.output[0]: node for node in model.graph.node}
    arrays = {item.name: onnx.numpy_helper.to_array(item) for item in model.graph.initializer}
    layers = [node for node in model.graph.node if node.op_type in ("Conv", "MatMul", "Gemm")]
    assert {makers[name].op_type for node in layers for name in node.input} == {"DequantizeLinear"}
    weights = [[arrays[name] for name in makers[node.input[1]].input[:2]] for node in layers]
    assert [(steps.dtype, scale.shape) for steps, scale in weights] == [(np.int8, (n,)) for n in (8, 8, 10)]


@pytest.mark.parametrize("ending", [lambda x: x, ops.softmax, ops.sigmoid])
def test_all_is_integer_between_the_ends(ending):
    graph = integer_arithmetic(fw.optimize(fw.quantize(residual_network(ending), samples(2, 0))))
    touching = [node for node in graph.nodes if any(value.dtype.kind == "f" for value in node.operands)]
    assert [node.op for node in touching] == [ops.quantize, ops.dequantize]


def test_the_cpu_target_gives_exactly_the_integer_answers(quantised):
    (feed,) = samples(1, 50)
    (want,) = run(integer_arithmetic(quantised), feed, "interpreter", optimize=False)
    np.testing.assert_array_equal(run(quantised, feed, "cpu")[0], want)


def test_the_report_measures_each_layer(quantised):
    report = {layer.name: layer for layer in quantised.metadata["quantisation_report"]}
    assert set(report) == {"first", "second", "join", "gate", "pool", "dense"}
    assert all(layer.quantised and 0 < layer.error < 0.05 for layer in report.values())
    feed = {"x": np.concatenate([sample["x"] for sample in samples(8, 0)])}
    want, got = (run(graph, feed, "interpreter")[0] for graph in (residual_network(), quantised))
    assert report["dense"].error == pytest.approx(np.linalg.norm(got - want) / np.linalg.norm(want), rel=0.05)


def test_layers_left_in_float_are_reported():
    x = ops.input("x", [5, 8])
    summed = named("residual", lambda: named("in", lambda: x @ normal(8, 8)) + x)
    normed = named("norm", lambda: ops.layer_norm(summed))
    graph = fw.quantize(fw.Graph([x], named("out", lambda: normed @ normal(8, 2))), samples(2, 0, (5, 8)))
    report = [(layer.name, layer.quantised, bool(layer.reason)) for layer in graph.metadata["quantisation_report"]]
    assert report == [("in", True, False), ("residual", False, True), ("norm", False, True), ("out", True, False)]


def test_dead_channels_and_large_biases_survive():
    x, weights = ops.input("x", [5, 8]), normal(8, 4) * np.float32([1, 0, 1e-9, 0])
    graph, feeds = fw.Graph([x], x @ weights + np.float32([0, 9, -7, 0])), samples(4, 0, (5, 8))
    got = run(integer_arithmetic(fw.quantize(graph, feeds)), feeds[0], "interpreter")[0]
    assert_close(got[:, 1:], np.tile(np.float32([9, -7, 0]), (5, 1)))


def test_a_generator_may_reuse_its_buffer():
    def refilled():
        buffer = np.empty((5, 8), np.float32)
        for size in (10, 0.01):
            buffer[:] = normal(5, 8) * size
            yield {"x": buffer}

    x = ops.input("x", [5, 8])
    graph = fw.quantize(fw.Graph([x], x @ normal(8, 4)), refilled())
    assert_close(run(graph, {"x": normal(5, 8) * 10}, "interpreter")[0], normal(5, 8) * 10 @ normal(8, 4), 0.03)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([], "at least one"),
        (samples(1, 0)[0], "iterable"),
        ([{"image": 0}], "no input 'image'"),
        ([{"x": np.full((1, 3, 12, 12), np.nan, np.float32)}], "NaN"),
    ],
)
def test_bad_samples_are_refused(given, message):
    with pytest.raises(fw.Error, match=message):
        fw.quantize(residual_network(), given)


def test_a_model_of_an_old_opset_is_saved_with_integer_weights(tmp_path):
    fw.save(residual_network(), tmp_path / "old.onnx", opset=11)
    fw.save(fw.quantize(fw.load(tmp_path / "old.onnx"), samples(2, 0)), tmp_path / "int8.onnx")
    used = {node.op for node in integer_arithmetic(fw.optimize(fw.load(tmp_path / "int8.onnx"))).nodes}
    assert ops.integer_conv in used
    assert ops.conv not in used


def test_a_small_output_beside_a_large_one_keeps_its_precision():
    x, weights, feeds = ops.input("x", [50, 8]), normal(8, 2) * np.float32([1e4, 1e-4]), samples(1, 0, (50, 8))
    got = run(fw.quantize(fw.Graph([x], x @ weights), feeds), feeds[0], "cpu")[0]
    errors = np.linalg.norm(got - feeds[0]["x"] @ weights, axis=0) / np.linalg.norm(feeds[0]["x"] @ weights, axis=0)
    assert errors.max() < 0.015


def test_biases_undo_the_rounding_of_a_channel_that_hardly_varies():
    """Beside a large channel, the second is always rounded to zero."""
    x = ops.input("x", [1, 1, 8, 8])
    uneven = ops.conv(x, np.float32([100, 0.001]).reshape(2, 1, 1, 1), np.float32([0, 0.4]))
    graph = fw.Graph([x], ops.conv(uneven, np.float32([0.01, 5]).reshape(2, 1, 1, 1), np.zeros(2, "f4"), groups=2))
    got = run(fw.quantize(graph, samples(4, 0, x.shape)), samples(1, 9, x.shape)[0], "cpu")[0]
    np.testing.assert_allclose(got[0, 1], 2, atol=0.03)
