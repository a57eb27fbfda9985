"""What a pattern finds, and what it must not."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import fusewright as fw
from fusewright import ops
from fusewright.ir import TensorType, primitive
from fusewright.rewrite import ANY, as_query, constant, either, find, near, optional, repeated, scalar

x, y, z = (ops.input(name, [2, 2]) for name in "xyz")


def found(pattern, *outputs, inputs=(x, y, z)):
    return find(fw.Graph(inputs, outputs), pattern)


def test_a_variable_binds_one_value():
    assert not found(lambda a, b: (a + b) + b, (x + y) + z)
    assert found(lambda a, b: (a + b) + b, (x + y) + y)


def test_backtracking_reaches_into_an_inner_op():
    (match,) = found(lambda a, b: (a + b) * a, (x + y) * y)
    assert match.bindings == {"a": y, "b": x}
    assert [node.op for node in match.nodes] == [ops.multiply, ops.add]


def test_operands_swap_only_if_the_op_allows():
    assert not found(lambda a, b: a - constant(b), 1 - x)
    assert found(lambda a, b: a + constant(b), 1 + x)


def test_a_pattern_used_twice_is_one_node():
    def square_of_exp(a):
        once = ops.exp(a)
        return once * once

    shared = ops.exp(x)
    assert found(square_of_exp, shared * shared)
    assert not found(square_of_exp, ops.exp(x) * ops.exp(x))


@pytest.mark.parametrize(
    ("order", "matches"), [("abcdef", True), ("defabc", True), ("bacdef", False), ("dbcaef", False), ("fedcba", False)]
)
def test_groups_of_operands_swap_as_declared(order, matches):
    @primitive
    def triples(a, b, c, d, e, f):
        return a.type

    triples.operand_orders = [(3, 4, 5, 0, 1, 2)]
    unary = dict(zip("abcdef", (ops.exp, ops.log, ops.sin, ops.cos, ops.tan, ops.erf), strict=True))
    result = triples(*(unary[name](x) for name in order))
    assert bool(found(lambda v: triples(*(op(v) for op in unary.values())), result)) == matches


def test_ops_stand_for_others_through_a_chain_of_converters():
    @primitive
    def shrink(v, *, percent):
        return v.type

    @primitive
    def scale(v, *, factor):
        return v.type

    @primitive
    def affine(v, offset, *, slope):
        return v.type

    shrink.stands_for(scale)(lambda v, *, percent: scale(v, factor=1 - percent / 100) if percent < 100 else None)
    scale.stands_for(affine)(lambda v, *, factor: affine(v, 0, slope=factor))
    scale.stands_for(shrink)(lambda v, *, factor: shrink(v, percent=100 - 100 * factor))

    def pattern(v, offset, slope):
        return affine(v, offset, slope=slope)

    (match,) = found(pattern, shrink(x, percent=25))
    assert (match["v"], match["offset"].constant, match["slope"], match.nodes[0].op) == (x, 0, 0.75, shrink)
    assert not found(pattern, shrink(x, percent=100))
    assert not found(lambda v: scale(v, factor=ANY), affine(x, 0, slope=2))


def test_an_attribute_that_is_not_mentioned_must_have_its_default():
    assert not found(lambda a: ops.elu(a), ops.elu(x, alpha=0.5))
    assert found(lambda a: ops.elu(a, alpha=0.5), ops.elu(x, alpha=0.5))
    assert found(lambda a: ops.softmax(a), ops.softmax(x, axis=1))
    assert not found(lambda a: ops.softmax(a), ops.softmax(x, axis=0))
    assert found(lambda a, **rest: ops.softmax(a, **rest), ops.softmax(x, axis=0))[0]["rest"] == {"axis": 0}


@pytest.mark.parametrize("alpha", [1.0, 0.5])
def test_a_gemm_with_alpha_is_no_plain_dense_layer(alpha):
    a, b, c, d = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [2, 2]) for name in "abcd")
    node = helper.make_node("Gemm", list("abc"), ["d"], alpha=alpha)
    graph = fw.load(helper.make_model(helper.make_graph([node], "gemm", [a, b, c], [d])))
    assert bool(find(graph, lambda a, b, c: a @ b + c)) == (alpha == 1)


def test_constants_match_exactly_unless_a_tolerance_is_stated():
    almost = x * (1 + 2**-18)
    assert not found(lambda a: a * 1, almost)
    assert found(lambda a: a * near(1, 1e-5), almost)
    assert not found(lambda a: a + near(0), x + 1e-9)
    assert found(lambda a: a * np.array([1, 2]), x * np.float32([1, 2]))


def test_a_number_does_not_match_a_constant_that_adds_axes():
    assert found(lambda a: a * 1, x * np.ones((1, 1), np.float32))
    assert not found(lambda a: a * 1, x * np.ones((1, 1, 1), np.float32))


@pytest.mark.parametrize(
    ("properties", "matches"),
    [
        ({"dtype": np.float32}, True),
        ({"dtype": "int32"}, False),
        ({"rank": 2, "shape": ("batch", None)}, True),
        ({"shape": (None, 4)}, False),
        ({"test": lambda value: value.name == "rows"}, True),
    ],
)
def test_predicates(properties, matches):
    rows = ops.input("rows", ["batch", 3])
    assert bool(found(lambda a: ops.exp(a.where(**properties)), ops.exp(rows), inputs=[rows])) == matches


def test_alternatives_and_labels():
    def pattern(a, b, inner):
        return ops.relu(either(ops.exp(a), a * scalar(b)).named(inner))

    first, second = ops.exp(x), y * 2
    one, two = found(pattern, ops.relu(first), ops.relu(second), ops.relu(x * y))
    assert (one["inner"], one["b"], two["inner"], two["b"].constant) == (first, None, second, 2)


def test_optional_nodes_are_skipped():
    bias = ops.constant([1.0, 2.0])
    spellings = [bias, ops.reshape(bias, shape=(1, 2)), ops.broadcast_to(ops.reshape(bias, shape=(1, 2)), shape=(2, 2))]

    def pattern(a, b):
        return a + optional(ops.broadcast_to, optional(ops.reshape, constant(b)))

    assert [match["b"] for match in found(pattern, *(x + item for item in spellings))] == [bias] * 3


def test_an_input_may_be_absent_only_if_its_parameter_defaults_to_none():
    results = ops.layer_norm(x), ops.layer_norm(x, y)
    assert [match["scale"] for match in found(lambda a, scale=None: ops.layer_norm(a, scale), *results)] == [None, y]
    assert [match.output for match in found(lambda a, scale: ops.layer_norm(a, scale), *results)] == [results[1]]
    assert [match.output for match in found(lambda a: ops.layer_norm(a), *results)] == [results[0]]


def test_any_number_of_inputs():
    joined = ops.concatenate(ops.exp(x), y, z, axis=1)
    (match,) = found(lambda a, *rest, axis: ops.concatenate(ops.exp(a), *rest, axis=axis), joined)
    assert match.bindings == {"a": x, "rest": (y, z), "axis": 1}
    assert not found(lambda a, b: ops.concatenate(a, b, axis=1), joined)


def test_several_outputs():
    sine, cosine = ops.sin(x), ops.cos(x)
    (match,) = found(lambda a: (ops.sin(a), ops.cos(a)), sine, cosine, ops.cos(y), ops.sin(z))
    assert match.outputs == (sine, cosine)


def test_a_later_result_of_an_op():
    @primitive
    def halves(v):
        return v.type, TensorType(np.int64, v.shape)

    first, second = halves(x)
    assert [match.output.dtype for match in found(lambda a: -halves(a)[1], -first, -second)] == [np.int64]


def test_repetition_stops_where_a_label_changes():
    state = x
    for weights in (y, y, y, z, z):
        state = ops.tanh(state @ weights)
    chains = found(repeated(lambda h, w: ops.tanh(h @ w), carried="h", same="w"), state)
    assert [(len(match.steps), match["w"]) for match in chains] == [(3, y), (2, z)]
    (whole,) = found(repeated(lambda h, w: ops.tanh(h @ w), carried="h"), state)
    assert whole.bindings == {"h": x, "w": [y, y, y, z, z]}


def test_repetition_tells_the_state_from_the_input_by_data_flow():
    state = x
    for given in (y, z, y):
        state = ops.tanh(given + state)
    (match,) = found(repeated(lambda h, v: ops.tanh(h + v), carried="h"), state)
    assert (len(match.steps), match["v"][1:]) == (3, [z, y])


def test_find_looks_into_subgraphs():
    flag = ops.input("flag", [], bool)
    (result,) = ops.if_else(flag, lambda: [ops.exp(x)], lambda: [-ops.exp(x)])
    assert len(found(ops.exp, result, inputs=[x, flag])) == 2


def test_a_query_matches_at_one_value():
    assert [match["a"] for match in as_query(lambda a, b: a * b).at(x * y)] == [x, y]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (lambda a: a, "must return the result of an op"),
        (lambda a: ops.transpose(a), "must mention 'permutation'"),
        (lambda a: ops.exp(a, base=2), "no attribute 'base'"),
        (lambda a: ops.squeeze(a, 0), "can only apply ops"),
        (lambda a: a + x, "its own parameters"),
        (lambda a, b: (ops.exp(a), ops.exp(b)), "shares no value"),
    ],
)
def test_ill_formed_patterns(pattern, message):
    with pytest.raises(fw.Error, match=message):
        found(pattern, ops.exp(x))


def test_equal_small_constants_count_as_one_value():
    assert found(lambda a, c: a * c + c, x * 2 + 2)
    assert not found(lambda a, c: a * c + c, x * 2 + 3)
    (match,) = found(repeated(lambda v, c: c / v, carried="v", same="c"), 3 / (2 / (2 / (2 / x))))
    assert len(match.steps) == 3
