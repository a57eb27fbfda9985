"""Ops whose meaning depends on the opset, and attributes that ONNX's own tests leave out."""

import numpy as np
import pytest
from onnx_text import assert_like_onnxruntime, parse
from support import assert_close, normal, run

import fusewright as fw

A, B = np.array([[1, 2], [3, 4]], np.float32), np.array([[1, 0, 2], [0, 1, 3]], np.float32)


def gemm(c, attributes="", opset=13, rows=2):
    node = f"Gemm<{attributes}>" if attributes else "Gemm"
    text = f"(float[{rows}, 2] a) => (y) {{ [dense] y = {node}(a, b{'' if c is None else ', c'}) }}"
    return parse(text, opset, b=B, c=np.array(c or 0, np.float32))


@pytest.mark.parametrize("c", [None, 10, [10], [[10], [20]], [10, 20, 30], [[10, 20, 30]], [[1, 2, 3], [4, 5, 6]]])
def test_gemm_stretches_c(c, target):
    assert_close(run(gemm(c), {"a": A}, target)[0], A @ B + np.array(c or 0, np.float32))


def test_gemm_scales(target):
    got = run(gemm([10, 20, 30], "alpha = 2.0, beta = 3.0"), {"a": A}, target)[0]
    assert got.tolist() == [[32, 64, 106], [36, 68, 126]]


