"""Quantised layers in integers, against ONNX Runtime running the same graph in floats."""

import numpy as np
import onnx.reference
import pytest
from support import assert_close, normal, run, run_onnxruntime

import fusewright as fw
from fusewright import ops
from fusewright.evaluate import interpret
from fusewright.lower.qdq.conversion import integer_arithmetic

SHAPE = (2, 6, 9, 8)


def steps(*shape, dtype=np.int8, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max + 1, shape).astype(dtype)


class Maker:
    """With `dyadic`, every scale is a power of two: floats are then exact, and ties are common."""

    def __init__(self, dyadic, dtype):
        self.dyadic, self.dtype, self.random = dyadic, dtype, np.random.default_rng(1)
        self.inputs = [ops.input(name, SHAPE, dtype) for name in "xy"]
        self.x_scale = self.scale(2**-5)
        self.x = ops.dequantize(self.inputs[0], self.x_scale, self.zero(-7))
        self.y = ops.dequantize(self.inputs[1], self.scale(2**-6), self.zero(20))

    def scale(self, near, shape=()):
        spread = self.random.integers(-1, 2, shape) if self.dyadic else self.random.uniform(-1, 1, shape)
        return np.asarray(near * 2.0**spread, np.float32)

    def zero(self, signed):
        return np.asarray(signed + 128 * (self.dtype == np.uint8), self.dtype)

    def weights(self, *shape, axis, lopsided=False):
        along = (shape[axis], *[1] * (len(shape) - 1 - axis))
        self.weight_scale = self.scale(2**-9, along)
        return ops.dequantize(steps(*shape), self.weight_scale, steps(*along) // 16 * lopsided)

    def bias(self):
        scale = self.weight_scale.ravel() * self.x_scale
        return ops.dequantize(steps(scale.size).astype(np.int32) * 50, scale)

    def graph(self, result, scale=2**-4):
        return fw.Graph(self.inputs, ops.quantize(result, self.scale(scale), self.zero(3)))

    def feed(self):
        return {name: steps(*SHAPE, dtype=self.dtype, seed=seed) for seed, name in enumerate("xy")}


LAYERS = {
    "conv": lambda m: ops.relu(ops.conv(m.x, m.weights(6, 3, 3, 3, axis=0), m.bias(), low=1, high=1, groups=2)),
    "conv, float bias": lambda m: ops.conv(m.x, m.weights(4, 6, 1, 1, axis=0, lopsided=True), normal(4), strides=2),
    "transposed conv": lambda m: ops.conv_transpose(m.x, m.weights(6, 4, 3, 4, axis=1), m.bias(), strides=2, low=1),
    "sparse transposed conv": lambda m: ops.conv_transpose(m.x, m.weights(6, 2, 2, 1, axis=1), strides=3, high=-1),
    "slopes": lambda m: ops.leaky_relu(m.x, np.float32([0.25, -0.5, 0, 1.5, 0.125, 0.75]).reshape(6, 1, 1)),
    "dense": lambda m: ops.clip(m.x @ m.weights(8, 8, axis=1, lopsided=True) + m.bias(), -1, 2.3),
    "dense, transposed": lambda m: m.x @ ops.transpose(m.weights(8, 8, axis=0), permutation=(1, 0)),
    "weights on the left": lambda m: m.weights(9, 9, axis=0, lopsided=True) @ m.x,
    "two activations": lambda m: m.x @ ops.move_axis(m.y, 2, 3),
    "add": lambda m: ops.relu(m.x + m.y),
    "subtract": lambda m: m.x - m.y,
    "multiply": lambda m: m.x * m.y,
    "affine": lambda m: m.x * np.float32([2, -1, 0, 0.5, 1, 1, -4, 1]) + np.float32(0.25),
    "magnify": lambda m: m.x * 40,
    "max pool": lambda m: ops.max_pool(ops.relu(m.x), window=3, strides=2, low=1, high=1),
    "average pool": lambda m: ops.average_pool(m.x, window=(2, 3), low=(0, 1), high=1),
    "mean": lambda m: ops.reduce_mean(m.x, axes=1),
    "concatenate": lambda m: ops.concatenate(m.x, m.y, axis=1),
    "move": lambda m: ops.reshape(ops.pad(ops.flip(m.x, [1]), low=(0, 0, 1, 0), high=(0, 0, 0, 2)), shape=(2, -1)),
    "table": lambda m: m.x * ops.sigmoid(m.x),
    "softmax": lambda m: ops.softmax(m.x, axis=1) * 8,
}


def float_ops(graph):
    return [node.op.name for node in graph.nodes if node.inputs and node.output.dtype.kind == "f"]


def reference(graph, feed, folder):
    fw.save(graph, folder / "model.onnx")
    return run_onnxruntime(folder / "model.onnx", feed)[0]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("dyadic", [True, False])
@pytest.mark.parametrize("layer", LAYERS)
def test_layer_needs_no_floats(layer, dyadic, dtype, tmp_path):
    maker = Maker(dyadic, dtype)
    graph = maker.graph(LAYERS[layer](maker))
    integer = integer_arithmetic(graph)
    assert not float_ops(integer)
    assert_close(interpret(integer, maker.feed())["output"], reference(graph, maker.feed(), tmp_path))


def test_a_compiled_block_keeps_ties_even(target, tmp_path):
    maker = Maker(True, np.int8)
    scale, zero = maker.scale(2**-4), maker.zero(-5)
    middle = ops.dequantize(ops.quantize(LAYERS["conv"](maker), scale, zero), scale, zero)
    graph = maker.graph(middle + maker.y)
    assert_close(run(graph, maker.feed(), target)[0], reference(graph, maker.feed(), tmp_path))


def test_a_long_softmax_needs_no_floats(tmp_path):
    x, feed = ops.input("x", [3, 5000], np.int8), {"x": steps(3, 5000) // 8}
    feed["x"][:, :2] = [[40, 35], [60, 58], [90, 0]]
    shares = ops.softmax(ops.dequantize(x, np.float32(0.25), np.int8(0)))
    graph = fw.Graph([x], ops.quantize(shares, np.float32(2**-8), np.int8(-128)))
    assert not float_ops(integer_arithmetic(graph))
    assert_close(interpret(integer_arithmetic(graph), feed)["output"], reference(graph, feed, tmp_path))


def test_float_users_read_the_integer_sums(tmp_path):
    maker = Maker(False, np.int8)
    graph = fw.Graph(maker.inputs, ops.tanh(maker.x @ maker.weights(8, 5, axis=1) + maker.bias()))
    integer = integer_arithmetic(graph)
    assert float_ops(integer) == ["dequantize", "tanh"]
    assert_close(interpret(integer, maker.feed())["output"], reference(graph, maker.feed(), tmp_path))


@pytest.mark.parametrize(
    "layer",
    [
        lambda m: m.x @ m.weights(8, 8, axis=0),  # The scale varies along the sum.
        lambda m: ops.clip(m.x, 0.3, 1.7) @ m.weights(8, 8, axis=1),  # The limits fall between steps.
        lambda m: m.x @ normal(8, 8),
        lambda m: m.x + np.float32([np.inf, 0, 0, 0, 0, 0, 0, 1e9]),
        lambda m: ops.pad(ops.clip(m.x, 1, 2), low=(0, 0, 1, 1), high=(0, 0, 0, 0)),
    ],
)
def test_what_integers_cannot_do_stays_right(layer, tmp_path):
    maker = Maker(True, np.int8)
    graph = maker.graph(layer(maker))
    got = interpret(integer_arithmetic(graph), maker.feed())["output"]
    assert_close(got, reference(graph, maker.feed(), tmp_path))


def test_sums_that_could_overflow_stay_in_floats():
    x, one, zero = ops.input("x", [1, 70_000], np.int8), np.float32(1), np.int8(-128)
    graph = fw.Graph([x], ops.dequantize(x, one, zero) @ ops.dequantize(np.full((70_000, 1), 127, np.int8), one))
    got = interpret(integer_arithmetic(graph), {"x": np.full((1, 70_000), 127, np.int8)})["output"]
    assert_close(got, np.float32([[70_000 * 255 * 127]]), 1e-3)


@pytest.mark.parametrize("op_type", ["QLinearConv", "QLinearMatMul"])
def test_the_qlinear_ops_share_the_integer_requantize(op_type, target):
    convolves, x = op_type == "QLinearConv", steps(*SHAPE)
    constants = {
        "x_scale": np.float32(0.031),
        "x_zero": np.int8(-7),
        "weights": steps(8, 6, 3, 3, seed=1) if convolves else steps(8, 8, seed=1),
        "weights_scale": np.linspace(0.001, 0.004, 8, dtype=np.float32),
        "weights_zero": np.zeros(8, np.int8),
        "scale": np.float32(0.05),
        "zero": np.int8(3),
    } | ({"bias": steps(8).astype(np.int32) * 50} if convolves else {})
    source = onnx.helper.make_graph(
        [onnx.helper.make_node(op_type, ["x", *constants], ["y"])],
        op_type,
        [onnx.helper.make_tensor_value_info("x", onnx.TensorProto.INT8, SHAPE)],
        [onnx.helper.make_tensor_value_info("y", onnx.TensorProto.INT8, None)],
        [onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()],
    )
    model = onnx.helper.make_model(source, opset_imports=[onnx.helper.make_opsetid("", 13)])
    graph = integer_arithmetic(fw.optimize(fw.load(model)))
    assert ops.requantize in {node.op for node in graph.nodes}
    assert all(node.output.dtype.kind in "iu" for node in graph.nodes)
    (expected,) = onnx.reference.ReferenceEvaluator(model).run(None, {"x": x})
    np.testing.assert_array_equal(run(graph, {"x": x}, target)[0], expected)
