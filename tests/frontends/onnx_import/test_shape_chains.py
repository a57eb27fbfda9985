"""Arithmetic on shapes vanishes on import, and what depends on data is still right."""

import itertools

import numpy as np
import pytest
from onnx_text import assert_like_onnxruntime, op_names, parse
from support import normal

import fusewright as fw
from fusewright.ir import symbol

B, S = symbol("B"), symbol("S")
NUMBERS = {"zero": 0, "one": 1, "zeros": [0], "ones": [1], "twos": [2], "threes": [3], "rest": [-1]}


def chain(body, **initializers):
    return parse(f"(float[B, S, 6] x) => (y) {{ shape = Shape(x) \n {body} }}", **NUMBERS, **initializers)


CHAINS = {
    "gather": (
        "b = Gather(shape, zero) \n u = Unsqueeze(b, zeros) \n t = Concat<axis=0>(u, rest, twos) \n y = Reshape(x, t)",
        (B, 3 * S, 2),
    ),
    "int32": (
        "n = Cast<to=6>(shape) \n s = Slice(n, zeros, twos) \n w = Cast<to=7>(s) \n t = Concat<axis=0>(w, threes, rest)"
        "\n y = Reshape(x, t)",
        (B, S, 3, 2),
    ),
    "product": (
        "s = Slice(shape, zeros, twos) \n p = ReduceProd(s) \n m = Mul(p, threes) \n t = Concat<axis=0>(m, rest)"
        "\n y = Reshape(x, t)",
        (3 * B * S, 2),
    ),
    "expand": (
        "s = Slice(shape, ones, twos) \n t = Concat<axis=0>(s, rest, rest, rest) \n r = Shape(t)"
        "\n f = ConstantOfShape<value=int64[1]{1}>(r) \n e = Equal(t, rest) \n w = Where(e, f, t) \n y = Expand(x, w)",
        (S, B, S, 6),
    ),
    "range": ("s = Gather(shape, one) \n y = Range(zero, s, one)", (S,)),
    "halves": ("s = Slice(shape, ones, twos) \n h = Div(s, twos) \n y = ConstantOfShape(h)", (S // 2,)),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_leaves_one_node_with_a_simple_shape(name):
    body, shape = CHAINS[name]
    graph = fw.load(model := chain(body))
    assert (len(op_names(graph)), graph.outputs["y"].shape) == (1, shape)
    assert_like_onnxruntime(model, {"x": normal(2, 5, 6)}, {"x": normal(1, 1, 6)})


def test_zero_and_minus_one_resolve():
    assert fw.load(chain("y = Reshape(x, t)", t=[0, 0, -1, 2])).outputs["y"].shape == (B, S, 3, 2)


def test_a_known_size_survives_floats_beside_an_unknown_one(target):
    model = chain(
        "f = Cast<to=1>(shape) \n m = Mul(f, scale) \n c = Ceil(m) \n t = Cast<to=7>(c) \n y = ConstantOfShape(t)",
        scale=[1, 0.3, 0.5],
    )
    assert fw.load(model).outputs["y"].shape[2] == 3
    assert_like_onnxruntime(model, {"x": normal(2, 10, 6)}, {"x": normal(3, 7, 6)}, target=target)


def test_a_far_end_means_the_end():
    assert op_names(fw.load(chain("y = Slice(x, zeros, far)", far=[10**9]))) == []


def test_reshape_by_data(target):
    model = parse("(float[N, 6] x, int64[3] t) => (y) { y = Reshape(x, t) }")
    feeds = [{"x": normal(4, 6), "t": np.array(t)} for t in ([0, -1, 2], [2, 0, 2], [-1, 1, 1], [1, 24, 1])]
    assert_like_onnxruntime(model, *feeds, target=target)
    for wrong in ([5, -1, 1], [-1, -1, 1], [-2, 3, 4], [2**40, 1, 1]):
        with pytest.raises(fw.Error):
            fw.compile(model, target=target)(normal(4, 6), np.array(wrong))


def test_reshape_to_a_rank_that_depends_on_data(target):
    model = parse("(float[6] x, int64[R] t) => (y) { r = Reshape(x, t) \n y = Neg(r) }")
    feeds = [{"x": normal(6), "t": np.array(t)} for t in ([2, -1], [0, 1, 1])]
    assert_like_onnxruntime(model, *feeds, target=target, strict=False)


BOUNDS = [-(2**63), -9, -1, 0, 2, 2**62]


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_constant_slices_of_a_symbolic_axis(step):
    for start, end in itertools.product(BOUNDS, BOUNDS):
        model = parse("(float[N] x) => (y) { y = Slice(x, a, b, c, d) }", a=[start], b=[end], c=[0], d=[step])
        assert_like_onnxruntime(model, *({"x": normal(length)} for length in (0, 1, 4)))


def test_slices_by_data(target):
    model = parse("(float[N, 4] x, int64[1] a, int64[1] b, int64[1] c, int64[1] d) => (y) { y = Slice(x, a, b, c, d) }")
    lists = itertools.product([-9, -1, 1], [-(2**63), 0, 3, 9], [0, -1], [1, -2])
    feeds = [{"x": normal(5, 4), **dict(zip("abcd", np.array(items)[:, None], strict=True))} for items in lists]
    assert_like_onnxruntime(model, *feeds, target=target)


@pytest.mark.parametrize(
    ("node", "choices"),
    [
        ("ReduceSum<keepdims=0>", [[0, 2], [-1, 1]]),
        ("ReduceMean", [[0, 2], [3, 1]]),
        ("Squeeze", [[1], [-1]]),
        ("Unsqueeze", [[0, 5], [-2, 1]]),
        ("CumSum<reverse=1, exclusive=1>", [0, -2]),
    ],
)
def test_axes_as_inputs_need_no_host(node, choices, target):
    declared = f"int64[{len(choices[0])}]" if np.ndim(choices[0]) else "int64"
    model = parse(f"(float[N, 1, 3, 1] x, {declared} axes) => (y) {{ y = {node}(x, axes) }}")
    assert_like_onnxruntime(model, *({"x": normal(2, 1, 3, 1), "axes": np.array(a)} for a in choices), target=target)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pads_by_data_may_crop(mode, target):
    model = parse(f'(float[4, N] x, int64[4] pads) => (y) {{ y = Pad<mode="{mode}">(x, pads) }}')
    feeds = [{"x": normal(4, 5), "pads": np.array(pads)} for pads in ([1, 2, 0, 1], [-1, 0, 0, -2], [0, -1, 0, 2])]
    assert_like_onnxruntime(model, *feeds, target=target)


@pytest.mark.parametrize("name", ["?", "", "-1"])
def test_sizes_without_a_real_name_differ(name):
    model = parse("(float[N] a, float[N] b) => (y) { y = Concat<axis=0>(a, b) }")
    for port in model.graph.input:
        port.type.tensor_type.shape.dim[0].dim_param = name
    assert fw.compile(model, target="interpreter")(normal(2), normal(3)).shape == (5,)
