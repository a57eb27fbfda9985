import numpy as np
import pytest
from support import normal, run_onnxruntime
from tool_models import embedder

import fusewright as fw
from fusewright import ops
from fusewright.evaluate.samples import sample_inputs


def test_indices_cover_their_tables_and_masks_hide_nothing():
    feed = sample_inputs(fw.load(embedder(), shapes={"ids": (4, 200)}))
    assert set(feed["ids"].ravel()) == set(range(50))
    assert set(feed["kinds"].ravel()) == {0, 1}
    assert feed["mask"].all()
    assert run_onnxruntime(embedder(), feed)[0].shape == (4, 200, 4)


def test_the_seed_decides_the_values():
    graph = fw.load(embedder())
    assert np.array_equal(sample_inputs(graph, 3)["ids"], sample_inputs(graph, 3)["ids"])
    assert not np.array_equal(sample_inputs(graph, 3)["ids"], sample_inputs(graph, 4)["ids"])


def test_a_named_batch_is_one_wherever_it_stands():
    x = ops.input("x", ["time", "batch", 4])
    assert sample_inputs(fw.Graph([x], -x))["x"].shape == (16, 1, 4)


def test_an_image_gets_the_size_that_a_dense_layer_needs():
    x = ops.input("x", [None, 2, None, None])
    y = ops.reshape(ops.max_pool(x, window=2, strides=2), shape=(x.shape[0], -1)) @ normal(2 * 14 * 14, 3)
    assert sample_inputs(fw.Graph([x], y))["x"].shape == (1, 2, 28, 28)


def test_sizes_that_must_agree_do():
    past, new, total = (ops.input(name, [1, name]) for name in ("past", "new", "total"))
    graph = fw.Graph([past, new, total], ops.add(ops.concatenate(past, new, axis=1), total, broadcast="none"))
    feed = sample_inputs(graph)
    assert feed["past"].size + feed["new"].size == feed["total"].size


def test_integers_that_become_one_hot_take_every_class():
    x = ops.input("x", [200, 1], np.int64)
    assert set(sample_inputs(fw.Graph([x], ops.equal(x, np.arange(5, 9))))["x"].ravel()) == {5, 6, 7, 8}


def test_a_state_gets_the_batch_of_the_input_that_it_meets():
    x, state = ops.input("x", [None, 4]), ops.input("state", [2, None, 4])
    assert sample_inputs(fw.Graph([x, state], x + state))["state"].shape == (2, 1, 4)


def test_settings_roots_and_defaults():
    rate, x, bias = ops.input("rate", [], np.int64), ops.input("x", [99]), ops.input("bias", [1])
    (y,) = ops.if_else(ops.equal(rate, 16000), lambda: [ops.sqrt(x)], lambda: [x])
    feed = sample_inputs(fw.Graph([rate, x, bias], y + bias, defaults={"bias": normal(1)}))
    assert list(feed) == ["rate", "x"]
    assert feed["rate"] == 16000 and feed["x"].min() > 0


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.int8, np.int32, np.float16, np.float64, object])
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 2)])
def test_every_dtype_is_accepted(dtype, shape):
    x = ops.input("x", shape, dtype)
    graph = fw.Graph([x], x)
    assert fw.compile(graph, target="interpreter").run(sample_inputs(graph))["output"].shape == shape
