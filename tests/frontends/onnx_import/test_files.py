"""Files, their options, and the errors for those that are bad."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnx_text import op_names, parse
from support import assert_close, normal, run, symlink

import fusewright as fw
from fusewright.frontends import read
from fusewright.frontends.onnx_import.support import supported_ops

WEIGHTS = {"w": normal(200, 100), "b": normal(100), "v": normal(100, 200)}
X = normal(2, 200)
WANT = (X @ WEIGHTS["w"] + WEIGHTS["b"]) @ WEIGHTS["v"]


def dense():
    return parse("(float[N, 200] x) => (y) { p = MatMul(x, w) \n h = Add(p, b) \n y = MatMul(h, v) }", **WEIGHTS)


def assert_right(source):
    assert_close(run(source, {"x": X}, "interpreter")[0], WANT)


def save_external(path):
    path.parent.mkdir(exist_ok=True, parents=True)
    onnx.save(dense(), path, save_as_external_data=True, location="weights.bin")
    return path


@pytest.mark.parametrize("name", ["model.onnx", "MODEL.ONNX", "my modèle 模型.onnx", "model"])
def test_any_name(name, tmp_path):
    (tmp_path / name).write_bytes(dense().SerializeToString())
    assert_right(tmp_path / name)
    assert_right(str(tmp_path / name))


def test_bytes_and_a_proto_that_stays_unchanged():
    model = dense()
    assert_right(model)
    assert_right(model.SerializeToString())
    assert model == dense()


def test_a_graph_outlives_its_file(tmp_path):
    onnx.save(dense(), path := tmp_path / "model.onnx")
    graph = fw.load(path)
    path.write_bytes(b"")
    assert_right(graph)


def test_external_data_is_mapped(tmp_path):
    graph = fw.load(save_external(tmp_path / "model.onnx"))
    assert_right(graph)
    assert not any(node.output.constant.flags.owndata for node in graph.nodes if node.output.name in "wv")


@pytest.mark.parametrize("shared", [False, True])
def test_links_as_in_the_hugging_face_cache(shared, tmp_path):
    snapshot = save_external(tmp_path / "snapshots" / "main" / "model.onnx").parent
    (tmp_path / "blobs").mkdir()
    for number, link in enumerate(list(snapshot.iterdir())):
        link.rename(tmp_path / "blobs" / str(number))
        symlink(link, f"../../blobs/{number}")
        if shared:  # A blob may itself be a link, into a store that repositories share.
            (tmp_path / f"store_{number}").mkdir()
            blob = link.resolve()
            symlink(blob, blob.rename(tmp_path / f"store_{number}" / "blob"))
    assert_right(snapshot / "model.onnx")


@pytest.mark.parametrize("how", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(how, tmp_path):
    path = save_external(tmp_path / "folder" / "model.onnx")
    outside = (path.parent / "weights.bin").rename(tmp_path / "weights.bin")
    if how == "link":
        symlink(path.parent / "link.bin", outside)
    model = onnx.load(path, load_external_data=False)
    location = {"relative": "../weights.bin", "absolute": str(outside), "link": "link.bin"}[how]
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    with pytest.raises(fw.Error, match="outside the model's folder"):
        fw.load(path)


def test_external_data_that_is_short_missing_or_out_of_reach(tmp_path):
    path, data = save_external(tmp_path / "model.onnx"), tmp_path / "weights.bin"
    with pytest.raises(fw.Error, match="loaded by its path"):
        fw.load(onnx.load(path, load_external_data=False))
    data.write_bytes(bytes(100))
    with pytest.raises(fw.Error, match="which has 100 bytes"):
        fw.load(path)
    data.unlink()
    with pytest.raises(fw.Error, match="'weights.bin' is missing"):
        fw.load(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (dense().SerializeToString()[:100_000], "truncated"),
        (dense().SerializeToString()[:50], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 5\n", "Git LFS"),
        (b"\n<!DOCTYPE html><html>Not found</html>", "HTML"),
        (b"PK\x03\x04" + bytes(100), "PyTorch checkpoint"),
        (pickle.dumps({"weight": 1}), "PyTorch checkpoint"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_a_file_that_is_no_model(content, cause, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(fw.Error, match=f"not an ONNX model: .*{cause}"):
        fw.load(path)


def test_a_source_that_is_no_file(tmp_path):
    for source, cause in ((tmp_path, "folder"), (tmp_path / "absent.onnx", "no file"), (3, "got int")):
        with pytest.raises(fw.Error, match=cause):
            fw.load(source)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("a = Add(x, y) \n y = Relu(a)", "cycle"),
        ("y = Add(x, ghost)", "'ghost'.* not defined"),
        ("z = Relu(x)", "'y', an output, is not defined"),
        ("y = Relu(x) \n y = Abs(x)", "more than one node"),
        ("y = Add(x)", "input B is missing"),
        ("y = Relu(x, x)", "at most 1"),
        ("y, z = Relu(x) \n", "no output number 2"),
        ("y = Softmax<axis = 7>(x)", "no axis 7"),
        ('y = Softmax<axis = "last">(x)', "'axis' must be INT"),
        ("y = Softmax<axes = 1>(x)", "no attribute 'axes'"),
        ("y = Transpose<perm = [0, 0, 1]>(x)", "no permutation"),
        ("y = MaxPool<kernel_shape = [2], strides = [0]>(x)", "strides"),
        ("y = MaxPool<kernel_shape = [9]>(x)", "window must fit"),
        ('y = MaxPool<kernel_shape = [2], auto_pad = "SOME">(x)', "auto_pad"),
        ("y = Cast<to = 99>(x)", "element type 99"),
    ],
)
def test_a_malformed_graph(body, cause):
    with pytest.raises(fw.Error, match=cause):
        fw.load(parse(f"(float[1, 2, 3] x) => (y) {{ {body} }}"))


def test_nodes_need_not_be_sorted():
    assert op_names(fw.load(parse("(float[2] x) => (y) { y = Relu(a) \n a = Neg(x) }"))) == ["negative", "relu"]


@pytest.mark.parametrize(
    "fields",
    [
        {"data_type": onnx.TensorProto.FLOAT, "dims": [3, 4], "raw_data": bytes(8)},
        {"data_type": onnx.TensorProto.FLOAT, "dims": [3, 4], "float_data": [1, 2]},
        {"data_type": onnx.TensorProto.INT4, "dims": [2**35], "raw_data": bytes(2)},
        {"data_type": onnx.TensorProto.FLOAT, "dims": [2**20, 2**20]},
        {"data_type": onnx.TensorProto.FLOAT, "dims": [-1], "float_data": [1, 2]},
    ],
)
def test_a_weight_that_is_shorter_than_its_shape(fields):
    model = parse("() => (y) { y = Identity(w) }")
    model.graph.initializer.add(name="w", **fields)
    with pytest.raises(fw.Error, match="the tensor 'w'"):
        fw.load(model)


def test_a_sparse_weight():
    model = parse("() => (y) { y = Identity(w) }")
    values, places = (onnx.numpy_helper.from_array(np.array(data), "w") for data in ([5, 6], [[0, 1], [1, 0]]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [2, 2]))
    assert run(model, {}, "interpreter")[0].tolist() == [[0, 5], [6, 0]]


def test_a_terabyte_constant_is_refused():
    with pytest.raises(fw.Error, match="past the limit"):
        fw.load(parse("() => (y) { y = ConstantOfShape(shape) }", shape=[2**20, 2**20]))


def function(name, body):
    return f'<domain: "local", opset_import: ["": 21, "local": 1]> {name} (x) => (y) {{ {body} }}\n'


@pytest.mark.parametrize(
    ("functions", "limit"),
    [
        (function("F0", "y = local.F0(x)"), "nested past"),
        (
            "".join(function(f"F{n}", f"t = local.F{n + 1}(x) \n y = local.F{n + 1}(t)") for n in range(22))
            + function("F22", "y = Neg(x)"),
            "1,000,000 nodes",
        ),
    ],
    ids=["recursion", "doubling"],
)
def test_functions_that_expand_without_bound(functions, limit):
    with pytest.raises(fw.Error, match=limit):
        fw.load(parse("(float[1] x) => (y) { y = local.F0(x) }\n" + functions, domains=["local"]))


def nested(depth):
    body = "y0 = Neg(x)"
    for level in range(depth):
        inner, other = f"a () => (y{level}) {{ {body} }}", "b () => (z) { z = Abs(x) }"
        body = f"y{level + 1} = If(c{level}) <then_branch = {inner}, else_branch = {other}>"
    return parse(f"(float[1] x, {', '.join(f'bool c{level}' for level in range(depth))}) => (y{depth}) {{ {body} }}")


def test_the_limit_on_nesting():
    assert fw.compile(nested(24), target="interpreter")([2.0], *[np.array(True)] * 24).tolist() == [-2]
    with pytest.raises(fw.Error, match="24 levels"):
        fw.load(nested(25))


UNKNOWN = "(float[2] x) => (y) {} {{ [first] a = my.Foo(x) \n b = Softmax(a) \n [second] y = my.Bar(b) }}"


def test_unknown_ops_are_all_listed_with_their_nodes():
    with pytest.raises(fw.Error, match="my.Foo: node 'first'\n  my.Bar: node 'second'"):
        fw.load(parse(UNKNOWN.format(""), domains=["my"]))


def test_unknown_ops_can_be_kept_and_nothing_is_guessed_about_their_results():
    graph = read(parse(UNKNOWN.format(""), domains=["my"]), keep_unknown=True)
    assert [node.attributes["kind"] for node in graph.nodes] == ["my.Foo", "Softmax", "my.Bar"]


def test_custom_ops_with_declared_results_load_but_do_not_compile(target):
    graph = fw.load(parse(UNKNOWN.format("<float[2] a>").replace("(y)", "(float[2] y)"), domains=["my"]))
    assert op_names(graph) == ["opaque", "softmax", "opaque"]
    with pytest.raises(fw.Error, match="my.Foo.*first.*my.Bar.*second"):
        fw.compile(graph, target=target)


def test_every_op_of_the_default_domain_is_supported():
    table = supported_ops()
    assert {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain} <= {name for _, name in table}
    assert [table["", name] for name in ("Conv", "SequenceAt", "StringSplit")] == ["native", "either", "host"]


@pytest.mark.parametrize("loaded", [False, True])
def test_outputs_picks_values_and_drops_unused_inputs(loaded):
    model = parse("(float[N] x, float[N] z) => (y) { h = Neg(x) \n y = Add(h, z) }")
    source = fw.load(model) if loaded else model
    assert run(fw.load(source, outputs=["h", "x"]), {"x": [1.0]}, "interpreter") == [[-1], [1]]
    with pytest.raises(fw.Error, match="no value 'hh'; similar names are \\['h'\\]"):
        fw.load(source, outputs=["hh"])


@pytest.mark.parametrize("loaded", [False, True])
def test_shapes_reach_every_input_that_shares_a_size(loaded):
    model = parse("(float[N, 2] x, float[N, M] z) => (y) { y = Concat<axis=1>(x, z) }")
    source = fw.load(model) if loaded else model
    assert str(fw.load(source, shapes={"x": (3, None)}).outputs["y"].type) == "float32[3, M + 2]"
    for wrong in ({"q": (1,)}, {"x": (3,)}, {"x": (3, 3)}, {"x": (3, 2), "z": (4, 1)}, {"x": (-5, 2)}, {"x": 3}):
        with pytest.raises(fw.Error, match="shapes="):
            fw.load(source, shapes=wrong)


def test_an_input_without_a_rank_takes_one_from_shapes():
    model = parse("(float[] x) => (y) { y = Neg(x) }")
    with pytest.raises(fw.Error, match="no rank"):
        fw.load(model)
    assert fw.load(model, shapes={"x": (None, 3)}).outputs["y"].rank == 2


@pytest.mark.parametrize(("ir_version", "inputs"), [(3, ["x"]), (4, ["x", "w"])])
def test_initializers_that_are_inputs(ir_version, inputs):
    model = parse("(float[1] w, float[1] x) => (y) { y = Sub(x, w) }", 9, ir_version, w=[1.0])
    compiled = fw.compile(model, target="interpreter")
    assert (list(compiled.inputs), compiled([5.0]).tolist()) == (inputs, [4])


@pytest.mark.parametrize("target", ["interpreter", "cpu"])
def test_a_graph_and_a_model_outlive_their_external_data(tmp_path, target):
    weights = np.arange(4096, dtype=np.float32).reshape(2, 2048)
    text = """(float[1, 2] x) => (y, words) {
        y = MatMul(x, weights)
        words = Cast<to = 8>(y)
    }"""
    onnx.save(parse(text, weights=weights), tmp_path / "model.onnx", save_as_external_data=True, location="data")
    graph, model = fw.load(tmp_path / "model.onnx"), fw.compile(tmp_path / "model.onnx", target=target)
    assert model.host_nodes or target == "interpreter"
    (tmp_path / "data").write_bytes(b"")
    for compiled in (model, fw.compile(graph, target=target)):
        np.testing.assert_array_equal(compiled.run({"x": np.float32([[1, 0]])})["y"], weights[:1])


def test_files_that_onnx_runtime_has_made_its_own_are_named(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "model.ort"), 3
    onnxruntime.InferenceSession(parse("(float[2] x) => (y) { y = Relu(x) }").SerializeToString(), options)
    with pytest.raises(fw.Error, match=r"\.ort format; use the \.onnx file"):
        fw.load(tmp_path / "model.ort")
    text = "(float[1, 8, 2, 2] x) => (float[1, 8, 2, 2] y) { y = com.microsoft.nchwc.ReorderInput(x) }"
    with pytest.raises(fw.Error, match="for one processor, with ops of com.microsoft.nchwc; use the original model"):
        fw.load(parse(text, domains=["com.microsoft.nchwc"]))
