import pickle
import queue
from dataclasses import asdict

import numpy as np
import onnx
import onnxruntime as real
import pytest
from onnx_text import parse
from support import assert_close, normal

import fusewright as fw
from fusewright import api
from fusewright import onnxruntime as ours

FEED = {"x": normal(3, 4), "k": np.array(2), "words": np.array(["a", "b"], object)}


def model():
    text = """(float[batch, 4] x, int64 k, float[4] bias, string[?] words)
        => (float[batch, 5] y, int64[batch] best, string[?] same) {
        shifted = Add(x, bias)
        product = MatMul(shifted, w)
        scale = Cast <to = 1> (k)
        y = Mul(product, scale)
        best = ArgMax <axis = 1, keepdims = 0> (y)
        same = Identity(words)
    }"""
    result = parse(text, w=normal(4, 5), bias=normal(4))
    result.producer_name, result.doc_string, result.domain, result.model_version = "maker", "about", "org.example", 7
    result.graph.doc_string = "inner"
    onnx.helper.set_model_props(result, {"character": "a\nb"})
    return result


@pytest.fixture(scope="module")
def sessions():
    return [engine.InferenceSession(model().SerializeToString()) for engine in (ours, real)]


def ports(listed):
    return [(port.name, port.type, port.shape) for port in listed]


@pytest.mark.parametrize("getter", ["get_inputs", "get_outputs", "get_overridable_initializers"])
def test_ports_are_described_alike(getter, sessions):
    assert ports(getattr(sessions[0], getter)()) == ports(getattr(sessions[1], getter)())


def test_metadata_is_alike(sessions):
    for field, content in asdict(sessions[0].get_modelmeta()).items():
        assert content == getattr(sessions[1].get_modelmeta(), field)
    assert sessions[0].get_providers() == ours.get_available_providers() == ["CPUExecutionProvider"]
    assert ours.get_device() == "CPU"


@pytest.mark.parametrize("names", [None, [], ["best", "y"], ["y", "y"]])
@pytest.mark.parametrize("changes", [{}, {"x": normal(2, 4).tolist(), "words": ["c"]}, {"bias": normal(4, seed=1)}])
def test_results_are_alike(names, changes, sessions):
    for got, want in zip(*(session.run(names, FEED | changes) for session in sessions), strict=True):
        assert_close(got, want)


def test_mistakes_are_named(sessions):
    with pytest.raises(fw.Error, match="no output 'z'"):
        sessions[0].run(["z"], FEED)
    with pytest.raises(fw.Error, match="'x' must be float32"):
        sessions[0].run(None, FEED | {"x": normal(3, 5)})


def test_a_session_pickles(sessions):
    assert_close(pickle.loads(pickle.dumps(sessions[0])).run(["y"], FEED)[0], sessions[1].run(["y"], FEED)[0])


def test_a_list_of_maps():
    text = "(float[n, 2] x) => (seq(map(int64, float)) y) { y = ai.onnx.ml.ZipMap <classlabels_int64s = [3, 5]> (x) }"
    data = parse(text, domains=["ai.onnx.ml"]).SerializeToString()
    first, second = ours.InferenceSession(data), real.InferenceSession(data)
    assert ports(first.get_outputs()) == ports(second.get_outputs())
    assert first.run(None, {"x": normal(3, 2)}) == second.run(None, {"x": normal(3, 2)})


def test_axes_of_one_name_may_differ():
    session = ours.InferenceSession(parse("(float[side, side] x) => (y) { y = Transpose(x) }").SerializeToString())
    for x in (normal(3, 3), normal(2, 5), normal(4, 4)):
        assert_close(session.run(None, {"x": x})[0], x.T)


def test_options_and_providers(tmp_path):
    onnx.save(parse("(float[n] x) => (y) { y = Relu(x) }"), path := tmp_path / "model.onnx")
    options = ours.SessionOptions()
    options.intra_op_num_threads, options.optimized_model_filepath = 1, str(tmp_path / "small.onnx")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = ours.InferenceSession(path, options, [("CUDAExecutionProvider", {}), "CPUExecutionProvider"])
    assert session.model.threads == 1
    for each in (session, real.InferenceSession(options.optimized_model_filepath)):
        assert_close(each.run(None, {"x": normal(9)})[0], np.maximum(normal(9), 0))


def test_bytes_use_the_cache(monkeypatch):
    models = [parse("(float[n] x) => (y) { y = Mul(x, c) }", c=factor).SerializeToString() for factor in (3.0, 4.0)]
    for _ in range(2):
        assert [ours.InferenceSession(data).run(None, {"x": [1]}) for data in models] == [[3], [4]]
        monkeypatch.setattr(api, "load", None)


def test_an_input_without_a_rank():
    proto = parse("(float[n] x) => (float[n] y, float[n] z) { y = Neg(x) z = Abs(x) }")
    for port in (proto.graph.input[0], proto.graph.output[0]):
        port.type.tensor_type.ClearField("shape")
    mine, theirs = (engine.InferenceSession(proto.SerializeToString()) for engine in (ours, real))
    assert ports(mine.get_inputs() + mine.get_outputs()) == ports(theirs.get_inputs() + theirs.get_outputs())
    for x in (normal(3), normal(2, 2)):
        assert_close(mine.run(["z"], {"x": x})[0], abs(x))


@pytest.mark.parametrize("name", ["SessionOptions", "RunOptions"])
def test_options_have_the_same_fields_and_defaults(name):
    mine, theirs = getattr(ours, name)(), getattr(real, name)()
    for field in dir(theirs):
        if not field.startswith("_") and not callable(default := getattr(theirs, field)):
            assert getattr(mine, field) == (int(default) if hasattr(default, "value") else default)


