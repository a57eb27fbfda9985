"""What `fw.grad` takes, gives and refuses."""

import numpy as np
import pytest
import torch
from gradient_checks import graph_of
from support import assert_close, normal, run

import fusewright as fw
from fusewright import ops
from fusewright.ir import TensorType, originating_from

X = np.float32([1, -2, 3])


def gradients(function, *arrays, shapes=None, target="interpreter"):
    graph, feed = graph_of(function, arrays, shapes)
    return run(fw.grad(graph), feed, target)[1:]


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("shape", "want"), [((3,), [2, 2, 2]), ((2, 1), [[3], [3]]), ((1,), [6]), ((1, 1), [[6]]), ((2, 3), [[1] * 3] * 2)]
)
def test_a_broadcast_operand_sums_its_copies(shape, want, symbolic, target):
    shapes = [(2, 3), (None,) * len(shape) if symbolic else shape]
    _, got = gradients(lambda a, b: ops.reduce_sum(a + b), normal(2, 3), normal(*shape), shapes=shapes, target=target)
    assert_close(got, np.float32(want))


def test_one_compiled_gradient_serves_every_way_of_broadcasting(target):
    graph, _ = graph_of(ops.multiply, [X, X], [("N",), ("M",)])
    model = fw.compile(fw.grad(graph), target=target)
    for n, m in [(3, 3), (1, 3), (3, 1), (1, 1), (0, 1), (1, 0), (0, 0)]:
        a, b = (torch.tensor(normal(size, seed=seed), requires_grad=True) for seed, size in enumerate((n, m)))
        (a * b).sum().backward()
        _, to_a, to_b = model(a.detach().numpy(), b.detach().numpy())
        assert_close(to_a, a.grad.numpy())
        assert_close(to_b, b.grad.numpy())


def test_a_broadcast_at_an_axis():
    _, got = gradients(lambda a, b: ops.add(a, b, broadcast=1), normal(2, 3, 4), normal(3))
    assert_close(got, np.float32([8, 8, 8]))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (ops.relu, torch.relu),
        (ops.absolute, torch.abs),
        (ops.elu, torch.nn.functional.elu),
        (ops.softplus, torch.nn.functional.softplus),
        (ops.silu, torch.nn.functional.silu),
        (ops.gelu, torch.nn.functional.gelu),
        (ops.sigmoid, torch.sigmoid),
        (ops.reduce_max, torch.amax),
        (lambda x: ops.leaky_relu(x, 0.1), lambda x: torch.nn.functional.leaky_relu(x, 0.1)),
        (lambda x: ops.maximum(x, 1), lambda x: torch.maximum(x, torch.tensor(1.0))),
        (lambda x: ops.clip(x, 0, 1), lambda x: x.clamp(0, 1)),
        (lambda x: ops.log_softmax(x), lambda x: x.log_softmax(-1)),
        (lambda x: ops.max_pool(x, window=2, strides=2), lambda x: torch.max_pool1d(x, 2)),
        (lambda x: ops.max_pool(x, window=3), lambda x: torch.max_pool1d(x, 3, 1)),
    ],
)
def test_ties_corners_and_large_operands_follow_pytorch(ours, theirs, target):
    x = torch.tensor([[[0, 0, 1, 1, -1, 500, 500, -500.0]]], requires_grad=True)
    theirs(x).sum().backward()
    assert_close(gradients(ours, x.detach().numpy(), target=target)[0], x.grad.numpy())


def weighted():
    x, w = ops.input("x", [3]), ops.constant(X * 2, name="w")
    hidden = x * w
    hidden.name = "hidden"
    return fw.Graph([x], {"loss": ops.reduce_sum(hidden * hidden), "copy": x})


def test_inputs_weights_and_inner_values(target):
    graph = weighted()
    before = str(graph)
    result = fw.grad(graph, of="loss", wrt=["x", "w", "hidden"])
    assert str(graph) == before
    assert [value.name for value in result.inputs] == ["x"]
    outputs = fw.compile(result, target=target).run({"x": X})
    assert list(outputs) == ["loss", "copy", "x_grad", "w_grad", "hidden_grad"]
    for name, want in {"x_grad": 8 * X**3, "w_grad": 4 * X**3, "hidden_grad": 4 * X**2}.items():
        assert_close(outputs[name], want)


