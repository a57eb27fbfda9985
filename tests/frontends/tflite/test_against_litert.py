"""The operators that TFLite Micro lacks, against LiteRT's reference kernels, and saved as ONNX."""

from functools import partial

import numpy as np
import pytest
from c_support import on_host
from support import assert_close, run, run_onnxruntime
from tflite_models import RELU, SAME, VALID, Builder, OpResolverType, schema

import fusewright as fw

CASES = {}
INT32, INT64, BOOL = np.int32, np.int64, np.bool_


def case(name, build=None, dtype="float32", steps=0, **options):
    """Integers may be so many `steps` off."""
    if build is None:
        return case(name.__name__, name)
    CASES[name] = partial(build, **options), dtype, steps


def simple(kind, operands, outputs, table=None, name="", dtype="float32", steps=0, **options):
    """`outputs` are shapes, or pairs of a shape and a dtype."""

    def build(b):
        results = [b.tensor(*item) if isinstance(item, tuple) else b.tensor(item) for item in outputs]
        b.add(kind, operands(b), results, table, **options)

    case(kind + name, build, dtype, steps)


simple("ATAN2", lambda b: [b.given([0, 1, -1, 2, -3, 0, -0.0], "f"), b.given([0, 0, -1, 1, 2, -4, -4], "f")], [[7]])
simple("BITWISE_XOR", lambda b: [b.input(9, dtype=INT32), b.input(9, dtype=INT32)], [([9], INT32)])
simple("RIGHT_SHIFT", lambda b: [b.input(5, dtype=INT32), b.given([0, 3, 31, 40, -1])], [([5], INT32)])
simple("BITCAST", lambda b: [b.input(3, dtype=INT32)], [([3, 4], np.uint8)], name="-split")
simple("BITCAST", lambda b: [b.input(3, 2, dtype=np.int16)], [([3], INT32)], name="-joined")
simple("BROADCAST_ARGS", lambda b: [b.given([3, 1, 2]), b.given([5, 1])], [([3], INT32)])
simple("BUCKETIZE", lambda b: [b.given([-5, 0, 0.5, 1, 9], "f")], [([5], INT32)], "Bucketize", boundaries=[0.0, 1.0])
simple("CUMSUM", lambda b: [b.input(3, 5), b.integers(1)], [[3, 5]], "Cumsum")
simple("CUMSUM", lambda b: [b.input(3, 5), b.integers(0)], [[3, 5]], "Cumsum", "-back", exclusive=True, reverse=True)
simple("DILATE", lambda b: [b.input(3, 2), b.integers([2, 3]), b.floats(7)], [[5, 4]], "Dilate")
simple("DYNAMIC_UPDATE_SLICE", lambda b: [b.input(4, 5, 3), b.input(1, 2, 3), b.given([2, 9, -1])], [[4, 5, 3]])
simple("FAKE_QUANT", lambda b: [b.input(99)], [[99]], "FakeQuant", min=-1.1, max=2.0, numBits=4)
simple("GATHER", lambda b: [b.input(2, 3, 4, 2), b.given([[3, 0], [1, 1]])], [[]], "Gather", axis=2, batchDims=1)
simple("GATHER_ND", lambda b: [b.input(3, 4, 2), b.given([[[2, 1], [0, 3]]])], [[1, 2, 2]])
NORM = {"radius": 2, "bias": 1.5, "alpha": 0.2, "beta": 0.7}
simple("LOCAL_RESPONSE_NORMALIZATION", lambda b: [b.input(1, 2, 2, 9)], [[]], "LocalResponseNormalization", **NORM)
simple("MATRIX_DIAG", lambda b: [b.input(2, 3)], [[2, 3, 3]])
simple("MATRIX_SET_DIAG", lambda b: [b.input(2, 4, 3), b.input(2, 3)], [[2, 4, 3]])
simple("ONE_HOT", lambda b: [b.given([2, 0, -1]), b.integers(4), b.floats(5), b.floats(1)], [[]], "OneHot", axis=0)
simple("RANGE", lambda b: [b.given(9), b.given(-3), b.given(-4)], [([], INT32)])
simple("RANGE", lambda b: [b.given(0, "f"), b.floats(0.3), b.floats(0.1)], [[]], name="-floats")
simple("RANK", lambda b: [b.input(2, 3)], [([], INT32)])
SUMS = {"table": "ReduceWindow", "reduceFunction": 1}
WINDOW = [[2, 3], [1, 2], [2, 1]]
simple(
    "REDUCE_WINDOW",
    lambda b: [b.input(5, 7), b.floats(1), *(b.tensor([2], INT64, data=x) for x in WINDOW)],
    [[]],
    **SUMS,
)
simple("REVERSE_SEQUENCE", lambda b: [b.input(4, 2, 3), b.given([4, 0, 2])], [[]], "ReverseSequence", batchDim=2)
simple("SCATTER_ND", lambda b: [b.given([[1, 2], [0, 0], [1, 2]]), b.input(3, 2), b.integers([2, 3, 2])], [[]])
simple("SEGMENT_SUM", lambda b: [b.input(4, 2), b.given([0, 0, 1, 2])], [[]])
SPARSE = {"table": "SparseToDense", "validateIndices": True}
simple("SPARSE_TO_DENSE", lambda b: [b.given([1, 3]), b.integers([5]), b.input(2), b.floats(7)], [[]], **SPARSE)
SLICED = {"table": "StridedSlice", "offset": True}
simple("STRIDED_SLICE", lambda b: [b.input(9, 9), *map(b.integers, ([-5, 2], [3, 4], [1, 2]))], [[]], **SLICED)
simple("SLICE", lambda b: [b.input(5, 6), b.given([1, 2]), b.given([2, -1])], [[]])
simple("TOPK_V2", lambda b: [b.input(3, 9), b.integers(4)], [[], ([], INT32)])
simple("UNIQUE", lambda b: [b.given([4, 1, 4, 2, 1], "f")], [[], ([], INT64)], "Unique", idxOutType=4)
simple("WHERE", lambda b: [b.given([[0, 1, 1], [1, 0, 0]], BOOL)], [([], INT64)])
for how in ("SUM", "PROD", "MAX", "MIN"):
    simple(f"UNSORTED_SEGMENT_{how}", lambda b: [b.input(5, 2), b.given([3, 0, -1, 3, 1]), b.integers(4)], [[]])
