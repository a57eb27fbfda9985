"""Every op in every opset: the saved model is valid, and ONNX Runtime agrees with the interpreter."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from support import assert_close, normal, run, run_onnxruntime

import fusewright as fw
from fusewright import ops
from fusewright.frontends.onnx_export import to_proto
from fusewright.frontends.onnx_export.schemas import NEWEST_OPSET
from fusewright.ir import dimensions
from fusewright.ops.packed import dynamic_quantize
from fusewright.ops.resize import resize

RUNTIME_OPSETS = range(7, 27)
SAMPLED_OPSETS = (6, 7, 9, 10, 11, 13, 14, 18, 21, 24, NEWEST_OPSET)
SPECIAL = np.array([[0, 1e-9, -1e-9, 0.5, 1.5, 2.5], [-0.5, -2.5, 30, np.inf, -np.inf, np.nan]], np.float32)
X, IMAGE = normal(3, 4, 5), normal(2, 4, 7, 6)
FILTERS, BIAS = normal(6, 2, 3, 2), normal(6)
POOL = {"window": (3, 2), "strides": 2}
CASES = {}


def integers(*shape, dtype=np.int32, low=-9, high=9):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def case(name, build, *arrays, since=6, fixed=()):
    """`since` is the first opset that can hold it. Axes other than `fixed` are also tried as symbols."""
    CASES[name] = (build, arrays, since, fixed)


def same_padding(x, window, step):
    spans = zip(x.shape[2:], window, strict=True)
    totals = [dimensions.maximum((dimensions.ceil_divide(n, step) - 1) * step + k - n, 0) for n, k in spans]
    return {"strides": step, "low": [n // 2 for n in totals], "high": [n - n // 2 for n in totals]}


def top(x, count, **order):
    indices = ops.slice_axis(ops.argsort(x, axis=1, **order), 1, 0, count)
    return ops.gather_elements(x, indices, axis=1), indices


for op in (ops.negative, ops.absolute, ops.floor, ops.ceil, ops.round, ops.is_nan, ops.expm1, ops.relu):
    case(op.__name__ if op is ops.is_nan else op.name, op, SPECIAL)
for op in (ops.exp, ops.tanh, ops.sigmoid, ops.elu, ops.hard_sigmoid, ops.hard_swish, ops.silu, ops.softplus):
    case(op.name, op, X)
for op in (ops.add, ops.subtract, ops.multiply, ops.divide, ops.maximum, ops.minimum, ops.less, ops.less_equal):
    case(op.name, op, X, normal(4, 1))
    case(f"{op.name} both stretch", op, normal(3, 1, 5), normal(4, 1))
    case(f"{op.name} int8", op, integers(3, 4, dtype=np.int8), integers(4, dtype=np.int8, low=1))
case("log1p", lambda x: ops.log1p(ops.absolute(x)), SPECIAL)
case("equal", lambda x: ops.equal(x, ops.floor(x)), SPECIAL)
case("where", lambda x: ops.where(x < 1, x, 7), SPECIAL)
case("where bool", lambda x: ops.where(x < 0, x < -1, x < 1), X)
case("remainders", lambda x, y: [ops.remainder(x, y), ops.modulo(x, y)], X, normal(5), since=10)
case("integer remainders", lambda x: [ops.remainder(x, -4), ops.modulo(x, -4)], integers(9), since=10)
case("logic", lambda x: ((x < 0) ^ (x < 1)) | ~(x < 2) & (x > 0), X)
case("bits", lambda x: [x & 6, x | 5, x ^ 3], integers(8), since=18)
case("low bits", lambda x: [x & 7, ~x], integers(8), since=10)
for op in (ops.shift_left, ops.shift_right):
    case(op.name, op, integers(8, dtype=np.int64) * 2**58, integers(8, dtype=np.int64, low=0), since=11)
    case(f"{op.name} by a constant", lambda x, op=op: op(x, 2), integers(8, dtype=np.int64) * (2**58 + 1), since=10)
case("cast saturates", lambda x: [ops.cast(x * 300, dtype=np.int8), ops.cast(x * 300, dtype=np.uint8)], X)
case("bitcast", lambda x: ops.bitcast(x, dtype=np.int32), X, since=26)
case("bfloat16", lambda x: ops.cast(ops.cast(x, dtype=ml_dtypes.bfloat16), dtype=np.float32), X, since=13)
case("clip", lambda x: [ops.clip(x, -1, 2), ops.clip(x, 2, 1), ops.clip(x, 0), ops.clip(x, None, 1)], SPECIAL)
case("leaky_relu", lambda x: [ops.leaky_relu(x, 0.25), ops.leaky_relu(x, normal(4, 1))], X, fixed=[1])
case("gelu", lambda x: [ops.gelu(x), ops.gelu(x, approximate=True)], X, since=9)
case("dense", lambda x: [x @ normal(4, 2) + normal(2), x @ normal(2, 4).T], normal(3, 4), fixed=[1])
case("addend widens", lambda x: x @ normal(4, 1) + normal(5), normal(3, 4), fixed=[1])
case("reshapes", lambda x: [ops.reshape(x, shape=s) for s in ([-1], [x.shape[0], -1], [x.shape[2], -1, 1])], X)
case("squeezes", lambda x: ops.squeeze(ops.exp(ops.unsqueeze(x, 0)), 0), X)
case("empty reshape", lambda x: ops.reshape(x, shape=[3, 0, 2]), normal(0, 5), fixed=[0])
case("empty broadcast", lambda x: ops.broadcast_to(x, shape=[x.shape[0], 0]), normal(3, 1))
case("broadcast", lambda x: ops.broadcast_to(ops.unsqueeze(x, 1), shape=[2, x.shape[0], 3, *x.shape[1:]]), X)
case("concatenate", lambda x: ops.concatenate(x, ops.transpose(x, permutation=(0, 1, 2)) * 2, axis=1), X)
case("slices", lambda x: [ops.slice_axis(x, 2, 1, x.shape[2] - 1), ops.slice_axis(x, 1, 1, x.shape[1], 2)], X)
case("last", lambda x: ops.squeeze(ops.slice_axis(x, 1, x.shape[1] - 1, x.shape[1]), 1), X)
case("split", lambda x: [ops.slice_axis(x, 2, 0, 2), ops.slice_axis(x, 2, 2, 5)], X, fixed=[2])
case("flip", lambda x: ops.flip(x, [0, 2]), X)
case("backwards", lambda x: ops.slice(x, starts=[x.size - 2], sizes=[x.size // 2], steps=[-2]), normal(8))
for mode in ("constant", "edge", "reflect", "wrap"):
    first = 10 if mode == "wrap" else 6
    case(f"pad {mode}", lambda x, mode=mode: ops.pad(x, low=(0, 1, 2), high=(0, 2, 0), mode=mode), X, since=first)
case("pad by a size", lambda x: ops.pad(x, 3.5, low=(0, x.shape[0], 0), high=(1, 0, 0)), X)
case("pad far", lambda x: ops.pad(x, low=[7], high=[9], mode="reflect"), normal(3), since=10, fixed=[0])
case("sizes", lambda x: ops.dimensions(values=(x.size, 3 - x.shape[0] * 2, x.shape[1] // 3, 7), shape=(2, 2)), X)
case("iota", lambda x: [ops.iota(size=x.shape[1]), ops.iota(size=1300)], X)
case("gather", lambda x, i: ops.gather(x, i, axis=1), X, integers(2, 3, dtype=np.int8, low=-4, high=4))
case("gather_elements", lambda x, i: ops.gather_elements(x, i, axis=1), X, integers(2, 6, 5, low=-4, high=4))
case("scatter", lambda x, u: ops.scatter(x, np.array([2, 0]), u), X, normal(2, 4, 5), since=9, fixed=[0])
case("scatter add", lambda x: ops.scatter(x, np.array([1, 1, 0]), x, reduction="add"), X, since=16, fixed=[0])
case("largest", lambda x: top(x, 2, descending=True), X)
case("smallest", lambda x: top(x, 2), X)
case("true positions", lambda x: ops.exp(ops.gather(x, ops.indexing.true_positions(x > 0))), normal(9), since=9)
case("packed positions", lambda x: ops.packed_positions(x > 0), normal(9), since=9)
for op in (ops.reduce_sum, ops.reduce_product, ops.reduce_max, ops.reduce_min, ops.reduce_mean):
    case(op.name, lambda x, op=op: [op(x), op(x, axes=(2, 3), keepdims=True), op(x, axes=())], IMAGE)
case("any", lambda x: ops.reduce_max(x > 1, axes=1), X)
case("arg", lambda x: [ops.argmax(x, axis=1, last=True), ops.argmin(x, axis=0, keepdims=True)], integers(4, 30))
case("cumulative", lambda x: [ops.cumulative(x, axis=2, combiner=c) for c in ("add", "multiply")], X, fixed=[2])
case("softmax", lambda x: [ops.softmax(x, axis=1), ops.log_softmax(x)], X)
case("layer_norm", lambda x: [ops.layer_norm(x, normal(5), normal(5)), ops.layer_norm(x, axes=1)], X, fixed=[2])
case("norm whose scale stretches", lambda x: ops.layer_norm(x, normal(4, 1), normal(5)), X, fixed=[1, 2])
case("instance norm", lambda x: ops.layer_norm(x, normal(4, 1, 1), axes=(2, 3)), IMAGE, fixed=[1])
case("rms_norm", lambda x: ops.rms_norm(x, normal(4, 5), axes=(1, 2)), X, fixed=[1, 2])
case("batch_norm", lambda x: ops.batch_norm(x, *normal(3, 4), np.exp(normal(4))), X, fixed=[1])
case("attention", lambda x: ops.attention(x, x * 2, x + 1, scale=0.3, causal=0), IMAGE)
case(
    "masked attention",
    lambda x, mask: ops.attention(x, x, x, mask, scale=0.5, zero_masked_rows=True),
    IMAGE,
    np.where(np.arange(14).reshape(2, 1, 1, 7) > 3, -np.inf, 0).astype(np.float32),
)
for fill in (-np.inf, -3.0):
    options = {"scale": 0.5, "fill": fill, "zero_masked_rows": True}
    case(f"mask filled by {fill}", lambda x, m, o=options: ops.attention(x, x, x, m, **o), IMAGE, normal(7, 1) > 0)
case("relu after a pool", lambda x: ops.relu(ops.max_pool(ops.conv(x, FILTERS, groups=2), **POOL)), IMAGE, fixed=[1])
case("conv", lambda x: ops.conv(x, FILTERS, BIAS, groups=2, low=(1, 0), high=2, dilations=(1, 2)), IMAGE, fixed=[1])
case("same conv", lambda x: ops.conv(x, FILTERS, groups=2, **same_padding(x, (3, 2), 2)), IMAGE, fixed=[1])
case("conv padded by a size", lambda x: ops.conv(x, FILTERS, groups=2, low=x.shape[0]), IMAGE, fixed=[1])
for low, high in ((1, -1), (-1, -3)):
    placement = {"strides": 2, "low": low, "high": high}
    case(f"transposed {low}", lambda x, p=placement: ops.conv_transpose(x, normal(4, 6, 3, 2), BIAS, **p), IMAGE)
for op in (ops.max_pool, ops.sum_pool, ops.average_pool):
    case(op.name, lambda x, op=op: op(x, **POOL, low=1, high=(1, 0)), IMAGE)
    case(f"{op.name} rounded up", lambda x, op=op: op(x, **POOL, low=(0, 1), high=1, ceil_mode=True), IMAGE)
    case(f"{op.name} dilated", lambda x, op=op: op(x, **POOL, dilations=2, low=2), IMAGE)
    case(f"{op.name} same", lambda x, op=op: op(x, window=(3, 2), **same_padding(x, (3, 2), 2)), IMAGE)
case(
    "counted",
    lambda x: ops.average_pool(x, window=3, strides=2, low=1, high=1, ceil_mode=True, count_padding=True),
    IMAGE,
)
case("int8 pool", lambda x: ops.max_pool(x, **POOL, low=1), integers(1, 2, 5, 5, dtype=np.int8, high=0))
for mode in ("nearest", "linear"):
    rule = {"mode": mode, "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    case(f"upsample {mode}", lambda x, r=rule: resize(x, axes=(2, 3), sizes=[n * 2 for n in x.shape[2:]], **r), IMAGE)
case("resize", lambda x: resize(x, axes=(3, 2), sizes=(9, 5), mode="cubic"), IMAGE, since=8)
case("qdq", lambda x: ops.dequantize(ops.quantize(x, 0.01, np.int8(3)), np.float32(0.01), np.int8(3)), X)
SCALES, ZEROS = np.exp(normal(4, 1)) / 50, integers(4, 1, dtype=np.uint8, low=100, high=140)
case("qdq by axis", lambda x: ops.dequantize(ops.quantize(x, SCALES, ZEROS), SCALES, ZEROS), X, fixed=[1])
case("blocks", lambda x: ops.dequantize(x, np.exp(normal(3, 1, 5))), integers(3, 4, 5, dtype=np.int8), fixed=[0, 2])
case("dynamic_quantize", dynamic_quantize, X)
CODES = integers(1, 2, 4, 4, dtype=np.uint8, low=0, high=255)
case("integer_matmul", lambda x: ops.integer_matmul(x, x, np.uint8(7), CODES[0, 0, 0]), CODES[0, 0], since=9, fixed=[1])
case("integer_conv", lambda x: ops.integer_conv(x, CODES, np.uint8(7), np.uint8(9), low=1), CODES, since=10, fixed=[1])


def graph_of(name, symbolic):
    build, arrays, _, fixed = CASES[name]
    inputs = []
    for place, array in enumerate(arrays):
        varies = [symbolic and not place and size != 1 and axis not in fixed for axis, size in enumerate(array.shape)]
        shape = [f"n{axis}" if varies[axis] else size for axis, size in enumerate(array.shape)]
        inputs.append(ops.input(f"x{place}", shape, array.dtype))
    return fw.Graph(inputs, build(*inputs)), {value.name: array for value, array in zip(inputs, arrays, strict=True)}


@pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])
@pytest.mark.parametrize("name", CASES)
def test_op_keeps_its_values(name, symbolic):
    graph, feed = graph_of(name, symbolic)
    expected = run(graph, feed, "interpreter", optimize=False)
    since = CASES[name][2]
    for opset in sorted({since, *(opset for opset in SAMPLED_OPSETS if opset > since)}):
        try:
            model = to_proto(graph, opset=opset)
        except fw.Error:
            assert symbolic and opset < 11  # Before opset 11, many sizes must be attributes.
            continue
        onnx.checker.check_model(model, full_check=True)
        assert [(item.domain, item.version) for item in model.opset_import] == [("", opset)]
        runs = run_onnxruntime(model, feed) if opset in RUNTIME_OPSETS else run(model, feed, "interpreter")
        for got, want in zip(runs, expected, strict=True):
            assert_close(got, want)