def test_every_public_name_is_one_of_onnx_runtimes():
    for name in ("InferenceSession", "IOBinding", "OrtValue", "RunOptions", "SessionOptions"):
        assert {item for item in dir(getattr(ours, name)) if item[0] != "_"} <= set(dir(getattr(real, name)))
    for name in ("ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel", "OrtAllocatorType", "OrtMemType"):
        theirs = getattr(real, name).__members__
        assert getattr(ours, name).__members__ == {member: int(number) for member, number in theirs.items()}
    for name, item in vars(real.capi.onnxruntime_pybind11_state).items():
        if isinstance(item, type) and issubclass(item, Exception):
            assert issubclass(getattr(ours.capi.onnxruntime_pybind11_state, name), fw.Error)


def test_the_attributes_that_packages_read(tmp_path, sessions):
    onnx.save(model(), path := tmp_path / "model.onnx")
    for mine, theirs in (sessions, (ours.InferenceSession(path), real.InferenceSession(path))):
        for name in ("_model_path", "_model_bytes", "_providers", "_provider_options"):
            assert getattr(mine, name) == getattr(theirs, name)
        assert mine.end_profiling() == theirs.end_profiling()


def test_sizes_keep_the_names_of_the_file():
    proto = parse("(float[a, ?, 3, b] x) => (float[a, ?, c, d] y, z) { y = Relu(x) z = Neg(x) }")
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "?"
    proto.graph.output[0].type.tensor_type.shape.dim[0].dim_param = "?"
    proto.graph.input[0].type.tensor_type.shape.dim[1].dim_value = -1
    proto.graph.output.pop()
    described = []
    for engine in (ours, real):
        fixed = engine.SessionOptions()
        fixed.add_free_dimension_override_by_name("b", 7)
        made = [engine.InferenceSession(proto.SerializeToString(), options) for options in (None, fixed)]
        described.append([ports(session.get_inputs() + session.get_outputs()) for session in made])
    assert described[0] == described[1]


def test_a_size_that_only_the_compiler_finds_fixed_keeps_its_name():
    text = "(float[n, 3, h, w] x, float[n, 3, p, q] like) => (float[a, b, c, d] y)"
    proto = parse(text + "{ sizes = Shape(like) chosen = Abs(sizes) copy = Reshape(x, chosen) y = Relu(copy) }")
    mine, theirs = (engine.InferenceSession(proto.SerializeToString()) for engine in (ours, real))
    assert mine.model.outputs["y"].shape[1] == 3
    assert ports(mine.get_outputs()) == ports(theirs.get_outputs())


def terminated(engine, session):
    options = engine.RunOptions()
    options.terminate = True
    session.run(None, FEED, options)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda engine, session: engine.InferenceSession("absent.onnx"),
        lambda engine, session: engine.InferenceSession(b"<html>"),
        lambda engine, session: engine.InferenceSession(3),
        lambda engine, session: engine.SessionOptions().get_session_config_entry("absent"),
        lambda engine, session: session.run(["z"], FEED),
        lambda engine, session: session.run(None, {"x": FEED["x"]}),
        lambda engine, session: session.run(None, FEED | {"other": FEED["x"]}),
        lambda engine, session: session.run(None, FEED | {"x": normal(3, 5)}),
        lambda engine, session: session.run_with_iobinding(session.io_binding()),
        lambda engine, session: engine.OrtValue.ortvalue_from_numpy(normal(3), "cuda"),
        lambda engine, session: engine.OrtValue.ortvalue_from_numpy(normal(3)).update_inplace(normal(4)),
        terminated,
    ],
)
def test_mistakes_raise_the_same_classes(mistake, sessions):
    with pytest.raises(Exception) as theirs:  # noqa: B017
        mistake(real, sessions[1])
    with pytest.raises(getattr(ours, theirs.typename, theirs.type)):
        mistake(ours, sessions[0])


def test_run_async(sessions):
    answers = queue.Queue()
    for feed in (FEED, FEED | {"x": normal(3, 5)}):
        sessions[0].run_async(["y"], feed, lambda *answer: answers.put(answer), "mine")
        results, user_data, message = answers.get()
        assert (user_data, bool(message), len(results)) == ("mine", feed is not FEED, feed is FEED)
        for result in results:
            assert_close(result, sessions[1].run(["y"], FEED)[0])


def test_fewer_outputs_compute_only_those(tmp_path):
    text = "(float[n] x, int64 i) => (y, z, w) { y = Neg(x) z = Gather(x, i) w = Abs(x) }"
    onnx.save(parse(text), path := tmp_path / "model.onnx")
    session, feed = ours.InferenceSession(path), {"x": normal(3), "i": np.array(9)}
    assert_close(session.run(["y"], feed)[0], -feed["x"])
    with pytest.raises(ours.InvalidArgument, match="out of range"):
        session.run(None, feed)
    onnx.save(parse(text.replace("Abs", "Exp")), path)
    assert_close(session.run(["w"], feed | {"i": np.array(0)})[0], abs(feed["x"]))


def test_saved_state_is_ignored(tmp_path):
    graph = fw.load(parse("(float[2] x, float[2] h) => (y, hn) { y = Neg(h) hn = Add(x, h) }"), state={"h": "hn"})
    fw.save(graph, path := tmp_path / "model.onnx")
    assert ports(ours.InferenceSession(path).get_inputs()) == ports(real.InferenceSession(path).get_inputs())
