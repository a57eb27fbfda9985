"""External data, and what a save leaves on disk."""

import errno
import os

import ml_dtypes
import numpy as np
import onnx
import pytest
from support import assert_close, normal, run, run_onnxruntime

import fusewright as fw
from fusewright import ops
from fusewright.frontends.onnx_export import files, to_proto

X, WEIGHTS = normal(2, 40), normal(40, 50)
CODES = (np.arange(40 * 50).reshape(40, 50) % 15 - 7).astype(ml_dtypes.int4)
EXPECTED = X @ WEIGHTS + X @ (CODES.astype(np.float32) / 2)


@pytest.fixture
def graph():
    x = ops.input("x", ["batch", 40])
    return fw.Graph([x], x @ np.asfortranarray(WEIGHTS) + x @ ops.dequantize(CODES, np.float32(0.5)))


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setattr(files, "LARGEST_MESSAGE_BYTES", 5000)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_small_model_is_one_file(graph, tmp_path):
    fw.save(graph, str(tmp_path / "model.onnx"))
    assert contents(tmp_path) == {"model.onnx": to_proto(graph).SerializeToString()}


def test_weights_past_the_limit_are_external(graph, tmp_path, small_limit):
    path = tmp_path / "model[1].onnx"
    fw.save(graph, path)
    onnx.checker.check_model(path, full_check=True)
    assert path.stat().st_size < 1000
    assert_close(run_onnxruntime(path, {"x": X})[0], EXPECTED)
    with pytest.raises(fw.Error, match="external data"):
        to_proto(graph)


def test_saving_over_the_file_that_holds_the_weights(graph, tmp_path, small_limit):
    path, bystander = tmp_path / "model[1].onnx", tmp_path / "model[1].onnx.0123abcd.data"
    bystander.write_text("not ours")
    fw.save(graph, path)
    path.chmod(0o640)
    loaded, mode = fw.load(path), path.stat().st_mode
    fw.save(loaded, path)
    assert len(contents(tmp_path)) == 3 and bystander.exists() and path.stat().st_mode == mode
    assert_close(run_onnxruntime(path, {"x": X})[0], EXPECTED)
    assert_close(run(loaded, {"x": X}, "interpreter")[0], EXPECTED)


@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize("problem", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failed_save_changes_nothing(graph, tmp_path, small_limit, monkeypatch, step, problem):
    path = tmp_path / "model.onnx"
    fw.save(graph, path)
    before, loaded = contents(tmp_path), fw.load(path)

    def fail(*arguments):
        raise problem

    monkeypatch.setattr(os, step, fail)
    with pytest.raises(fw.Error if isinstance(problem, OSError) else KeyboardInterrupt):
        fw.save(loaded, path)
    assert contents(tmp_path) == before


def test_bad_arguments_are_refused(graph, tmp_path):
    (tmp_path / "folder").mkdir()
    for path in (tmp_path / "missing" / "model.onnx", tmp_path / "folder"):
        with pytest.raises(fw.Error, match="cannot write"):
            fw.save(graph, path)
    with pytest.raises(fw.Error, match="only a Graph"):
        fw.save("model.onnx", tmp_path / "model.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]
