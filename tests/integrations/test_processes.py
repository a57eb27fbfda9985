"""Every kind of compiled model goes to other processes."""

import multiprocessing
import pickle

import numpy as np
import pytest
from onnx_text import parse
from support import assert_close, normal, run_onnxruntime

import fusewright as fw
from fusewright import ops

MIXED = """(float[1, 4, side, side] x, string[count] words, int64 steps) => (y, joined, found) {
    near = LRN <size = 3> (x)
    pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (near)
    numbers = Cast <to = 1> (words)
    joined = StringConcat(words, words)
    found = NonZero(numbers)
    scale = ReduceSum(numbers)
    y = Loop(steps, "", pooled) <body = step (int64 i, bool go, float[?, ?, ?, ?] state) => (again, next) {
        again = Identity(go)
        scaled = Mul(state, scale)
        next = Softmax(scaled)
    }>
}"""
FEED = {"x": normal(1, 4, 7, 7), "words": np.array(["1.5", "0", "2"], object), "steps": np.array(3)}


def run_all(models):
    return [list(model.run(feed).values()) for model, feed in models]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods())))
def test_models_run_in_a_child(method):
    mixed, dense = parse(MIXED), parse("(float[n, 96] x) => (y) { y = MatMul(x, w) }", w=normal(96, 200))
    cases = [(mixed, FEED), (dense, {"x": normal(900, 96)})]
    models = [(fw.compile(model, target=target), feed) for target in ("cpu", "interpreter") for model, feed in cases]
    assert models[0][0].host_nodes
    run_all(models)
    with multiprocessing.get_context(method).Pool(1) as pool:
        results = pool.apply_async(run_all, (models,)).get(600)
    for outputs, (model, feed) in zip(results, cases * 2, strict=True):
        for got, want in zip(outputs, run_onnxruntime(model, feed), strict=True):
            assert_close(got, want)


def test_a_model_with_host_nodes_is_cached(monkeypatch):
    fw.compile(parse(MIXED))
    with pytest.raises(fw.Error, match="strict"):
        fw.compile(parse(MIXED), strict=True)
    monkeypatch.setattr(fw.api, "load", None)
    for got, want in zip(fw.compile(parse(MIXED)).run(FEED).values(), run_onnxruntime(parse(MIXED), FEED), strict=True):
        assert_close(got, want)


def test_a_long_graph_pickles():
    x = ops.input("x", ["n"], np.int64)

    def count_up():
        total = x
        for _ in range(3000):
            total = total + 1
        return total

    graph = fw.Graph([x], ops.if_else(ops.reduce_sum(x) > 0, count_up, lambda: x)[0] + count_up())
    model = pickle.loads(pickle.dumps(fw.compile(graph, target="interpreter", optimize=False)))
    assert_close(model(np.arange(3)), 2 * np.arange(3) + 6000)


def test_every_op_pickles():
    for op in (item for item in vars(ops).values() if isinstance(item, fw.ir.Op)):
        assert pickle.loads(pickle.dumps(op)) is op


def test_code_for_another_processor_is_refused():
    model = fw.compile(fw.load(parse("(float[n] x) => (y) { y = Relu(x) }")))
    model.executable.machine = type(model.executable.machine)(16, 32, triple="riscv64", processor="sifive-u74")
    with pytest.raises(fw.Error, match="compiled for sifive-u74"):
        pickle.loads(pickle.dumps(model))
