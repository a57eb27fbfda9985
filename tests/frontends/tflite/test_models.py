"""Whole TFLite models, the options of `load`, and bad files."""

import contextlib

import numpy as np
import pytest
from support import assert_close, run, run_onnxruntime
from tflite_models import RELU, SAME, Builder

import fusewright as fw


def classifier(dtype="int8"):
    """A convolution, an overlapping pool with SAME padding on odd sizes, and a dense layer."""
    b = Builder(dtype)
    x, filters = b.input(1, 9, 7, 3), b.weights(5, 3, 3, 3, axis=0)
    options = {"padding": SAME, "strideH": 1, "strideW": 1, "fusedActivationFunction": RELU}
    image = b.add("CONV_2D", [x, filters, b.bias(5, x, filters)], b.tensor([1, 9, 7, 5]), "Conv2D", **options)
    options = {"padding": SAME, "strideH": 2, "strideW": 2, "filterHeight": 3, "filterWidth": 3}
    pooled = b.add("MAX_POOL_2D", [image], b.tensor([1, 5, 4, 5], like=image), "Pool2D", **options)
    shape = b.add("SHAPE", [pooled], b.tensor([4], np.int32), "Shape", outType=2)
    bounds = map(b.integers, ([0], [1], [1]))
    batch = b.add("STRIDED_SLICE", [shape, *bounds], b.tensor([], np.int32), "StridedSlice", shrinkAxisMask=1)
    shape = b.add("PACK", [batch, b.integers(100)], b.tensor([2], np.int32), "Pack", valuesCount=2)
    flat = b.add("RESHAPE", [pooled, shape], b.tensor([1, 100], like=pooled))
    b.add("FULLY_CONNECTED", [flat, b.weights(6, 100, reach=0.1)], b.tensor([1, 6]), "FullyConnected")
    return b, pooled


def test_conv_then_overlapping_pool_is_exact(target, tmp_path):
    builder, pooled = classifier()
    path, feed = builder.save(tmp_path), builder.feed()
    assert_close(run(path, feed, target)[0], builder.run_micro(feed)[0])
    builder.graph.outputs = [pooled.index]
    graph = fw.load(path, outputs=[f"t{pooled.index}"])
    assert_close(run(graph, feed, target)[0], builder.run_micro(feed)[0])


@pytest.mark.parametrize("batch", [3, "batch"])
def test_shapes_resizes_the_batch(batch, tmp_path):
    builder, _ = classifier()
    feeds = [builder.feed() for _ in range(3)]
    graph = fw.load(builder.save(tmp_path), shapes={"t0": (batch, None, 7, 3)})
    (got,) = run(graph, {"t0": np.concatenate([feed["t0"] for feed in feeds])}, "interpreter")
    assert_close(got, np.concatenate([builder.run_micro(feed)[0] for feed in feeds]))


def test_it_saves_as_onnx_with_the_same_integers(tmp_path):
    builder, _ = classifier()
    feed = builder.feed()
    fw.save(fw.optimize(fw.load(builder.save(tmp_path))), tmp_path / "model.onnx")
    assert_close(run_onnxruntime(tmp_path / "model.onnx", feed)[0], builder.run_micro(feed)[0])


def test_scales_and_zero_points_are_recorded(tmp_path):
    b = Builder("int8")
    b.add("RELU", [b.input(4, scale=0.5, zero=3)], b.tensor([4], scale=0.25, zero=-128))
    assert fw.load(b.save(tmp_path)).metadata["quantisation"] == {"t0": (0.5, 3), "t1": (0.25, -128)}


def test_quantize_sends_halves_away_from_zero(target, tmp_path):
    b = Builder("int8")
    b.add("QUANTIZE", [b.input(8, dtype=np.float32)], b.tensor([8], scale=1.0, zero=3))
    x = np.array([-2.5, -0.5, 0.49999997, 0.5, 1.5, 2.5, 1e6, -1e6], np.float32)
    assert run(b.save(tmp_path), {"t0": x}, target)[0].tolist() == [0, 2, 3, 4, 5, 6, 127, -128]


@pytest.mark.parametrize("storage", ["int8", "float16"])
def test_compressed_weights_are_used_as_floats(storage, target, tmp_path):
    b = Builder("float32")
    x, steps, scales = b.input(2, 4), b.random.integers(-127, 128, (4, 4)), np.array([0.5, 0.25, 0.125, 2])
    if storage == "int8":
        weights = b.tensor([4, 4], np.int8, scale=scales, zero=0, data=steps)
    else:
        weights = b.add("DEQUANTIZE", [b.tensor([4, 4], np.float16, data=steps * scales[:, None])], b.tensor([4, 4]))
    b.add("FULLY_CONNECTED", [x, weights], b.tensor([2, 4]), "FullyConnected")
    feed = b.feed()
    assert_close(run(b.save(tmp_path), feed, target)[0], (feed["t0"] @ steps.T * scales).astype(np.float32))


def test_unnamed_tensors_get_distinct_names(tmp_path):
    b = Builder("float32")
    b.add("ADD", [b.input(2), b.input(2)], b.tensor([2]), "Add")
    for tensor in b.graph.tensors:
        tensor.name = None
    assert fw.compile(b.save(tmp_path), target="interpreter")([1, 2], [3, 4]).tolist() == [4, 6]


def test_an_enormous_resize_is_refused(tmp_path):
    b = Builder("float32")
    b.add("RESIZE_BILINEAR", [b.input(1, 2, 2, 1), b.integers([2**31 - 1, 2])], b.tensor([1, 2, 2, 1]))
    with pytest.raises(fw.Error, match="new size"):
        fw.load(b.save(tmp_path))


def test_unsupported_operators_are_all_named(tmp_path):
    b = Builder("float32")
    b.add("SVDF", [b.add("RFFT2D", [b.input(2)], b.tensor([2]))], b.tensor([2]))
    with pytest.raises(fw.Error, match="RFFT2D, SVDF"):
        fw.load(b.save(tmp_path))


@pytest.mark.parametrize(
    ("options", "message"), [({"outputs": ["t99"]}, "no value 't99'"), ({"shapes": {"t0": (1, 9)}}, "shapes=")]
)
def test_bad_options_are_refused(options, message, tmp_path):
    with pytest.raises(fw.Error, match=message):
        fw.load(classifier()[0].save(tmp_path), **options)


@pytest.mark.parametrize("share", [0, 0.01, 0.3, 0.7, 0.95])
def test_a_truncated_file_is_refused(share, tmp_path):
    data, path = classifier()[0].bytes(), tmp_path / "model.tflite"
    path.write_bytes(data[: int(len(data) * share)])
    with pytest.raises(fw.Error, match=r"damaged|not a TFLite"):
        fw.load(path)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_changed_bytes_give_a_graph_or_an_error(tmp_path):
    data, path, random = classifier()[0].bytes(), tmp_path / "model.tflite", np.random.default_rng(0)
    loaded = 0
    for _ in range(150):
        changed = np.frombuffer(data, np.uint8).copy()
        changed[random.integers(len(data), size=3)] = random.integers(256, size=3)
        path.write_bytes(changed)
        with contextlib.suppress(fw.Error):
            loaded += bool(fw.load(path).outputs)
    assert 0 < loaded < 150
