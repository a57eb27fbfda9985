from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from scipy import stats
from single_node import single_node

import fusewright as fw

MANY = np.zeros((100, 200), np.float32)


@pytest.mark.parametrize(
    ("op_type", "inputs", "options", "dtype", "mean", "deviation"),
    [
        ("RandomNormal", (), {"shape": [100, 200], "mean": 3.0, "scale": 2.0}, np.float32, 3, 2),
        ("RandomNormalLike", (MANY,), {"dtype": 11}, np.float64, 0, 1),
        ("RandomUniform", (), {"shape": [100, 200], "low": -1.0, "high": 5.0}, np.float32, 2, 3**0.5),
        ("RandomUniformLike", (MANY,), {}, np.float32, 0.5, 12**-0.5),
        ("Bernoulli", (MANY + 0.2,), {}, np.float32, 0.2, 0.4),
        ("Multinomial", (np.log(np.float32([[4, 1]] * 100)),), {"sample_size": 200}, np.int32, 0.2, 0.4),
    ],
)
def test_a_seed_fixes_a_stream_of_the_right_distribution(target, op_type, inputs, options, dtype, mean, deviation):
    proto, feed = single_node(op_type, *inputs, seed=1.5, symbolic=(0,), **options)
    model, twin = (fw.compile(proto, target=target) for _ in range(2))
    first, second = model(*feed.values()), model(*feed.values())
    assert (first.shape, first.dtype) == (MANY.shape, dtype)
    np.testing.assert_allclose([first.mean(), first.std()], [mean, deviation], atol=deviation / 30)
    np.testing.assert_array_equal(twin(*feed.values()), first)
    assert (first != second).any()


@pytest.mark.parametrize(("op_type", "distribution"), [("RandomNormalLike", "norm"), ("RandomUniformLike", "uniform")])
def test_elements_follow_the_distribution_and_are_independent(op_type, distribution):
    proto, feed = single_node(op_type, MANY, seed=2.0)
    model = fw.compile(proto)
    first, second = (model(*feed.values()).ravel() for _ in range(2))
    assert stats.kstest(first, distribution).pvalue > 0.001
    assert np.abs(np.corrcoef([first, np.roll(first, 1), np.roll(first, 200), second]) - np.eye(4)).max() < 0.03
    np.testing.assert_allclose(fw.compile(proto, target="interpreter")(*feed.values()).ravel(), first, atol=1e-5)


def test_copies_without_a_seed_differ():
    proto, _ = single_node("RandomUniform", shape=[50])
    assert (fw.compile(proto)() != fw.compile(proto)()).any()


def test_a_saved_model_has_the_random_op_again(tmp_path):
    proto, feed = single_node("RandomNormalLike", MANY, seed=1.5, scale=2.0)
    fw.save(fw.optimize(fw.load(proto)), path := tmp_path / "saved.onnx")
    assert [node.op_type for node in onnx.load(path).graph.node] == ["RandomNormalLike"]
    np.testing.assert_array_equal(fw.compile(path)(*feed.values()), fw.compile(proto)(*feed.values()))


def test_a_model_with_noise_is_one_native_call():
    text = """g (float[9] x) => (float[9] y) {
        a = Exp(x)  n = RandomNormalLike(a)  b = Mul(a, n)  m = RandomUniformLike(b)  y = Add(b, m)
    }"""
    model = fw.compile(onnx.parser.parse_model('<ir_version: 9, opset_import: ["" : 19]> ' + text), strict=True)
    assert not model.host_nodes
    assert (model(np.zeros(9, np.float32)) != model(np.zeros(9, np.float32))).all()


def test_each_iteration_of_a_loop_draws_afresh(target):
    text = """g (int64 n) => (float[?, 5] y) {
        y = Loop(n, "") <body = b (int64 i, bool c) => (bool d, float[5] r) {
            d = Identity(c)  r = RandomUniform <shape = [5], seed = 3.0> ()
        }>
    }"""
    model = fw.compile(onnx.parser.parse_model('<ir_version: 9, opset_import: ["" : 19]> ' + text), target=target)
    assert len(np.unique(model(np.array(4)))) == 20


def test_concurrent_calls_share_one_seeded_sequence():
    proto, _ = single_node("RandomNormal", shape=[200_000], seed=4.0)
    model, twin = fw.compile(proto, threads=1), fw.compile(proto)
    with ThreadPoolExecutor(4) as pool:
        firsts = list(pool.map(lambda _: model()[0], range(40)))
    assert sorted(firsts) == sorted(twin()[0] for _ in range(40))


def test_c_for_a_microcontroller_refuses_noise(tmp_path):
    with pytest.raises(fw.Error, match="no source of random numbers"):
        fw.emit_c(single_node("RandomUniform", shape=[5])[0], tmp_path)