VOLUME = {"table": "Conv3D", "strideD": 2, "strideH": 1, "strideW": 2, "fusedActivationFunction": RELU}
simple(
    "CONV_3D",
    lambda b: [b.input(1, 5, 6, 4, 2), b.weights(2, 3, 2, 2, 3), b.weights(3)],
    [[]],
    dilationHFactor=2,
    **VOLUME,
)
simple(
    "CONV_3D_TRANSPOSE",
    lambda b: [b.integers([1, 6, 4, 7, 3]), b.weights(3, 2, 3, 3, 2), b.input(1, 3, 4, 4, 2), b.weights(3)],
    [[]],
    **VOLUME,
)
simple(
    "DIV", lambda b: [b.input(99), b.tensor([1], scale=0.02, zero=0, data=[70])], [[99]], "Div", dtype="int8", steps=1
)
simple("EXP", lambda b: [b.input(99, reach=1)], [[99]], dtype="int16", steps=2)


def quantised(b, kind, table=None, scale=None, zero=None, **options):
    b.add(kind, [b.input(20, 50, reach=9)], b.tensor([20, 50], scale=scale, zero=zero, reach=5), table, **options)


for kind in ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1"):
    case(f"{kind}-rescaled", quantised, "int8", kind=kind)
case("TANH-rescaled", quantised, "int8", kind="TANH", scale=0.01, zero=9)
case("L2_NORMALIZATION", quantised, "int8", 1, kind="L2_NORMALIZATION", table="L2Norm", scale=1 / 128, zero=0)
case("LOG_SOFTMAX", quantised, "int8", 1, kind="LOG_SOFTMAX", scale=1 / 16, zero=127)


def transpose_conv(b, window, strides, padding, size):
    x, weights = b.input(2, 4, 5, 3), b.weights(2, *window, 3, axis=0)
    operands, options = [b.integers([2, *size, 2]), weights, x, b.bias(2, x, weights)], {"padding": padding}
    b.add("TRANSPOSE_CONV", operands, b.tensor([]), "TransposeConv", strideH=strides[0], strideW=strides[1], **options)


for dtype in ("int8", "int16"):
    case(f"transposed-{dtype}", transpose_conv, dtype, 1, window=(3, 4), strides=(2, 3), padding=SAME, size=(7, 15))
case("transposed-with-gaps", transpose_conv, "int8", 1, window=(1, 2), strides=(2, 3), padding=VALID, size=(8, 14))