def test_weights_as_inputs_keep_their_arrays_as_defaults(target):
    graph = weighted()
    assert_close(fw.weights(graph)["w"], X * 2)
    model = fw.compile(fw.grad(fw.weights_as_inputs(graph), of="loss", wrt="w"), target=target)
    assert list(model.inputs) == ["x", "w"]
    assert_close(model.run({"x": X})["w_grad"], 4 * X**3)
    assert_close(model.run({"x": X, "w": X})["w_grad"], 2 * X**3)


def test_differentiating_again_overwrites_no_output():
    second = fw.grad(fw.grad(weighted(), of="loss", wrt="w"), of="w_grad", wrt=["w", "x"])
    outputs = fw.compile(second, target="interpreter").run({"x": X})
    for name, want in {"w_grad": 4 * X**3, "w_grad_grad": 2 * X**2, "x_grad": 8 * X**2}.items():
        assert_close(outputs[name], want)


def test_an_unrelated_input_or_a_mere_condition_has_zeros():
    _, unrelated, condition = gradients(lambda a, b, c: ops.where(c > 0, a, -a), X, X[:2], X)
    assert_close(unrelated, np.zeros(2, np.float32))
    assert_close(condition, np.zeros(3, np.float32))


def test_gradients_have_the_dtype_of_their_value():
    (got,) = gradients(lambda x: ops.cast(x * x, dtype=np.float32), X.astype(np.float16))
    assert_close(got, (2 * X).astype(np.float16))


def test_a_deep_graph():
    def chain(x):
        for _ in range(3000):
            x = -x
        return x

    graph, feed = graph_of(chain, [X])
    assert_close(run(fw.grad(graph), feed, "interpreter", optimize=False)[1], np.ones(3, np.float32))


@pytest.mark.parametrize(
    ("blocker", "beside_a_smooth_path"),
    [
        (lambda x: ops.opaque(x, kind="Mystery", types=[x.type])[0], True),
        (lambda x: ops.argmax(x, axis=0), True),
        (lambda x: ops.cast(x, dtype=np.int32), True),
        (lambda x: ops.bitcast(x, dtype=np.int32), True),
        (lambda x: ops.quantize(x, np.float32(0.1), np.int8(0)), True),
        (ops.floor, False),
        (lambda x: x > 0, False),
    ],
)
def test_a_path_without_a_gradient_names_its_node(blocker, beside_a_smooth_path):
    def function(x):
        doubled = x * 2
        with originating_from(["culprit"]):
            blocked = blocker(doubled)
        return ops.cast(blocked, dtype=np.float32) * (x if beside_a_smooth_path else 3)

    with pytest.raises(fw.Error, match="'culprit'.* has no gradient"):
        fw.grad(graph_of(function, [X])[0])


def test_a_host_node_off_the_path_is_harmless():
    def function(x, y):
        return x * ops.opaque(y, kind="Twice", types=[TensorType(np.float32, [3])], run=lambda y: [y * 2])[0]

    graph, feed = graph_of(function, [X, X])
    assert_close(run(fw.grad(graph, wrt="a"), feed, "interpreter")[1], X * 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "which output.*'loss', 'copy'"),
        ({"of": "los"}, "no input, output, weight or value 'los'.*'loss'"),
        ({"of": "loss", "wrt": ["v"]}, "'v'"),
        ({"of": "loss", "seed": "x"}, "distinct names"),
    ],
)
def test_wrong_names(options, message):
    with pytest.raises(fw.Error, match=message):
        fw.grad(weighted(), **options)


def test_integers_have_no_gradient():
    graph, _ = graph_of(ops.gather, [X, [0]])
    with pytest.raises(fw.Error, match="'b' is int64"):
        fw.grad(graph, wrt="b")


def test_weights_must_be_told_apart():
    x = ops.input("x", [3])
    with pytest.raises(fw.Error, match="share the name 'w'"):
        fw.weights_as_inputs(fw.Graph([x], x * ops.constant(X, name="w") + ops.constant(-X, name="w")))
    with pytest.raises(fw.Error, match="no weight 'v'; its weights are 'w'"):
        fw.weights(weighted(), ["v"])
