"""Calibration, the report, and accuracy beside ONNX Runtime's quantiser."""

import tracemalloc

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


def relative_error(graph, quantised, feed):
    want, got = (run(item, feed, "interpreter", optimize=False)[0] for item in (graph, quantised))
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def layers_of(graph):
    return {layer.name: layer for layer in graph.metadata["quantisation_report"]}


UNEVEN = np.geomspace(0.003, 30, 32, dtype=np.float32)


@pytest.mark.parametrize("second", ["conv", "depthwise", "transposed", "dense"])
def test_channels_are_equalised_with_no_further_node(second):
    """The second layer reads most of its result from channels that one scale would round to zero."""
    x = ops.input("x", [4, 3, 12, 12])
    if second == "dense":
        y = ops.relu(x @ (normal(12, 32) * UNEVEN) + UNEVEN) @ (normal(32, 8) / UNEVEN[:, None])
    else:
        y = ops.max_pool(ops.relu(ops.conv(x, normal(32, 3, 3, 3) * UNEVEN.reshape(-1, 1, 1, 1), UNEVEN)), window=2)
        weights = normal(32, 1 if second == "depthwise" else 8, 3, 3) / UNEVEN.reshape(-1, 1, 1, 1)
        if second == "conv":
            y = ops.conv(y, weights.swapaxes(0, 1), low=1)
        else:
            y = ops.conv(y, weights, groups=32) if second == "depthwise" else ops.conv_transpose(y, weights, strides=2)
    quantised = fw.quantize(graph := fw.Graph([x], y), samples(4, 0), max_error=None)
    assert ops.multiply not in {node.op for node in quantised.nodes}
    assert relative_error(graph, quantised, samples(1, 99)[0]) < 0.15


def test_offsets_and_sizes_are_evened_out_after_a_float_layer():
    x = ops.input("x", [40, 32])
    hidden = ops.tanh(named("first", lambda: x @ (normal(32, 32) / 6))) * UNEVEN[::-1] ** 0.25 + normal(32) * 20
    weights = normal(32, 32, seed=1) / UNEVEN[::-1, None] ** 0.25
    y = named("second", lambda: hidden @ weights - normal(32) * 20 @ weights)
    quantised = fw.quantize(graph := fw.Graph([x], y), samples(8, 0, x.shape))
    report = quantised.metadata["quantisation_report"]
    assert report.error_before > 0.1 and layers_of(quantised)["second"].quantised
    assert relative_error(graph, quantised, samples(1, 99, x.shape)[0]) < 0.05


def fragile_network(ending=lambda x: x):
    """The fragile layer takes the difference of two nearly equal channels."""
    x, common = ops.input("x", [40, 32]), normal(32, 32) / 6
    pairs = np.concatenate([common, common + normal(32, 32, seed=1) / 300], 1)
    hidden = ops.tanh(named("/block/fragile", lambda: x @ pairs))
    hidden = (ops.slice_axis(hidden, 1, 0, 32) - ops.slice_axis(hidden, 1, 32, 64)) * 50
    robust = named("/head/robust", lambda: hidden @ ops.constant(normal(32, 32, seed=2), name="head.weight"))
    return fw.Graph([x], ending(robust))


@pytest.fixture(scope="module")
def mixed():
    return fw.quantize(fragile_network(), samples(8, 0, (40, 32)))


def test_the_sensitive_layer_is_left_in_float(mixed):
    report, layers = mixed.metadata["quantisation_report"], layers_of(mixed)
    assert [(layers[name].form, layers[name].share) for name in ("/block/fragile", "/head/robust")] == [
        ("float", 0),
        ("int8", 1),
    ]
    assert "alone in int8" in layers["/block/fragile"].reason
    unseen = relative_error(fragile_network(), mixed, samples(1, 99, (40, 32))[0])
    assert report.error_before > 0.2 and report.error_after == pytest.approx(unseen, rel=0.3) and unseen < 0.05
    assert report.bytes_before - report.bytes_after == pytest.approx(3 * 32 * 32, rel=0.2)


def test_onnxruntime_runs_a_mixed_model_alike(mixed, tmp_path):
    fw.save(mixed, tmp_path / "model.onnx")
    (feed,) = samples(1, 99, (40, 32))
    assert_close(run_onnxruntime(tmp_path / "model.onnx", feed)[0], run(mixed, feed, "cpu")[0], 0.01)


def test_a_label_is_judged_by_its_scores():
    quantised = fw.quantize(fragile_network(lambda x: ops.argmax(x, axis=1)), samples(4, 0, (40, 32)))
    assert not layers_of(quantised)["/block/fragile"].quantised


def test_an_error_that_no_layer_can_meet_gives_the_float_answers():
    quantised = fw.quantize(fragile_network(), samples(2, 0, (40, 32)), max_error=1e-4)
    assert not any(layer.quantised for layer in layers_of(quantised).values())
    assert relative_error(fragile_network(), quantised, samples(1, 99, (40, 32))[0]) < 1e-4


@pytest.mark.parametrize("pattern", ["/head/robust", "head*", ["*.weight"]])
def test_layers_are_excluded_by_name(pattern):
    layers = layers_of(fw.quantize(fragile_network(), samples(1, 0, (40, 32)), max_error=None, exclude=pattern))
    assert layers["/block/fragile"].quantised and layers["/head/robust"].reason == "it is excluded"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude": ["head*", "/head/robot"]}, "no node matches '/head/robot'.*did you mean '/head/robust'"),
        ({"exclude": [3]}, "names of nodes"),
        ({"max_error": 0}, "positive"),
        ({"max_error": float("nan")}, "positive"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(fw.Error, match=message):
        fw.quantize(fragile_network(), samples(1, 0, (40, 32)), **options)


def test_samples_are_not_held_in_memory():
    x = ops.input("x", [1024, 64])
    graph, sample = fw.Graph([x], x @ normal(64, 4)), normal(1024, 64)
    fw.quantize(graph, [{"x": sample}])
    tracemalloc.start()
    fw.quantize(graph, ({"x": sample + number / 100} for number in range(100)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 40 * sample.nbytes
