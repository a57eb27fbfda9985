"""Whole TFLite models, the options of `load`, and bad files."""

import contextlib

import numpy as np
import pytest
from support import assert_close, run, run_onnxruntime
from tflite_models import RELU, SAME, Builder, random_array, schema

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
    b.add("SKIP_GRAM", [b.add("Mine", [b.input(2)], b.tensor([2]))], b.tensor([2]))
    with pytest.raises(fw.Error, match="CUSTOM Mine, SKIP_GRAM"):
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


def blockwise(b, bits, shape, block, zero_points=False):
    """A tensor that is quantised in blocks, and the numbers that it stands for."""
    codes = b.random.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), shape)
    counts = [size // step for size, step in zip(shape, block, strict=True)]
    scales, zeros = b.random.uniform(0.1, 1, counts).astype(np.float16), b.random.integers(-2, 2, counts) * zero_points
    fields = (codes & 2**bits - 1).reshape(-1, 8 // bits) << np.arange(0, 8, bits)
    tensor = b.tensor(shape, np.int8, data=fields.sum(1).astype(np.int8))
    details = schema.BlockwiseQuantizationT(b.tensor(counts, np.float16, data=scales).index, -1, block[-1])
    details.zeroPoints = b.integers(zeros).index if zero_points else -1
    details.blockShape = block if block[0] > 1 else None
    b.entry(tensor).type = getattr(schema.TensorType, f"INT{bits}")
    b.entry(tensor).quantization = schema.QuantizationParametersT(detailsType=2, details=details)
    return tensor, ((codes - np.kron(zeros, np.ones(block))) * np.kron(scales, np.ones(block))).astype(np.float32)


@pytest.mark.parametrize(("bits", "block"), [(8, [1, 4]), (4, [1, 2]), (2, [2, 4])])
@pytest.mark.parametrize("zero_points", [False, True])
def test_dequantize_takes_a_scale_for_each_block(bits, block, zero_points, tmp_path):
    b = Builder("float32")
    weights, want = blockwise(b, bits, (4, 8), block, zero_points)
    b.add("DEQUANTIZE", [weights], b.tensor([4, 8]))
    assert_close(run(b.save(tmp_path), {}, "interpreter")[0], want)


@pytest.mark.parametrize("zero_points", [False, True])
def test_a_dense_layer_keeps_blocks_of_four_bits_packed(zero_points, target, tmp_path):
    b = Builder("float32")
    x, (weights, real) = b.input(3, 64), blockwise(b, 4, (5, 64), [1, 32], zero_points)
    b.add("FULLY_CONNECTED", [x, weights], b.tensor([3, 5]), "FullyConnected")
    graph, feed = fw.load(b.save(tmp_path)), b.feed()
    assert graph.nodes[-1].op is fw.ops.packed_matmul
    assert_close(run(graph, feed, target)[0], feed["t0"] @ real.T)


@pytest.mark.parametrize("by_block", [False, True])
def test_an_embedding_dequantises_the_rows_that_it_picks(by_block, tmp_path):
    b, codes, scales = Builder("float32"), np.arange(32).reshape(4, 8), np.float32([1, 0.5, 2, 3])
    by_row = b.tensor([4, 8], np.int8, scale=scales, zero=0, data=codes), (codes * scales[:, None]).astype("f")
    table, real = blockwise(b, 4, (4, 8), [1, 4]) if by_block else by_row
    b.add("EMBEDDING_LOOKUP", [b.given([3, 1, 3]), table], b.tensor([3, 8]))
    assert_close(run(b.save(tmp_path), b.feed())[0], real[[3, 1, 3]])


def test_a_signature_picks_a_function_and_names_its_ends(tmp_path):
    b = Builder("float32")
    b.add("NEG", [b.input(2)], b.tensor([2]))
    second = b.subgraph(lambda s: [s.add("SUB", [s.input(2), s.input(2)], s.tensor([2]), "Sub")])
    b.model.signatureDefs = [
        schema.SignatureDefT([schema.TensorMapT("x", 0)], [schema.TensorMapT("x", 1)], "negate", 0),
        schema.SignatureDefT(
            [schema.TensorMapT("b", 1), schema.TensorMapT("a", 0)], [schema.TensorMapT("y", 2)], "less", second
        ),
    ]
    path = b.save(tmp_path)
    assert fw.compile(path, signature="less").run({"a": [5, 5], "b": [1, 2]})["y"].tolist() == [4, 3]
    assert fw.compile(path, signature="negate").run({"x": [1, 2]})["x"].tolist() == [-1, -2]
    with pytest.warns(UserWarning, match="'negate', 'less'"):
        assert list(fw.load(path).outputs) == ["t1"]
    with pytest.raises(fw.Error, match="'negate', 'less'"):
        fw.load(path, signature="more")


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_sizes_that_the_file_leaves_open_are_open_but_in_c(dtype, tmp_path):
    b = Builder(dtype)
    x = b.input(1, 2, 2, 3)
    b.entry(x).shapeSignature = [-1, -1, -1, 3]
    shape = b.add("SHAPE", [x], b.tensor([4], np.int32), "Shape", outType=2)
    space = b.add("SLICE", [shape, b.integers([1]), b.integers([2])], b.tensor([2], np.int32))
    size = b.add("MUL", [space, b.integers([2, 3])], b.tensor([2], np.int32), "Mul")
    large = b.add("RESIZE_BILINEAR", [x, size], b.tensor([], like=x), "ResizeBilinear", halfPixelCenters=True)
    larger = b.add("RESIZE_NEAREST_NEIGHBOR", [large, size], b.tensor([], like=x), "ResizeNearestNeighbor")
    b.add("MEAN", [larger, b.integers([1, 2])], b.tensor([], reach=2), "Reducer")
    graph, feed = fw.load(b.save(tmp_path)), {"t0": random_array(b.random, (2, 3, 5, 3), dtype)}
    assert_close(run(graph, feed)[0], b.litert()(feed)[0])
    assert fw.emit_c(graph).inputs[0].shape == (1, 2, 2, 3)


def test_a_subgraph_that_calls_itself_is_refused(tmp_path):
    b = Builder("float32")
    b.add("STABLEHLO_COMPOSITE", [b.input(2)], b.tensor([2]), "StableHLOComposite", decompositionSubgraphIndex=0)
    with pytest.raises(fw.Error, match="may nest"):
        fw.load(b.save(tmp_path))


def test_an_open_size_that_decides_a_rank_keeps_its_stored_value(tmp_path):
    b = Builder("float32")
    b.add("SQUEEZE", [x := b.input(1, 1, 5)], b.tensor([5]), "Squeeze")
    b.entry(x).shapeSignature = [-1, 1, 5]
    assert fw.load(b.save(tmp_path)).outputs["t1"].shape == (5,)
