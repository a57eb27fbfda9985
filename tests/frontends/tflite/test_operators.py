"""Each operator against TFLite Micro: integers bit for bit."""

from functools import partial

import numpy as np
import pytest
from support import assert_close, run
from tflite_models import RELU, RELU6, RELU_N1_TO_1, SAME, TANH, VALID, Builder

CASES = []
ALL, NO_INT16 = ("float32", "int8", "int16"), ("float32", "int8")


def case(name, build, dtypes=ALL, **options):
    """Compiling takes most of the time, so the CPU target gets int8, or else the case's last dtype."""
    runs = [*((dtype, "interpreter") for dtype in dtypes), ("int8" if "int8" in dtypes else dtypes[-1], "cpu")]
    CASES.extend(pytest.param(partial(build, **options), *each, id="-".join((name, *each))) for each in runs)


def conv(b, size, channels=3, groups=1, bias=True, bias_dtype=None, **options):
    x, weights = b.input(2, 9, 8, channels), b.weights(6, 3, 2, channels // groups, axis=0, reach=channels**-0.5)
    bias = [b.bias(6, x, weights, bias_dtype)] if bias else []
    b.add("CONV_2D", [x, weights, *bias], b.tensor([2, *size, 6], reach=8), "Conv2D", **options)


def depthwise(b, multiplier):
    x, weights = b.input(1, 9, 8, 3), b.weights(1, 3, 3, 3 * multiplier, axis=3)
    operands, y = [x, weights, b.bias(3 * multiplier, x, weights)], b.tensor([1, 5, 8, 3 * multiplier])
    b.add("DEPTHWISE_CONV_2D", operands, y, "DepthwiseConv2D", strideH=2, strideW=1, depthMultiplier=multiplier)


def transpose_conv(b, size, padding):
    x, weights = b.input(1, 4, 5, 3), b.weights(2, 3, 3, 3, axis=0)
    operands = [b.integers([1, *size, 2]), weights, x, b.bias(2, x, weights)]
    b.add("TRANSPOSE_CONV", operands, b.tensor([1, *size, 2]), "TransposeConv", padding=padding, strideH=2, strideW=2)


def dense(b, shape, width=20, axis=None, bias=True, bias_dtype=None, **options):
    x, weights = b.input(40, 5, width), b.weights(33, width, axis=axis, reach=width**-0.5)
    operands = [x, weights, b.bias(33, x, weights, bias_dtype) if bias else None]
    b.add("FULLY_CONNECTED", operands, b.tensor(shape), "FullyConnected", **options)


def batch_matmul(b):
    b.add("BATCH_MATMUL", [b.input(2, 5, 7), b.input(2, 6, 7)], b.tensor([2, 5, 6], reach=30), "BatchMatMul", adjY=True)


def pool(b, kind, size, **options):
    x = b.input(2, 9, 8, 5)
    b.add(kind, [x], b.tensor([2, *size, 5], like=x), "Pool2D", filterHeight=3, filterWidth=2, **options)


def binary(b, kind, table=None, other=(3, 20, 9), reach=6, shared=False, dtype=None, **options):
    x = b.input(3, 20, 9)
    like = x if shared else None
    b.add(
        kind,
        [x, b.input(*other, reach=2, like=like)],
        b.tensor(x.shape, dtype, reach=reach, like=like),
        table,
        **options,
    )


def unary(b, kind, table=None, source=None, result=None, shared=False, **options):
    x = b.input(40, 100, **source or {})
    b.add(kind, [x], b.tensor(x.shape, like=x if shared else None, **result or {}), table, **options)


def squashing(b, kind, table=None, source=None, **options):
    lopsided = b.dtype == np.int8 and kind != "TANH"
    result = {"scale": 2.0 ** (1 - 8 * b.dtype.itemsize - lopsided), "zero": -128 * lopsided}
    unary(b, kind, table, source, result, **options)


def prelu(b):
    x = b.input(1, 6, 7, 8)
    b.add("PRELU", [x, b.weights(1, 1, 8)], b.tensor(x.shape))


def reduce(b, kind, axes, shape, reach=2):
    x = b.input(2, 5, 7, 16)
    y = b.tensor(shape, reach=reach, like=x if kind == "REDUCE_MAX" else None)
    b.add(kind, [x, b.integers(axes)], y, "Reducer", keepDims=len(shape) == 4)


def move(b, kind, parameters, shape, table=None, **options):
    x = b.input(2, 4, 6, 8)
    b.add(kind, [x, *map(b.integers, parameters)], b.tensor(shape, like=x), table, **options)


def join(b, kind, table, shape):
    x = b.input(2, 3, 4)
    count = {"valuesCount": 2} if kind == "PACK" else {}
    b.add(kind, [x, b.input(2, 3, 4, like=x)], b.tensor(shape, like=x), table, axis=-2, **count)


def part(b, kind):
    x = b.input(2, 6, 3)
    operands, table, shapes, options = {
        "SPLIT": ([b.integers(1), x], "Split", [(2, 3, 3)] * 2, {"numSplits": 2}),
        "SPLIT_V": ([x, b.integers([2, -1]), b.integers(1)], "SplitV", [(2, 2, 3), (2, 4, 3)], {"numSplits": 2}),
        "UNPACK": ([x], "Unpack", [(2, 6)] * 3, {"num": 3, "axis": 2}),
    }[kind]
    b.add(kind, operands, [b.tensor(shape, like=x) for shape in shapes], table, **options)


def arg_max(b):
    b.add("ARG_MAX", [b.input(9, 300), b.integers([1])], b.tensor([9], np.int32), "ArgMax", outputType=2)


def lstm(b, time_major=False, cell_scale=2.0**-12, clip=0.0):
    x = b.input(*((6, 2, 5) if time_major else (2, 6, 5)), reach=2)
    weights = [b.weights(7, width, reach=0.8) for width in (5,) * 4 + (7,) * 4]
    hidden = b.tensor([2, 7], reach=1, state=True)
    memory = b.tensor([2, 7], np.int16 if b.quantised else None, scale=cell_scale, state=True)
    biases = [b.bias(7, x, item) for item in weights[:4]]
    operands = [x, *weights, *[None] * 3, *biases, None, None, hidden, memory, *[None] * 4]
    options = {"fusedActivationFunction": TANH, "cellClip": clip, "timeMajor": time_major}
    y = b.tensor([*x.shape[:2], 7], like=hidden)
    b.add("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, y, "UnidirectionalSequenceLSTM", **options)


ONE, TWO = {"strideH": 1, "strideW": 1}, {"strideH": 2, "strideW": 2}
case("conv-same", conv, size=(5, 4), padding=SAME, fusedActivationFunction=RELU6, **TWO)
case("conv-dilated", conv, size=(5, 7), padding=VALID, dilationHFactor=2, fusedActivationFunction=RELU_N1_TO_1, **ONE)
case("conv-grouped", conv, size=(9, 8), channels=4, groups=2, **ONE)
case("conv-no-bias", conv, size=(9, 8), bias=False, **ONE)
case("conv-deep", conv, ["int16"], size=(9, 8), channels=200, **ONE)
case("conv-narrow-bias", conv, ["int16"], size=(9, 8), bias_dtype=np.int32, **ONE)
case("depthwise", depthwise, multiplier=1)
case("depthwise-multiplied", depthwise, multiplier=2)
case("transpose-conv-same", transpose_conv, size=(8, 10), padding=SAME)
case("transpose-conv-valid", transpose_conv, size=(9, 11), padding=VALID)
case("dense", dense, shape=(200, 33), fusedActivationFunction=RELU)
case("dense-per-channel", dense, shape=(40, 5, 33), axis=0, keepNumDims=True)
case("dense-no-bias", dense, shape=(200, 33), bias=False)
case("dense-wide", dense, ["int16"], shape=(200, 33), width=900)
case("dense-narrow-bias", dense, ["int16"], shape=(200, 33), bias_dtype=np.int32)
case("batch-matmul", batch_matmul)
for kind in ("MAX_POOL_2D", "AVERAGE_POOL_2D"):
    case(f"{kind}-same", pool, kind=kind, size=(5, 4), padding=SAME, **TWO)
    case(f"{kind}-valid", pool, kind=kind, size=(7, 7), padding=VALID, fusedActivationFunction=RELU, **ONE)
case("L2_POOL_2D", pool, ["float32"], kind="L2_POOL_2D", size=(5, 4), **TWO)
for kind in ("ADD", "SUB", "MUL"):
    case(kind, binary, kind=kind, table=kind.title())
    case(f"{kind}-broadcast", binary, kind=kind, table=kind.title(), other=[9], fusedActivationFunction=RELU)
case("SQUARED_DIFFERENCE", binary, kind="SQUARED_DIFFERENCE", reach=30)
case("MAXIMUM", binary, kind="MAXIMUM", shared=True)
case("MINIMUM", binary, kind="MINIMUM", shared=True)
case("GREATER", binary, NO_INT16, kind="GREATER", dtype=np.bool_)
case("DIV", binary, ["float32"], kind="DIV", table="Div")
for kind in ("FLOOR_DIV", "FLOOR_MOD"):
    case(kind, binary, ["float32"], kind=kind)
case("RELU", unary, kind="RELU", result={"reach": 3})
case("RELU6", unary, kind="RELU6", source={"reach": 9}, shared=True)
case("LEAKY_RELU", unary, kind="LEAKY_RELU", table="LeakyRelu", alpha=0.2)
case("PRELU", prelu, NO_INT16)
case("ABS", unary, kind="ABS")
case("RSQRT", unary, ["int8"], kind="RSQRT", source={"zero": -128}, result={"zero": -128, "reach": 1})
case("ELU", unary, NO_INT16, kind="ELU")
for kind in ("EXP", "NEG", "SIN", "COS", "SQUARE", "FLOOR", "CEIL", "ROUND", "LOG_SOFTMAX"):
    case(kind, unary, ["float32"], kind=kind)
case("L2_NORMALIZATION", squashing, ["float32"], kind="L2_NORMALIZATION", table="L2Norm")
for reach in (1, 20):
    case(f"HARD_SWISH-{reach}", unary, NO_INT16, kind="HARD_SWISH", source={"reach": reach}, result={"reach": reach})
    case(f"SOFTMAX-{reach}", squashing, kind="SOFTMAX", table="Softmax", source={"reach": reach}, beta=1.5)
for kind in ("LOGISTIC", "TANH"):
    case(kind, squashing, kind=kind, source={"reach": 20})
    case(f"{kind}-fine", squashing, ["int8", "int16"], kind=kind, source={"scale": 2.0**-12})
case(
    "SOFTMAX-widening",
    unary,
    ["int8"],
    kind="SOFTMAX",
    table="Softmax",
    beta=1.0,
    result={"dtype": np.int16, "scale": 2.0**-16, "zero": -32768},
)
case("QUANTIZE", unary, ["int8", "int16"], kind="QUANTIZE", source={"dtype": np.float32})
case("QUANTIZE-to-int8", unary, ["int8", "int16"], kind="QUANTIZE", result={"dtype": np.int8, "scale": 0.021})
case("QUANTIZE-to-int16", unary, ["int8", "int16"], kind="QUANTIZE", result={"dtype": np.int16, "scale": 1e-4})
case("DEQUANTIZE", unary, ["int8", "int16"], kind="DEQUANTIZE", result={"dtype": np.float32})
case("MEAN-space", reduce, kind="MEAN", axes=[1, 2], shape=(2, 1, 1, 16))
case("MEAN-last", reduce, kind="MEAN", axes=[-1], shape=(2, 5, 7))
case("SUM", reduce, kind="SUM", axes=[1], shape=(2, 7, 16), reach=12)
case("REDUCE_MAX", reduce, NO_INT16, kind="REDUCE_MAX", axes=[2], shape=(2, 5, 16))
case("ARG_MAX", arg_max, NO_INT16)
case("CONCATENATION", join, kind="CONCATENATION", table="Concatenation", shape=(2, 6, 4))
case("PACK", join, kind="PACK", table="Pack", shape=(2, 3, 2, 4))
for kind in ("SPLIT", "SPLIT_V", "UNPACK"):
    case(kind, part, kind=kind)
MASKS = {"shrinkAxisMask": 1, "beginMask": 8}
MARGINS = [[0, 0], [1, 2], [3, 0], [0, 1]]
for kind, parameters, shape, dtypes, table, options in [
    ("RESHAPE", [[-1, 16]], (24, 16), ALL, None, {}),
    ("EXPAND_DIMS", [[1]], (2, 1, 4, 6, 8), NO_INT16, None, {}),
    ("TRANSPOSE", [[2, 0, 3, 1]], (6, 2, 8, 4), ALL, None, {}),
    ("PAD", [MARGINS], (2, 7, 9, 9), ALL, None, {}),
    ("MIRROR_PAD", [MARGINS], (2, 7, 9, 9), NO_INT16, "MirrorPad", {"mode": 0}),
    ("MIRROR_PAD", [MARGINS], (2, 7, 9, 9), ["int8"], "MirrorPad", {"mode": 1}),
    ("SLICE", [[0, 1, 2, 3], [1, -1, 2, 4]], (1, 3, 2, 4), ALL, None, {}),
    ("STRIDED_SLICE", [[1, -1, 1, 5], [2, 0, 99, -2], [1, -2, 2, 1]], (2, 3, 6), ALL, "StridedSlice", MASKS),
    ("GATHER", [[3, 0, 3]], (2, 4, 3, 8), NO_INT16, "Gather", {"axis": 2}),
    ("DEPTH_TO_SPACE", [], (2, 8, 12, 2), NO_INT16, "DepthToSpace", {"blockSize": 2}),
    ("SPACE_TO_DEPTH", [], (2, 2, 3, 32), NO_INT16, "SpaceToDepth", {"blockSize": 2}),
    ("SPACE_TO_BATCH_ND", [[2, 3], [[0, 0], [0, 0]]], (12, 2, 2, 8), NO_INT16, None, {}),
    ("BATCH_TO_SPACE_ND", [[2, 1], [[1, 0], [0, 2]]], (1, 7, 4, 8), NO_INT16, None, {}),
]:  # fmt: skip
    case(kind, move, dtypes, kind=kind, parameters=parameters, shape=shape, table=table, **options)
for options in ({}, {"alignCorners": True}, {"halfPixelCenters": True}):
    resize = partial(move, parameters=[[11, 4]], shape=(2, 11, 4, 8), **options)
    case(f"bilinear-{''.join(options)}", resize, NO_INT16, kind="RESIZE_BILINEAR", table="ResizeBilinear")
    case(f"nearest-{''.join(options)}", resize, kind="RESIZE_NEAREST_NEIGHBOR", table="ResizeNearestNeighbor")
case("lstm", lstm)
case("lstm-clipped", lstm, time_major=True, cell_scale=2.0**-14, clip=0.7)
case("lstm-coarse", lstm, ["int8"], cell_scale=2.0**-11)


@pytest.mark.parametrize(("build", "dtype", "target"), CASES)
def test_operator_equals_tflite_micro(build, dtype, target, tmp_path):
    builder = Builder(dtype)
    build(builder)
    feed = builder.feed()
    for got, want in zip(run(builder.save(tmp_path), feed, target), builder.run_micro(feed), strict=True):
        assert np.unique(want).size > 1
        assert_close(got, want)
