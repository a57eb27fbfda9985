import pickle
import subprocess
import sys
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


def test_bytes_and_protos_use_the_cache(monkeypatch):
    proto = parse("(float[n] x) => (y) { y = Mul(x, c) }", c=3.0)
    fw.compile(proto)
    assert fw.compile(parse("(float[n] x) => (y) { y = Mul(x, c) }", c=4.0))(np.ones(1, np.float32)) == 4
    monkeypatch.setattr(api, "load", None)
    assert fw.compile(proto)(np.ones(1, np.float32)) == 3
    assert ours.InferenceSession(proto.SerializeToString()).run(None, {"x": [1]}) == [3]


def test_install_takes_the_name():
    script = (
        "import fusewright.onnxruntime; fusewright.onnxruntime.install()\n"
        "import importlib.util; assert importlib.util.find_spec('onnxruntime')\n"
        "from onnxruntime import InferenceSession; print(InferenceSession.__module__)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "fusewright.onnxruntime"
