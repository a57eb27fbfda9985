"""Inputs without a rank, and axes that share a name but not a size."""

import pickle

import numpy as np
import onnx
import pytest
from onnx_text import parse
from support import assert_close, normal

import fusewright as fw
from fusewright.targets import recompiling

WEIGHTS = normal(4, 3)


def without_rank():
    return parse("(float[] x) => (float[] y) { y = MatMul(x, weights) }", weights=WEIGHTS)


def cross_attention():
    text = """(float[sequence, 4] queries, float[sequence, 4] keys) => (y) {
        turned = Transpose(keys)
        y = MatMul(queries, turned)
    }"""
    return parse(text)


def test_an_input_without_a_rank_compiles_at_each_new_rank(target, tmp_path):
    onnx.save(without_rank(), path := tmp_path / "model.onnx")
    model = fw.compile(path, target=target)
    path.unlink()
    assert (list(model.inputs), list(model.outputs)) == (["x"], ["y"])
    for x in (normal(2, 4), normal(5, 4), normal(2, 1, 4), normal(4)):
        assert_close(model(x), x @ WEIGHTS)
    assert_close(pickle.loads(pickle.dumps(model))(normal(2, 4)), normal(2, 4) @ WEIGHTS)
    with pytest.raises(fw.Error, match=r"inputs \['x'\]"):
        model.run({})
    with pytest.raises(fw.Error, match="must equal"):
        model(normal(2, 5))


def test_load_still_asks_for_the_rank():
    with pytest.raises(fw.Error, match="'x' has no rank; give it one with shapes="):
        fw.load(without_rank())


def test_axes_of_one_name_may_differ(target, tmp_path):
    onnx.save(cross_attention(), path := tmp_path / "model.onnx")
    model = fw.compile(path, target=target)
    path.write_bytes(b"")
    for compiled in (model, pickle.loads(pickle.dumps(model))):
        for queries, keys in ((normal(3, 4), normal(7, 4)), (normal(2, 4), normal(2, 4, seed=1))):
            assert_close(compiled(queries, keys), queries @ keys.T)


def test_an_input_that_a_call_does_not_read_needs_no_second_compile(tmp_path, monkeypatch):
    text = """(float[batch, 4] x, float[batch, length, 4] cache, bool[1] use_cache, float[batch] unused) => (y) {
        y = If(use_cache) <
            then_branch = cached () => (total) { total = Add(x, cache) },
            else_branch = first () => (wide) { doubled = Add(x, x) wide = Unsqueeze(doubled, axes) }
        >
    }"""
    onnx.save(parse(text, axes=np.array([1])), path := tmp_path / "model.onnx")
    monkeypatch.setattr(recompiling, "LARGEST_KEPT_BYTES", 0)
    model, x = fw.compile(path), normal(2, 4)
    path.unlink()
    for placeholder in (normal(0, 0, 4), normal(1, 3, 4)):
        assert_close(model(x, placeholder, np.array([False]), normal(5)), 2 * x[:, None])
    assert_close(model(x, normal(2, 2, 4), np.array([True]), normal(5)), x + normal(2, 2, 4))
    with pytest.raises(fw.Error, match="another compile"):
        model(x, normal(1, 2, 4), np.array([True]), normal(2))


def test_sizes_that_the_ops_need_equal_are_still_checked():
    model = fw.compile(parse("(float[n] a, float[n] b) => (y) { y = Add(a, b) }"), target="interpreter")
    assert_close(model(normal(3), normal(1)), normal(3) + normal(1))
    with pytest.raises(fw.Error, match="broadcasting"):
        model(normal(3), normal(2))


def test_a_large_file_is_read_again_only_if_it_is_unchanged(tmp_path, monkeypatch):
    monkeypatch.setattr(recompiling, "LARGEST_KEPT_BYTES", 0)
    onnx.save(cross_attention(), path := tmp_path / "model.onnx")
    early, late = (fw.compile(path, target="interpreter") for _ in range(2))
    assert early(normal(3, 4), normal(7, 4)).shape == (3, 7)
    path.write_bytes(b"")
    assert early(normal(2, 4), normal(5, 4)).shape == (2, 5)
    np.testing.assert_array_equal(late(normal(2, 4), normal(2, 4)), early(normal(2, 4), normal(2, 4)))
    with pytest.raises(fw.Error, match="model.onnx has changed or gone"):
        late(normal(3, 4), normal(7, 4))