@pytest.mark.parametrize(("flip_a", "flip_b"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_a_column_of_c_is_no_bias_even_when_square(flip_a, flip_b, target):
    text = f"(float[2, 2] a) => (y) {{ y = Gemm<transA = {flip_a}, transB = {flip_b}>(a, b, c) }}"
    assert_like_onnxruntime(parse(text, b=normal(2, 2), c=[[10.0], [20.0]]), {"a": A}, target=target)


def test_a_symbolic_c_may_be_one_but_never_stretches_the_product(target):
    compiled = fw.compile(parse("(float[M, 2] a, float[R, N] c) => (y) { y = Gemm(a, b, c) }", b=B), target=target)
    assert compiled(A, [[10]]).tolist() == [[11, 12, 18], [13, 14, 28]]
    with pytest.raises(fw.Error):
        compiled(A[:1], normal(2, 3))


@pytest.mark.parametrize("model", [gemm([1, 2]), gemm([[1, 2, 3], [4, 5, 6]], rows=1), gemm([1, 2, 3], opset=6)])
def test_a_c_that_does_not_fit_names_the_node(model):
    with pytest.raises(fw.Error, match="Gemm \\(node 'dense'\\)"):
        fw.load(model)


def test_gemm_of_opset_6_broadcasts_on_request():
    got = run(gemm([10, 20, 30], "broadcast = 1", opset=6), {"a": A}, "interpreter")[0]
    assert got.tolist() == [[11, 22, 38], [13, 24, 48]]


@pytest.mark.parametrize(
    ("attributes", "shape", "aligned"),
    [("axis = 1", (3, 4), (3, 4, 1)), ("axis = 1", (3, 1), (3, 1, 1)), ("axis = 0", (2,), (2, 1, 1, 1)), ("", (5,), 5)],
)
def test_broadcasting_at_an_axis_before_opset_7(attributes, shape, aligned, target):
    node = f"Sub<{', '.join(filter(None, ['broadcast = 1', attributes]))}>"
    model = parse(f"(float[2, 3, 4, 5] x) => (y) {{ y = {node}(x, b) }}", opset=6, b=normal(*shape))
    assert_close(run(model, {"x": normal(2, 3, 4, 5)}, target)[0], normal(2, 3, 4, 5) - normal(*shape).reshape(aligned))


@pytest.mark.parametrize(
    ("node", "first", "second"),
    [("Add", "2, 3", "3"), ("Add<broadcast = 1, axis = 3>", "2, 3, 4, 5", "4, 5"), ("Add<broadcast = 1>", "2, 1", "3")],
)
def test_shapes_that_do_not_broadcast_before_opset_7(node, first, second):
    with pytest.raises(fw.Error, match="Add"):
        fw.load(parse(f"(float[{first}] a, float[{second}] b) => (y) {{ y = {node}(a, b) }}", opset=6))


CASES = [
    (9, "y = Slice<starts = [1, -3], ends = [1000, -1], axes = [2, 3]>(x)"),
    (9, 'y = Pad<pads = [0, 0, 1, -1, 0, 0, 2, 1], mode = "constant", value = 2.5>(x)'),
    (9, "y = Clip<min = -0.5>(x)"),
    (11, "u = Unsqueeze<axes = [-1, 0]>(x) \n y = Squeeze<axes = [0]>(u)"),
    (11, "y, other = Split<axis = 1, split = [1, 3]>(x)"),
    (11, "y = LogSoftmax<axis = -2>(x)"),
    (11, "y = ReduceL2<axes = [0, -1], keepdims = 0>(x)"),
    (18, "first, second, y = Split<axis = 1, num_outputs = 3>(wide)"),
    (12, "y, places = MaxPool<kernel_shape = [2, 3], pads = [1, 0, 0, 2], dilations = [2, 1], storage_order = 1>(x)"),
    (12, "y, places = MaxPool<kernel_shape = [3, 2], strides = [2, 2], ceil_mode = 1>(x)"),
    (19, 'y = AveragePool<kernel_shape = [2, 3], strides = [2, 2], auto_pad = "SAME_LOWER">(x)'),
    (18, "y = LpPool<kernel_shape = [2, 2], p = 3, pads = [1, 1, 0, 0]>(x)"),
    (11, "y = GlobalLpPool<p = 1>(x)"),
    (11, 'y = Conv<auto_pad = "SAME_LOWER", strides = [2, 3], group = 2>(x, w, four)'),
    (11, "y = ConvTranspose<group = 2, strides = [2, 3], pads = [1, 0, 0, 1], output_padding = [1, 2]>(x, w, four)"),
    (11, 'y = ConvTranspose<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, w)'),
    (11, 'y = ConvTranspose<auto_pad = "SAME_LOWER", strides = [2, 2]>(x, w)'),
    (7, "y = InstanceNormalization(x, four, four)"),
    (21, "y = GroupNormalization<num_groups = 2>(x, four, four)"),
    (13, "y = Tile(x, repeats)"),
    (12, "y = Pow(x, two)"),
]


@pytest.mark.parametrize(("opset", "body"), CASES)
def test_on_symbolic_sizes(opset, body, target):
    outputs = "y, places" if "places" in body else "y"
    constants = {"w": normal(4, 2, 3, 2), "four": normal(4), "repeats": [2, 1, 1, 3], "two": 2, "wide": normal(2, 8)}
    model = parse(f"(float[N, 4, H, W] x) => ({outputs}) {{ {body} }}", opset, **constants)
    assert_like_onnxruntime(model, {"x": normal(2, 4, 5, 6)}, {"x": normal(1, 4, 4, 7)}, target=target, tolerance=1e-4)


def test_batch_norm_for_each_position_in_opset_7():
    model = parse(
        "(float[N, 2, 3] x) => (y) { y = BatchNormalization<spatial = 0>(x, s, b, m, v) }",
        opset=7,
        **{name: abs(normal(2, 3, seed=seed)) for seed, name in enumerate("sbmv")},
    )
    assert_like_onnxruntime(model, {"x": normal(4, 2, 3)})


@pytest.mark.parametrize("node", ["GatherND(x, i)", "ScatterND(x, i, u)"])
def test_an_index_out_of_range_is_not_hidden_by_its_neighbour(node, target):
    model = parse(f"(float[3, 3] x, int64[1, 2] i) => (y) {{ y = {node} }}", u=[1.0])
    with pytest.raises(fw.Error, match="out of range"):
        fw.compile(model, target=target)(normal(3, 3), np.array([[0, 4]]))


def test_casts_to_and_from_text(target):
    model = parse("(float[3] x, string[2] s) => (t, n) { t = Cast<to = 8>(x) \n n = Cast<to = 7>(s) }")
    text, numbers = fw.compile(model, target=target)([0.1, np.nan, -np.inf], np.array(["9007199254740993", "-4"]))
    assert (text.tolist(), numbers.tolist()) == (["0.1", "NaN", "-INF"], [9007199254740993, -4])
