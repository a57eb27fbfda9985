"""Models with host nodes, which remember what they worked out for the shapes of earlier calls."""

import pickle

import numpy as np
import pytest
from onnx_text import parse
from support import normal

import fusewright as fw
from fusewright import ops
from fusewright.errors import InputError
from fusewright.ir import TensorType


@pytest.fixture(scope="module")
def model():
    x, words = ops.input("x", ["n", 2]), ops.input("words", ["n"], object)
    (lengths,) = ops.opaque(words, kind="len", types=[TensorType(np.float32, words.shape)], run=_lengths)
    scaled = ops.relu(x) * ops.unsqueeze(lengths, 1)
    word = ops.gather(words, ops.argmax(scaled, axis=1, keepdims=False))
    return fw.compile(fw.Graph([x, words], {"word": word, "twice": scaled + 1, "a": scaled, "b": scaled}))


def _lengths(words):
    return [[*map(len, words)][:3]]


def feed(count):
    return {"x": np.float32([[1, 2]] * count), "words": np.array(["a", "bb", "ccc", "d"][:count], object)}


def test_compiled_nodes_around_host_nodes_share_a_part(model):
    assert len(model.parts) == 1


def test_each_call_has_its_own_sizes_and_results(model):
    for count in (2, 3, 2, 3):
        results = model.run(feed(count))
        assert results["word"].tolist() == ["bb"] * count
        assert results["a"].tolist() == [[1, 2], [2, 4], [3, 6]][:count]
        assert not np.shares_memory(results["a"], results["b"])


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (feed(2) | {"x": np.zeros((2, 2))}, "got float64"),
        (feed(2) | {"x": normal(3, 2)}, "makes n = 3"),
        (feed(2) | {"y": 1}, "no input 'y'"),
        (feed(1), "index 1 is out of range"),
        (feed(4), r"gave the shape \[3\]"),
    ],
)
def test_errors_after_a_good_call(model, wrong, message):
    model.run(feed(2))
    for _ in range(2):
        with pytest.raises(InputError, match=message):
            model.run(wrong)


@pytest.mark.parametrize("count", [1, 3, 20])
def test_zip_map(count):
    labels = list(range(count, 0, -1))
    text = f"(float[n, {count}] x) => (y) {{ y = ai.onnx.ml.ZipMap<classlabels_int64s = {labels}>(x) }}"
    x = normal(4, count)
    rows = (model := fw.compile(parse(text, domains=["ai.onnx.ml"])))(x)
    assert pickle.loads(pickle.dumps(model))(x) == rows
    assert [[*row.items()] for row in rows] == [[*zip(labels, row, strict=True)] for row in x.tolist()]
