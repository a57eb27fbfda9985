"""Which ONNX nodes a graph is saved as."""

import numpy as np
import onnx
import pytest
from support import assert_close, normal, run_onnxruntime

import fusewright as fw
from fusewright import ops
from fusewright.frontends.onnx_export import to_proto

X = ops.input("x", ["batch", "length", 12])
MATRIX = ops.input("matrix", ["batch", 12])
BATCH, LENGTH, _ = X.shape


def saved(outputs, inputs=(X, MATRIX), opset=None):
    model = to_proto(fw.Graph(inputs, outputs), opset=opset)
    onnx.checker.check_model(model, full_check=True)
    return model


def op_types(*arguments, **options):
    return [node.op_type for node in saved(*arguments, **options).graph.node]


@pytest.mark.parametrize(
    ("value", "opset", "expected"),
    [
        (ops.reshape(X, shape=[BATCH, LENGTH, 3, 4]), 11, "Reshape"),
        (ops.reshape(X, shape=[BATCH * LENGTH * 3, 4]), 11, "Reshape"),
        (ops.reshape(X, shape=[BATCH, LENGTH * 12]), 11, "Flatten"),
        (ops.unsqueeze(X, 0), 13, "Unsqueeze"),
        (ops.slice_axis(X, 1, 1, LENGTH - 1), 13, "Slice"),
        (ops.squeeze(ops.slice_axis(X, 1, 0, 1), 1), 13, "Gather"),
        (ops.dimensions(values=X.shape[:2], shape=(2,)), 13, "Shape Gather"),
        (MATRIX @ ops.transpose(normal(5, 12), permutation=(1, 0)) + normal(5), 11, "Gemm"),
        (X + ops.broadcast_to(normal(12), shape=X.shape), 11, "Add"),
        (ops.reduce_mean(ops.unsqueeze(X, 3), axes=(2, 3), keepdims=True), 11, "Reshape GlobalAveragePool"),
        (ops.layer_norm(X, normal(12), normal(12)), 17, "LayerNormalization"),
        (ops.layer_norm(X, normal(12), normal(12)), 11, "ReduceMean Sub Pow ReduceMean Add Sqrt Div Mul Add"),
        (ops.gelu(X), 20, "Gelu"),
        (ops.gelu(X), 11, "Div Erf Add Mul Mul"),
        (ops.hard_swish(X), 14, "HardSwish"),
        (ops.hard_swish(X), 11, "HardSigmoid Mul"),
        (ops.attention(*[ops.unsqueeze(X, 3)] * 3, scale=0.5, causal=0), 23, "Reshape Attention"),
        (ops.quantize(X, np.exp(normal(12)), np.int8(0)), 13, "QuantizeLinear"),
        (ops.indexing.true_positions(ops.reduce_sum(MATRIX, axes=1) > 0), 9, "ReduceSum Less NonZero Squeeze"),
    ],
)
def test_few_nodes(value, opset, expected):
    assert op_types(value, opset=opset) == expected.split()


def test_slices_that_cover_an_axis_are_one_split():
    assert op_types([ops.slice_axis(X, 2, start, start + 4) for start in (8, 0, 4)]) == ["Split"]
    assert op_types([ops.slice_axis(X, 2, start, start + 4) for start in (0, 3, 8)]) == ["Slice"] * 3


def test_a_product_that_is_read_twice_is_computed_once():
    product = MATRIX @ normal(12, 5)
    assert op_types([product + normal(5), product]) == ["MatMul", "Add"]


def test_sizes_are_computed_once():
    rows = ops.reshape(X, shape=[-1, 12])
    restored = [ops.reshape(op(rows), shape=[BATCH, LENGTH, 3, 4]) for op in (ops.exp, ops.tanh)]
    assert sorted(op_types(restored)) == ["Concat", "Exp", "Gather", *["Reshape"] * 3, "Shape", "Tanh"]


@pytest.mark.parametrize("shape", [(0, 2, 12), (2, 0, 12)])
def test_reshapes_suit_empty_inputs(shape):
    targets = [BATCH, LENGTH * 3, 4], [LENGTH, 12, BATCH], [BATCH, LENGTH * 12]
    model = saved([ops.reshape(X, shape=target) for target in targets], [X])
    batch, length, _ = shape
    shapes = [result.shape for result in run_onnxruntime(model, {"x": np.zeros(shape, np.float32)})]
    assert shapes == [(batch, length * 3, 4), (length, 12, batch), (batch, length * 12)]


def test_weights_are_stored_once():
    table, x = normal(300, 12), normal(2, 12)
    looked_up = ops.gather(table, ops.argmax(MATRIX, axis=1))
    stretched = ops.constant(np.broadcast_to(normal(300), (1000, 300)))
    model = saved([looked_up @ table.T, stretched, ops.iota(size=10**6)], [MATRIX])
    assert model.ByteSize() < 1.2 * table.nbytes
    results = run_onnxruntime(model, {"matrix": x})
    assert_close(results[0], table[x.argmax(1)] @ table.T)
    assert_close(results[1], stretched.constant)


def test_a_deep_graph_needs_no_recursion():
    value = X
    for _ in range(3000):
        value = ops.tanh(value)
    assert len(to_proto(fw.Graph([X], value)).graph.node) == 3000


def one_node(op_type, inputs, constants, opset, **attributes):
    """A model of one node, whose inputs and constants are arrays by name."""
    ports = [
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in inputs.items()
    ]
    tensors = [onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()]
    node = onnx.helper.make_node(op_type, [*inputs, *constants], ["y"], **attributes)
    graph = onnx.helper.make_graph([node], "g", ports, [onnx.ValueInfoProto(name="y")], tensors)
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)], ir_version=8)


def quantised(weights, scales):
    parameters = {"a": np.float32(0.5), "b": np.uint8(120), "weights": (weights * 20).astype(np.int8), "c": scales}
    return parameters | {"d": np.zeros(scales.shape, np.int8), "e": np.float32(4), "f": np.uint8(100)}


CODES, SCALES = (normal(1, 2, 5, 4) * 20 + 120).astype(np.uint8), np.array([0.25, 0.125, 0.0625], np.float32)
IMAGE, BOXES = normal(1, 3, 5, 4), np.array([[0, 0.5, 3, 4]], np.float32)


@pytest.mark.parametrize(
    ("op_type", "inputs", "constants", "attributes"),
    [
        ("QLinearConv", {"x": CODES}, quantised(normal(3, 2, 2, 2), SCALES) | {"bias": np.int32([9, -90, 0])}, {}),
        ("QLinearMatMul", {"x": CODES}, quantised(normal(4, 3), SCALES), {}),
        ("QLinearMatMul", {"x": CODES}, quantised(normal(4, 3), SCALES[0]), {}),
        ("GridSample", {"x": IMAGE, "grid": normal(1, 2, 3, 2)}, {}, {"mode": "bicubic"}),
        ("LRN", {"x": IMAGE}, {}, {"size": 3, "alpha": 0.5}),
        ("RoiAlign", {"x": IMAGE, "boxes": BOXES}, {"images": np.int64([0])}, {"sampling_ratio": 2}),
    ],
)
def test_ops_with_long_definitions_come_back_whole(op_type, inputs, constants, attributes):
    source = one_node(op_type, inputs, constants, 16, **attributes)
    graph = fw.optimize(fw.load(source))
    assert [node.op_type for node in to_proto(graph).graph.node] == [op_type]
    for opset in (11, 16, 21):
        assert_close(run_onnxruntime(to_proto(graph, opset=opset), inputs)[0], run_onnxruntime(source, inputs)[0])
