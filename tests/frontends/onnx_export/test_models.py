"""What a saved model keeps of its source: the interface, the metadata, the opset and foreign nodes."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.parser import parse_model
from support import assert_close, normal, run, run_onnxruntime

import fusewright as fw
from fusewright import ops
from fusewright.frontends.onnx_export import to_proto
from fusewright.ir import TensorType, composite, primitive


def saved(graph, **options):
    model = to_proto(graph if isinstance(graph, fw.Graph) else fw.load(graph), **options)
    onnx.checker.check_model(model, full_check=True)
    return model


def opsets(model):
    return {item.domain: item.version for item in model.opset_import}


def test_interface_and_metadata_are_kept():
    source = parse_model("""
        <ir_version: 7, opset_import: ["": 12], producer_name: "maker", model_version: 3, doc_string: "About it",
         metadata_props: ["labels": "cat,dog"]>
        network (float[batch, ?, 2] x, float[2] offset, int64 unused) => (float[batch, twice, 2] y)
        <float[2] offset = {1, 2}> {
            shifted = Add(x, offset)
            y = Concat<axis = 1>(shifted, x)
        }""")
    model = saved(fw.optimize(fw.load(source)))
    for field in ("ir_version", "opset_import", "producer_name", "model_version", "doc_string", "metadata_props"):
        assert getattr(model, field) == getattr(source, field)
    assert (model.graph.name, model.graph.input, model.graph.output) == (
        "network",
        source.graph.input,
        source.graph.output,
    )
    feed = {"x": normal(1, 3, 2), "unused": np.array(0)}
    for given in (feed, {**feed, "offset": normal(2)}):
        assert_close(run_onnxruntime(model, given)[0], run_onnxruntime(source, given)[0])


def test_outputs_that_are_inputs_constants_or_each_other():
    x = ops.input("x", [2])
    y, hinted = ops.exp(x), ops.tanh(x)
    y.name = hinted.name = "constant"
    outputs = {"x": x, "copy": x, "constant": ops.constant(normal(2)), "y": y, "again": y, "z": hinted + 1}
    model, data = saved(fw.Graph([x], outputs)), normal(2, seed=1)
    assert [port.name for port in model.graph.output] == list(outputs)
    expected = data, data, normal(2), np.exp(data), np.exp(data), np.tanh(data) + 1
    for got, want in zip(run_onnxruntime(model, {"x": data}), expected, strict=True):
        assert_close(got, want)
    with pytest.raises(fw.Error, match="'x' names both"):
        to_proto(fw.Graph([x], {"x": y}))


@pytest.mark.parametrize("opset", [6, 7, 21])
def test_broadcasting_modes_mixed_in_one_graph(opset, tmp_path):
    a, b, c = ops.input("a", [2, 3, 3, 3]), ops.input("b", [3, 3]), ops.input("c", [2, 3, 3, 3])
    outputs = [ops.add(a, b, broadcast=1), ops.add(a, b, broadcast=2), b + a, ops.multiply(a, c, broadcast="none")]
    fw.save(fw.optimize(fw.Graph([a, b, c], outputs)), tmp_path / "mixed.onnx", opset=opset)
    onnx.checker.check_model(tmp_path / "mixed.onnx", full_check=True)
    feed = {"a": normal(2, 3, 3, 3), "b": normal(3, 3), "c": normal(2, 3, 3, 3, seed=1)}
    expected = feed["a"] + feed["b"][:, :, None], *[feed["a"] + feed["b"]] * 2, feed["a"] * feed["c"]
    for got, want in zip(run(tmp_path / "mixed.onnx", feed, "interpreter"), expected, strict=True):
        assert_close(got, want)


@pytest.mark.parametrize("code", sorted(onnx.helper.get_all_tensor_dtypes()))
def test_every_dtype(code):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(code)
    array = np.array(["a", "é", ""], object) if dtype.hasobject else np.array([1, 1, 2]).astype(dtype)
    x = ops.input("x", [3], dtype)
    model = saved(fw.Graph([x], {"x": x}, defaults={"x": array}))
    assert model.graph.input[0].type.tensor_type.elem_type == code
    assert onnx.numpy_helper.to_array(model.graph.initializer[0]).tolist() == array.tolist()


def test_the_opset_rises_only_as_far_as_it_must():
    graph = fw.load(parse_model('<opset_import: ["": 11]> g (int32[2] x) => (int32[2] y) { y = Neg(x) }'))
    (x,) = graph.inputs
    assert opsets(saved(graph)) == {"": 11}
    assert opsets(saved(graph.replace(outputs={"y": ops.relu(x)}))) == {"": 11}
    assert opsets(saved(graph.replace(outputs={"y": ops.cast(x, dtype=ml_dtypes.bfloat16)}))) == {"": 13}
    with pytest.raises(fw.Error, match="bitwise_xor.*opset 17"):
        to_proto(graph.replace(outputs={"y": x ^ 3}), opset=17)


@pytest.mark.parametrize("opset", [5, 1000, "13", 13.0])
def test_an_unknown_opset_is_refused(opset):
    x = ops.input("x", [2])
    with pytest.raises(fw.Error, match="the opset must be"):
        to_proto(fw.Graph([x], -x), opset=opset)


def test_an_unknown_op_passes_through():
    source = parse_model("""
        <ir_version: 8, opset_import: ["": 13, "acme": 2]>
        g (float[n, 2] x) => (float[n, 2] y) <float[n, 2] mixed> {
            mixed = acme.Mix<strength = 0.5, kind = "soft">(x, , x)
            y = Relu(mixed)
        }""")
    model = saved(fw.optimize(fw.load(source)))
    assert opsets(model) == {"": 13, "acme": 2}
    assert model.graph.node[0].attribute == source.graph.node[0].attribute
    assert model.graph.node[0].input == ["x", "", "x"]
    assert [node.op_type for node in saved(model).graph.node] == ["Mix", "Relu"]


def test_a_host_node_keeps_what_its_subgraph_captures():
    source = parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        g (seq(float[n]) items, float[1] x) => (seq(float[n]) y) {
            copy = Identity(x)
            outer = Exp(copy)
            y = SequenceMap(items) <body = body (float[n] constant) => (float[n] exp) { exp = Add(constant, outer) }>
        }""")
    feed = {"items": [normal(2), normal(3)], "x": normal(1)}
    for opset in (None, 21):
        (results,) = run_onnxruntime(saved(fw.optimize(fw.load(source)), opset=opset), feed)
        for got, item in zip(results, feed["items"], strict=True):
            assert_close(got, item + np.exp(feed["x"]))


