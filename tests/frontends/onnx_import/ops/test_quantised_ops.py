import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from single_node import assert_like_onnxruntime, fixed, integers, results_of, single_node
from support import assert_close, normal

from fusewright.frontends.onnx_import.ops.gguf import FORMATS

A, B = integers(0, 256, 3, 16, dtype=np.uint8), integers(-60, 60, 16, 5, dtype=np.int8)
A_STEPS = fixed(0.021, np.float32), fixed(121, np.uint8)
B_STEPS = fixed(np.abs(normal(5)) / 50 + 0.01), fixed(np.zeros(5, np.int8))
RESULT_STEPS = fixed(0.173, np.float32), fixed(100, np.uint8)
IMAGE = integers(0, 256, 2, 4, 5, 6, dtype=np.uint8)


def test_blocks_may_overhang(target):
    steps = np.abs(normal(3, 3)) / 20, integers(-5, 5, 3, 3, dtype=np.int8)
    assert_like_onnxruntime(target, "QuantizeLinear", normal(3, 10), *steps, opset=21, block_size=4)
    assert_like_onnxruntime(target, "DequantizeLinear", B.T[:3, :10], *steps, opset=21, block_size=4)


@pytest.mark.parametrize("x", [normal(4, 9), np.abs(normal(5)), np.zeros(3, np.float32)])
def test_dynamic_quantisation(target, x):
    assert_like_onnxruntime(target, "DynamicQuantizeLinear", x, outputs=3, symbolic=(0,))


def test_convolution_with_a_scale_for_each_filter(target):
    weights = (
        fixed(integers(-60, 60, 6, 2, 3, 3, dtype=np.int8)),
        fixed(np.abs(normal(6)) / 50),
        fixed([0] * 6, np.int8),
    )
    inputs = IMAGE, *A_STEPS, *weights, *RESULT_STEPS, fixed(integers(-999, 999, 6, dtype=np.int32))
    assert_like_onnxruntime(target, "QLinearConv", *inputs, group=2, auto_pad="SAME_UPPER", strides=[2, 1])


@pytest.mark.parametrize(
    ("op_type", "inputs", "options"),
    [
        ("QLinearMatMul", (A, *A_STEPS, fixed(B), *B_STEPS, *RESULT_STEPS), {}),
        ("MatMulInteger", (A, B, A_STEPS[1], integers(-4, 4, 5, dtype=np.int8)), {}),
        ("com.microsoft:DynamicQuantizeMatMul", (normal(2, 3, 16), fixed(B), *B_STEPS, normal(5)), {}),
        ("com.microsoft:MatMulIntegerToFloat", (A, fixed(B), A_STEPS[0], B_STEPS[0], A_STEPS[1]), {}),
        ("com.microsoft:QGemm", (A, *A_STEPS, fixed(B.T), *B_STEPS), {"transB": 1, "alpha": 0.5}),
        ("com.microsoft:QGemm", (A, *A_STEPS, B, *B_STEPS, np.int32([1, 2, 300, 4, 5]), *RESULT_STEPS), {}),
        ("com.microsoft:QLinearAdd", (A, *A_STEPS, A[0], *RESULT_STEPS, *RESULT_STEPS), {}),
        ("com.microsoft:QLinearMul", (A, *A_STEPS, A[0], *A_STEPS, *RESULT_STEPS), {}),
        ("com.microsoft:QLinearSigmoid", (A, *A_STEPS, *A_STEPS), {}),
        ("com.microsoft:QLinearLeakyRelu", (A, *A_STEPS, *RESULT_STEPS), {"alpha": 0.3}),
        ("com.microsoft:QLinearConcat", (*RESULT_STEPS, A, *A_STEPS, A, *RESULT_STEPS), {"axis": 0}),
        ("com.microsoft:QLinearGlobalAveragePool", (IMAGE, *RESULT_STEPS, *A_STEPS), {"channels_last": 1}),
        ("com.microsoft:QLinearAveragePool", (IMAGE, *A_STEPS, *RESULT_STEPS), {"kernel_shape": [3, 3]}),
        ("com.microsoft:QLinearWhere", (A > 99, A, *A_STEPS, A, *RESULT_STEPS, *RESULT_STEPS), {}),
    ],
)
def test_quantised_arithmetic(target, op_type, inputs, options):
    assert_like_onnxruntime(target, op_type, *inputs, **options)


@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (4, "packed"), (4, "float"), (8, "packed"), (2, None)])
def test_packed_weights(target, bits, zeros):
    weights, scales = integers(0, 256, 5, 3, 2 * bits, dtype=np.uint8), normal(15)
    zero_points = {"packed": fixed(integers(0, 256, 5 * -(-3 * bits // 8), dtype=np.uint8)), "float": fixed(normal(15))}
    inputs = normal(2, 3, 40), fixed(weights), fixed(scales), zero_points.get(zeros), None, fixed(normal(5))
    options = {"K": 40, "N": 5, "bits": bits, "block_size": 16}
    assert_like_onnxruntime(target, "com.microsoft:MatMulNBits", *inputs, symbolic=(0, 1), **options)


@pytest.mark.parametrize("zeros", [None, fixed(integers(0, 256, 6, 2, dtype=np.uint8))])
def test_packed_embeddings(target, zeros):
    inputs = fixed(integers(0, 256, 6, 24, dtype=np.uint8)), [[5, 0], [-2, 1]], fixed(normal(6, 3)), zeros
    assert_like_onnxruntime(target, "com.microsoft:GatherBlockQuantized", *inputs, block_size=16)


@pytest.mark.parametrize("name", [*FORMATS])
def test_gguf_formats(name):
    elements, size, _ = FORMATS[name]
    data, options = (
        integers(0, 256, 4 * size, dtype=np.uint8),
        {"opset": 29, "format": name, "shape": [2, 2 * elements]},
    )
    model, feed = single_node("DequantizePacked", data, **options)
    with np.errstate(all="ignore"):
        (want,) = ReferenceEvaluator(model).run(None, feed)
    np.testing.assert_array_equal(results_of("interpreter", "DequantizePacked", data, **options)[0], want)


def test_ties_go_to_even_before_the_zero_point_is_added(target):
    (got,) = results_of(target, "QuantizeLinear", np.float32([0.5, 1.5, 2.5, 999]), np.float32(1), np.uint8(1))
    assert_close(got, np.uint8([1, 3, 3, 255]))


@pytest.mark.parametrize(("direction", "count"), [("forward", 1), ("bidirectional", 2)])
def test_dynamically_quantised_lstm(target, direction, count):
    weights = (fixed(integers(-60, 60, count, rows, 12, dtype=np.int8)) for rows in (5, 3))
    steps = fixed(np.abs(normal(count, 12)) / 99), fixed(np.zeros((count, 12), np.int8))
    inputs = normal(4, 2, 5), *weights, fixed(normal(count, 24)), None, normal(count, 2, 3), None, None, *steps, *steps
    options = {"hidden_size": 3, "direction": direction, "outputs": 3}
    assert_like_onnxruntime(target, "com.microsoft:DynamicQuantizeLSTM", *inputs, **options)
