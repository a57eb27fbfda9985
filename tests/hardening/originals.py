"""The sound models that mutations start from, as (suffix, structure, feed). A feed of None is to be sampled."""

import runpy
import warnings
from pathlib import Path

import numpy as np
import onnx
import random_steps  # noqa: F401 (it fills the table of steps)
import tool_models
from onnx.backend.test.loader import load_model_tests
from random_graphs import RandomGraph
from support import normal
from tflite_models import Builder

TESTS = Path(__file__).parent.parent


def whole_models():
    models = [tool_models.cnn(), tool_models.embedder(), *(RandomGraph(seed, 4).model for seed in range(12))]
    return [(".onnx", model, None) for model in models]


def operator_models():
    """ONNX's operator tests, with their small integer inputs also as initializers, as real models have them."""
    np.random.seed(0)
    with warnings.catch_warnings(action="ignore"):
        cases = sorted(load_model_tests(kind="node"), key=lambda case: case.name)
    found = []
    for case in cases:
        arrays = [np.asarray(item) for item in case.data_sets[0][0] if isinstance(item, (np.ndarray, np.generic))]
        if "expanded" in case.name or len(arrays) != len(case.model.graph.input) or sum(map(np.size, arrays)) > 5000:
            continue
        feed = {port.name: array for port, array in zip(case.model.graph.input, arrays, strict=True)}
        found.append((".onnx", case.model, feed))
        if fixed := [name for name in list(feed)[1:] if feed[name].dtype.kind == "i" or feed[name].size < 9]:
            model = onnx.ModelProto.FromString(case.model.SerializeToString())
            model.graph.initializer.extend(onnx.numpy_helper.from_array(feed[name], name) for name in fixed)
            for port in [port for port in model.graph.input if port.name in fixed]:
                model.graph.input.remove(port)
            found.append((".onnx", model, {name: array for name, array in feed.items() if name not in fixed}))
    return found


def tflite_models():
    found = []
    for case in runpy.run_path(f"{TESTS}/frontends/tflite/test_operators.py")["CASES"]:
        build, dtype, target = case.values
        if target == "interpreter":
            build(builder := Builder(dtype))
            found.append((".tflite", builder, None))
    return found


def tensorflow_models():
    frozen = runpy.run_path(f"{TESTS}/frontends/tensorflow/test_frozen_graphs.py")["Frozen"]
    window = {"strides": [1, 2, 2, 1], "padding": "SAME"}
    recipes = [
        lambda tf, x: tf.Relu6(tf.BiasAdd(tf.Conv2D(x, normal(3, 3, 4, 2), **window), normal(2))),
        lambda tf, x: tf.Conv2D(
            x, normal(2, 2, 4, 2), strides=[1] * 4, padding="EXPLICIT", explicit_paddings=[0, 0, 2, 2, 1, 1, 0, 0]
        ),
        lambda tf, x: tf.DepthwiseConv2dNative(x, normal(2, 2, 4, 2), dilations=[1] * 4, **window),
        lambda tf, x: tf.Conv2DBackpropInput([1, 12, 12, 3], normal(3, 3, 3, 4), x, **window),
        lambda tf, x: tf.MaxPool(tf.AvgPool(x, ksize=[1, 2, 2, 1], **window), ksize=[1, 3, 2, 1], **window),
        lambda tf, x: tf.FusedBatchNormV3(x, *normal(4, 4) ** 2, epsilon=0.01, is_training=False),
        lambda tf, x: tf.LRN(x, depth_radius=2, alpha=0.1, beta=0.75, bias=2.0),
        lambda tf, x: tf.Reshape(x, tf.Pack(tf.StridedSlice(tf.Shape(x), [0], [1], [1], shrink_axis_mask=1), -1)),
        lambda tf, x: tf.Softmax(tf.MatMul(tf.Reshape(x, [-1, 24]), normal(5, 24), transpose_b=True)),
        lambda tf, x: tf.Mean(tf.Transpose(tf.Pad(x, [[0, 0], [1, 2], [0, 1], [0, 0]]), [0, 3, 1, 2]), [2, 3]),
        lambda tf, x: tf.ConcatV2(tf.Slice(x, [0, 1, 0, 0], [-1, 2, -1, -1]), tf.Tile(x, [1, 2, 1, 1]), 1),
        lambda tf, x: tf.ArgMax(tf.GatherV2(tf.Split(3, x, num_split=2), [1, 0, 4], 1), 2),
        lambda tf, x: tf.Cast(tf.ResizeBilinear(x, [9, 4], align_corners=True), DstT=3),
        lambda tf, x: tf.Squeeze(tf.ExpandDims(tf.RealDiv(x, tf.Fill([4], 2.0)), 1), squeeze_dims=[1]),
    ]
    found = []
    for recipe in recipes:
        recipe(tf := frozen(None), tf.input(-1, 6, 6, 4))
        found.append((".pb", tf.proto, None))
    return found