@case
def concatenation_of_other_scales(b):
    parts = [b.input(2, 50, dtype=np.uint8) for _ in range(2)] + [b.tensor([4, 50], np.uint8)]
    for part, scale, zero in zip(parts, (0.011, 0.047, 0.029), (3, 200, 128), strict=True):
        b.entry(part).quantization = schema.QuantizationParametersT(scale=[scale], zeroPoint=[zero])
    b.add("CONCATENATION", parts[:2], parts[2], "Concatenation")


@case
def spectrum(b):
    x = b.add("RFFT2D", [b.input(2, 3, 10), b.integers([4, 8])], b.tensor([2, 4, 5], np.complex64))
    x = b.add(
        "RESHAPE", [b.add("MUL", [x, x], b.tensor(x.shape, x.dtype), "Mul"), b.integers([8, 5])], b.tensor([], x.dtype)
    )
    results = [b.add(kind, [x], b.tensor([8, 5])) for kind in ("REAL", "IMAG", "COMPLEX_ABS")]
    b.graph.outputs = [result.index for result in results]


def boxes(b, sigma):
    corners = b.given(b.random.uniform(0, 1, (30, 4)), "f")
    operands = [corners, b.given(b.random.uniform(0, 1, 30), "f"), b.integers(25), b.floats(0.3), b.floats(0.2)]
    indices, count = b.tensor([25], INT32), b.tensor([], INT32)
    if sigma is None:
        b.add("NON_MAX_SUPPRESSION_V4", operands, [indices, count])
    else:
        b.add("NON_MAX_SUPPRESSION_V5", [*operands, b.floats(sigma)], [indices, b.tensor([25]), count])


for sigma in (None, 0, 0.2):
    case(f"suppression-{sigma}", boxes, sigma=sigma)


