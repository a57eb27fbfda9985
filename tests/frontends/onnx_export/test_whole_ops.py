import onnx
import pytest
from single_node import fixed, single_node
from support import assert_close, normal, run_onnxruntime

import fusewright as fw


@pytest.mark.parametrize(
    ("op_type", "others", "options"),
    [
        ("TopK", (fixed([2]),), {"outputs": 2, "largest": 0}),
        ("GridSample", (normal(1, 3, 3, 2),), {"opset": 16, "mode": "bicubic", "padding_mode": "border"}),
        ("GridSample", (normal(1, 3, 3, 2),), {"opset": 20, "align_corners": 1}),
        ("DynamicQuantizeLinear", (), {"outputs": 3}),
    ],
)
def test_one_node_is_saved_as_one(tmp_path, op_type, others, options):
    model, feed = single_node(op_type, normal(1, 2, 4, 99), *others, **options)
    fw.save(fw.optimize(fw.load(model)), tmp_path / "saved.onnx")
    saved = onnx.load(tmp_path / "saved.onnx")
    assert [node.op_type for node in saved.graph.node] == [op_type]
    for got, want in zip(run_onnxruntime(saved, feed), run_onnxruntime(model, feed), strict=True):
        assert_close(got, want)
