import numpy as np
import pytest
from support import assert_close, normal, run, run_onnxruntime
from tool_models import cnn, embedder, parsed

import fusewright as fw
from fusewright import ops
from fusewright.frontends.onnx_runtime import record_values
from fusewright.tools import extract


@pytest.mark.parametrize(("inputs", "outputs"), [(["r1"], ["flat"]), (["Conv_c2"], ["Flatten_flat"])])
def test_a_part_gives_the_whole_models_values(inputs, outputs, tmp_path):
    values = record_values(cnn(), ["r1", "flat"], {"image": normal(2, 3, 8, 8)})
    fw.save(extract(fw.load(cnn()), inputs, outputs), tmp_path / "part.onnx")
    assert_close(run_onnxruntime(tmp_path / "part.onnx", {"r1": values["r1"]})[0], values["flat"])


def test_only_the_inputs_that_are_read_remain():
    graph = fw.load(embedder())
    assert [value.name for value in extract(graph, ["both"]).inputs] == ["mask", "both"]
    assert [value.name for value in extract(graph, outputs=["words"]).inputs] == ["ids"]


def test_sizes_that_were_formulas_become_the_parts_own():
    text = """g (float[1, 2, height, width] x) => (float[1, 2, ?] y) {
        pooled = MaxPool <kernel_shape = [3, 3], strides = [2, 2]> (x)
        y = Reshape(pooled, shape)
    }"""
    part = extract(fw.load(parsed(text, shape=np.int64([1, 2, -1]))), ["pooled"])
    pooled = normal(1, 2, 3, 5)
    assert_close(run(part, {"pooled": pooled}, "interpreter")[0], pooled.reshape(1, 2, 15))


def test_sizes_after_further_strides_follow_from_the_cut():
    x = ops.input("x", [1, 1, "width"])
    half = ops.max_pool(x, window=3, strides=2, low=1, high=1)
    half.name = "half"
    quarter = ops.max_pool(half, window=2, strides=2)
    part = extract(fw.Graph([x], ops.reshape(quarter, shape=(quarter.shape[2],))), ["half"])
    assert run(part, {"half": np.float32([[[1, 2, 4, 3, 9]]])}, "interpreter")[0].tolist() == [2, 4]
    with pytest.raises(fw.Error, match="width"):  # Two widths give each half, so the width itself is lost.
        extract(fw.Graph([x], ops.broadcast_to(ops.reduce_sum(half), shape=x.shape)), ["half"])


def test_a_size_that_depended_on_data_is_read_from_the_new_input():
    x = ops.input("x", [6])
    positions = ops.true_positions(x > 0)
    positions.name = "positions"
    part = extract(fw.Graph([x], ops.reshape(positions, shape=(positions.size, 1))), ["positions"])
    assert run(part, {"positions": np.int64([4, 5])}, "interpreter")[0].tolist() == [[4], [5]]


def test_a_size_that_the_part_cannot_know_is_an_error():
    x = ops.input("x", ["length"])
    total = ops.reduce_sum(x)
    total.name = "total"
    with pytest.raises(fw.Error, match="length"):
        extract(fw.Graph([x], ops.broadcast_to(total, shape=x.shape)), ["total"])


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"), [([], ["poled"], "pooled"), (["flat"], ["r1"], "not computed from .'flat'")]
)
def test_wrong_names(inputs, outputs, message):
    with pytest.raises(fw.Error, match=message):
        extract(fw.load(cnn()), inputs, outputs)