def detector(b, **options):
    anchors = b.floats(b.random.uniform(0.3, 0.6, (40, 4)))
    options |= {"num_classes": 3, "nms_score_threshold": 1.5, "nms_iou_threshold": 0.4}
    options |= {"x_scale": 10.0, "y_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    outputs = [b.tensor([]) for _ in range(4)]
    b.add("TFLite_Detection_PostProcess", [b.input(1, 40, 6), b.input(1, 40, 4), anchors], outputs, **options)


case("detector-fast", detector, max_detections=5, max_classes_per_detection=2)
REGULAR = {"max_classes_per_detection": 1, "use_regular_nms": True}
case("detector-regular", detector, max_detections=12, detections_per_class=3, **REGULAR)


@case
def branch(b):
    def side(kind):
        return b.subgraph(lambda s: [s.add(kind, [s.input(3), s.input(3)], s.tensor([3]), kind.title())])

    x, sides = b.input(3), {"thenSubgraphIndex": side("ADD"), "elseSubgraphIndex": side("MUL")}
    y = b.add("IF", [b.given([True], BOOL), x, x], b.tensor([3]), "If", **sides)
    b.add("IF", [b.given([False], BOOL), x, y], b.tensor([3]), "If", **sides)


def loop(b, grows):
    """Each round multiplies by a matrix that the loop only passes on, and may append the result."""

    def parameters(s):
        return s.input(dtype=INT32), s.input(1, 4), s.input(4, 4)

    def body(s):
        count, x, matrix = parameters(s)
        y = s.add("FULLY_CONNECTED", [x, matrix, None], s.tensor([1, 4]), "FullyConnected")
        y = s.add("CONCATENATION", [x, y], s.tensor([2, 4]), "Concatenation") if grows else y
        return [s.add("ADD", [count, s.integers(1)], s.tensor([], INT32), "Add"), y, matrix]

    test = b.subgraph(lambda s: [s.add("LESS", [parameters(s)[0], s.integers(3)], s.tensor([], BOOL))])
    operands, outputs = (
        [b.given(0), b.input(1, 4), b.weights(4, 4)],
        [b.tensor([], INT32), b.tensor([1, 4]), b.tensor([4, 4])],
    )
    b.add("WHILE", operands, outputs, "While", condSubgraphIndex=test, bodySubgraphIndex=b.subgraph(body))
    b.graph.outputs = b.graph.outputs[:2]


case("loop", loop, grows=False)
case("loop-that-grows", loop, grows=True)


@case
def loop_that_collects(b):
    """As the converter writes a Keras layer with `return_sequences`: each round sets one row of a list."""

    def body(s):
        count, rows = s.input(dtype=INT32), s.input(3, 2)
        following = s.add("ADD", [count, s.integers(1)], s.tensor([], INT32), "Add")
        size, start = (
            s.add("PACK", [first, s.integers(other)], s.tensor([2], INT32), "Pack", valuesCount=2)
            for first, other in ((count, -1), (following, 0))
        )
        before = s.add("SLICE", [rows, s.integers([0, 0]), size], s.tensor([1, 2]))
        after = s.add("SLICE", [rows, start, s.integers([-1, -1])], s.tensor([1, 2]))
        s.entry(before).shapeSignature = s.entry(after).shapeSignature = [-1, 2]
        row = s.add("SUM", [rows, s.integers(0)], s.tensor([1, 2]), "Reducer", keepDims=True)
        return [following, s.add("CONCATENATION", [before, row, after], s.tensor([3, 2]), "Concatenation")]

    def test(s):
        count, _ = s.input(dtype=INT32), s.input(3, 2)
        return [s.add("LESS", [count, s.integers(3)], s.tensor([], BOOL))]

    indices = {"condSubgraphIndex": b.subgraph(test), "bodySubgraphIndex": b.subgraph(body)}
    b.add("WHILE", [b.integers(0), b.input(3, 2)], [b.tensor([], INT32), b.tensor([3, 2])], "While", **indices)


@case
def composite(b):
    inner = b.subgraph(lambda s: [s.add("TANH", [s.input(5)], s.tensor([5]))])
    options = {"name": "mine.tanh", "version": 1, "compositeAttributes": [0, 0, 1, 0, 0, 36, 1]}
    b.add(
        "STABLEHLO_COMPOSITE",
        [b.input(5)],
        b.tensor([5]),
        "StableHLOComposite",
        decompositionSubgraphIndex=inner,
        **options,
    )


@case
def sparse_blocks(b):
    """Blocks of 2 by 2, of which the rows are dense and the columns compressed."""
    stored, vector = b.tensor([4, 6], data=np.arange(1, 13)), schema.SparseIndexVector
    dense = schema.DimensionMetadataT(denseSize=2)
    segments, indices = schema.Uint8VectorT([0, 1, 3]), schema.Int32VectorT([1, 0, 2])
    columns = schema.DimensionMetadataT(1, 0, vector.Uint8Vector, segments, vector.Int32Vector, indices)
    b.entry(stored).sparsity = schema.SparsityParametersT([0, 1, 2, 3], [0, 1], [dense, columns, dense, dense])
    b.add("ADD", [b.add("DENSIFY", [stored], b.tensor([4, 6])), b.input(4, 6)], b.tensor([4, 6]), "Add")


def four_bits(b):
    x, codes = b.input(3, 10), b.random.integers(0, 256, 25, np.uint8)
    weights = b.tensor([5, 10], np.int8, scale=0.05, zero=0, data=codes.view(np.int8))
    b.entry(weights).type = schema.TensorType.INT4
    b.add("FULLY_CONNECTED", [x, weights, b.bias(5, x, weights)], b.tensor([3, 5]), "FullyConnected")


case("four-bits", four_bits, "int8", 1)
COMPILED = ("DYNAMIC_UPDATE_SLICE", "SCATTER_ND", "spectrum", "detector-regular", "loop-that-grows", "transposed-int8")


def check(outputs, expected, steps):
    for got, want in zip(outputs, expected, strict=True):
        if steps:
            assert (got.shape, got.dtype) == (want.shape, want.dtype) and np.abs(got - want.astype(int)).max() <= steps
        else:
            assert_close(got, want)


@pytest.mark.parametrize("name", CASES)
def test_operator_equals_litert(name, tmp_path):
    build, dtype, steps = CASES[name]
    build(builder := Builder(dtype))
    feed, graph = builder.feed(), fw.load(builder.save(tmp_path))
    outputs = run(graph, feed, "cpu" if name in COMPILED else "interpreter")
    # This reference kernel leaves out the last element of its window, unlike TensorFlow and the usual kernel.
    usual = [OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES] * (name == "LOCAL_RESPONSE_NORMALIZATION")
    check(outputs, builder.litert(*usual)(feed), steps)
    fw.save(fw.optimize(graph), tmp_path / "saved.onnx")
    check(run_onnxruntime(tmp_path / "saved.onnx", feed), outputs, 0)


@pytest.mark.parametrize("name", ["loop_that_collects", "detector-fast", "spectrum"])
def test_results_of_fixed_size_work_in_c(name, tmp_path):
    CASES[name][0](builder := Builder("float32"))
    feed = builder.feed()
    check(on_host(builder.save(tmp_path), tmp_path).run(feed).values(), builder.litert()(feed), 0)
