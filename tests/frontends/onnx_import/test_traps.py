"""Small graphs that tempt an importer or an optimiser into a wrong answer."""

import numpy as np
import pytest
from onnx_text import assert_like_onnxruntime, parse
from support import assert_close, normal, run, run_onnxruntime

import fusewright as fw

SPECIAL = np.array([np.nan, np.inf, -np.inf, 0.0, -1.5, 2.0], np.float32)
IMAGE = {"x": normal(2, 3, 6, 7)}
NORM = {"s": normal(5), "b": normal(5, seed=1), "m": normal(5, seed=2), "v": abs(normal(5, seed=3)) + 0.1}
FILTERS = {"w": normal(5, 3, 3, 3)}


def trap(outputs, body, feed, opset=21, **constants):
    """A model whose inputs have the dtypes and shapes of `feed`, and that feed."""
    names = {"float32": "float", "float64": "double"}
    ports = [
        f"{names.get(array.dtype.name, array.dtype.name)}{list(array.shape) or ''} {name}"
        for name, array in feed.items()
    ]
    return parse(f"({', '.join(ports)}) => ({outputs}) {{ {body.replace(';', chr(10))} }}", opset, **constants), feed


TRAPS = {
    "constants that are almost neutral": trap(
        "y", "a = Mul(x, c); b = Add(a, d); e = Sub(b, x); y = Mul(e, big)", {"x": np.float32([1, 2, 4])},
        c=1 + 2**-20, d=2**-21, big=2.0**20,
    ),
    "a neutral operand that broadcasts": trap(
        "y, z", "y = Add(x, zeros); z = Mul(ones, x)", {"x": normal(3)}, zeros=[[0.0], [0.0]], ones=[[[1.0]]]
    ),
    "infinities in an attention mask": trap(
        "y", "t = Transpose<perm=[0,1,3,2]>(x); s = MatMul(x, t); a = Add(s, mask); p = Softmax(a); y = MatMul(p, x)",
        {"x": normal(1, 2, 3, 4), "mask": np.float32([[-np.inf, -np.inf, 0], [0, -np.inf, -np.inf], [-3e38] * 3])},
    ),
    "the divisor of a pool's overhang": trap(
        "y", "y = AveragePool<kernel_shape=[3,3], strides=[2,3], pads=[1,0,1,1], ceil_mode=1, count_include_pad=1>(x)",
        IMAGE,
    ),
    "odd channels into a flatten": trap("y", "c = Conv(x, w); r = Relu(c); y = Flatten(r)", IMAGE, **FILTERS),
    "weights shared by a folded convolution": trap(
        "y, z", "c = Conv(x, w); y = BatchNormalization(c, s, b, m, v); z = Conv<strides=[2,2]>(x, w)", IMAGE,
        **FILTERS, **NORM,
    ),
    "an intermediate that is an output or has a second reader": trap(
        "c, y", "c = Conv(x, w); n = BatchNormalization(c, s, b, m, v); r = Relu(n); y = Sub(r, n)", IMAGE,
        **FILTERS, **NORM,
    ),
    "two rewrites that share a value": trap(
        "y, z", "p = MatMul(x, w); y = Mul(p, s); a = Add(p, b); z = Relu(a)", IMAGE, w=normal(7, 5), **NORM
    ),
    "empty operands": trap(
        "y, p, r", "y = Concat<axis=1>(e, x); t = Transpose(e); p = MatMul(e, t); r = ReduceSum(e, one)",
        {"x": normal(2, 3), "e": normal(2, 0)}, one=[1],
    ),
    "an input in Fortran order": trap("y", "y = Flatten(x)", {"x": np.asfortranarray(normal(2, 3, 4))}),
    "negative and scalar indices": trap(
        "y, z", "y = Gather<axis=-1>(x, i); z = Gather<axis=1>(x, last)", IMAGE | {"i": np.array([[-7, 6]])}, last=-1
    ),
    "two scaled products of one matrix": trap(
        "y, z", "g = Gemm<alpha=0.5, beta=-2.0>(x, w, b); y = Mul(g, s); z = Gemm<alpha=3.0>(x, w)",
        {"x": normal(2, 7)}, w=normal(7, 5), **NORM,
    ),
    "an addend that widens a product": trap(
        "y", "p = MatMul(x, w); y = Add(p, c)", {"x": normal(1, 7)}, w=normal(7, 5), c=normal(2, 3, 5)
    ),
    "a branch that reads outer names": trap(
        "y", "n = Neg(x); y = If(c) <then_branch = a () => (t) { t = Mul(n, s) }, else_branch = b () => (t) "
        "{ t = Add(x, s) }>", {"x": normal(5), "c": np.array(True)}, **NORM,
    ),
    "an initializer that the caller overrides": trap(
        "y", "n = Neg(w); y = Add(x, n)", {"x": normal(2), "w": normal(2, seed=1)}, w=[0.0, 0.0]
    ),
    "every bit of an int64": trap(
        "y, z, m", "y = Add(x, one); z = Div(x, three); m = Max(x, y)", {"x": np.array([2**62 + 1, -(2**53) - 1])},
        one=1, three=3,
    ),
    "signs of integer division": trap(
        "q, m, r", "q = Div(a, b); m = Mod(a, b); r = Mod<fmod=1>(a, b)",
        {"a": np.int32([7, -7, 7, -7]), "b": np.int32([2, 2, -2, -2])},
    ),
    "inputs that overflow exp": trap(
        "a, b, c, d, e", "a = Softmax(x); b = Sigmoid(x); c = Tanh(x); d = Softplus(x); e = LogSoftmax(x)",
        {"x": np.float32([-1e4, -100, 0, 100, 1e4])},
    ),
    "a lookalike of layer norm": trap(
        "y", "m = ReduceMean<axes=[3]>(x); c = Sub(x, m); q = Mul(c, c); v = ReduceMean<axes=[2]>(q); e = Add(v, eps);"
        "r = Sqrt(e); y = Div(c, r)", IMAGE, 13, eps=1e-5,
    ),
    "casts that lose on the way": trap(
        "y, z", "i = Cast<to=6>(x); y = Cast<to=1>(i); f = Cast<to=9>(x); z = Cast<to=1>(f)", {"x": normal(9) * 3}
    ),
    "names that collide as identifiers": trap(
        "y", '"a.b" = Neg(x); "a/b" = Abs(x); a_b = Exp(x); y = Sum("a.b", "a/b", a_b)', {"x": normal(4)}
    ),
    "NaN and infinity": trap(
        "a, b, c, d", "a = Mul(x, zero); b = Sub(x, x); c = Div(x, x); d = Max(x, zero)", {"x": SPECIAL}, zero=0.0
    ),
    "outputs that are inputs or constants": trap("x, y, z, s", "y = Identity(x); z = Identity(y)", IMAGE, **NORM),
    "a reduction over no axes": trap(
        "y, z", "y = ReduceSum<noop_with_empty_axes=1>(x, none); z = ReduceSum(x, none)", IMAGE,
        none=np.zeros(0, np.int64),
    ),
    "a real zero in a reshape": trap("y", "y = Reshape<allowzero=1>(x, t)", {"x": normal(3, 0)}, t=[0, 5]),
    "rounding of halves": trap("y", "y = Round(x)", {"x": np.float32([-2.5, -0.5, 0.5, 1.5, 2.5])}),
    "chained slices with negative steps": trap(
        "y", "a = Slice(x, last, far, last, back); y = Slice(a, last, far, last, last)", IMAGE,
        last=[-1], far=[-99], back=[-2],
    ),
    "softmax before opset 13": trap("y", "y = Softmax<axis=1>(x)", IMAGE, 11),
    "ties": trap(
        "a, b, top, places", "a = ArgMax(x); b = ArgMin<select_last_index=1>(x); top, places = TopK(x, k)",
        {"x": np.float32([1, 3, 3, 1, 3])}, k=[2],
    ),
    "padding that a convolution cannot absorb": trap(
        "y, z", 'p = Pad(x, pads, one); y = Conv(p, w); q = Pad<mode="edge">(x, pads); z = Conv(q, w)', IMAGE,
        pads=[0, 0, 1, 1] * 2, one=1.0, **FILTERS,
    ),
    "zeros padded before a max pool": trap(
        "y", "p = Pad(x, pads); y = MaxPool<kernel_shape=[2,2]>(p)", {"x": -abs(IMAGE["x"])}, pads=[0, 0, 1, 1] * 2
    ),
    "weights quantised by channel": trap(
        "y", "w = DequantizeLinear<axis=0>(q, s, z); y = MatMul(x, w)", {"x": normal(3, 2)},
        q=np.int8([[-128, 5], [7, 127]]), s=[0.5, 0.01], z=np.int8([3, -4]),
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", TRAPS)
def test_trap(name, target):
    assert_like_onnxruntime(*TRAPS[name], target=target)


def test_same_padding_counts_the_dilation(target):
    same, feed = trap("y", 'y = Conv<auto_pad="SAME_UPPER", dilations=[2,3], strides=[2,1]>(x, w)', IMAGE, **FILTERS)
    stated, _ = trap("y", "y = Conv<pads=[1,3,2,3], dilations=[2,3], strides=[2,1]>(x, w)", IMAGE, **FILTERS)
    assert_close(run(same, feed, target)[0], run_onnxruntime(stated, feed)[0])


def test_outputs_share_no_memory(target):
    model, feed = TRAPS["outputs that are inputs or constants"]
    arrays = [feed["x"], *fw.compile(model, target=target)(feed["x"])]
    assert not any(np.shares_memory(a, b) for position, a in enumerate(arrays) for b in arrays[:position])