@composite
def damped(x, offset=None, *, strength=1.0, count=1):
    scaled = ops.tanh(x) * strength / count
    return scaled if offset is None else scaled + offset


@composite
def damped_twice(x):
    return damped(damped(x))


def test_a_users_op_with_a_definition_is_a_function():
    x, y = ops.input("x", ["n"]), ops.input("y", ["m"])
    outputs = [damped(x), damped(y), damped(x, x, strength=3.0, count=y.shape[0]), damped_twice(x)]
    model, feed = saved(fw.Graph([x, y], outputs)), {"x": normal(3), "y": normal(2)}
    assert [function.name for function in model.functions] == ["damped", "damped_2", "damped_twice"]
    once = np.tanh(feed["x"])
    expected = once, np.tanh(feed["y"]), once * 1.5 + feed["x"], np.tanh(once)
    for results in (run_onnxruntime(model, feed), run(model, feed, "interpreter")):
        for got, want in zip(results, expected, strict=True):
            assert_close(got, want)


@primitive
def shuffle(x, *, groups, labels=(), extra=None):
    return TensorType(x.dtype, x.shape)


def test_a_users_op_without_a_definition_is_a_custom_op():
    x = ops.input("x", [4])
    model = saved(fw.Graph([x], -shuffle(x, groups=2, labels=["a", "b"])))
    node = model.graph.node[0]
    assert (node.domain, node.op_type) == ("fusewright.user", "shuffle")
    assert {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute} == {
        "groups": 2,
        "labels": [b"a", b"b"],
    }
    assert fw.load(model).outputs["output"].shape == (4,)
    with pytest.raises(fw.Error, match="cannot hold extra"):
        to_proto(fw.Graph([x], shuffle(x, groups=2, extra=object())))
