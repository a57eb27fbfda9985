"""An op of the source that takes many primitives is saved as that op again."""

import numpy as np
import onnx
import pytest
from onnx_text import parse
from single_node import fixed, integers, single_node
from support import assert_close, normal, run, run_onnxruntime

import fusewright as fw
from fusewright.frontends.onnx_export import to_proto

IMAGE, BOXES, SCORES = normal(2, 4, 6, 6), np.abs(normal(1, 30, 4)), normal(1, 3, 30)
REGIONS = np.float32([[0, 0, 5, 5], [1, 2, 2, 4]])
LIMITS = fixed([5]), fixed([0.3], np.float32)
CASES = [
    ("TopK", (normal(2, 99), fixed([2])), {"outputs": 2, "largest": 0}),
    ("GridSample", (IMAGE, normal(2, 3, 3, 2)), {"opset": 16, "mode": "bicubic", "padding_mode": "border"}),
    ("GridSample", (IMAGE, normal(2, 3, 3, 2)), {"opset": 20, "align_corners": 1}),
    ("DynamicQuantizeLinear", (IMAGE,), {"outputs": 3}),
    ("NonMaxSuppression", (BOXES, SCORES, *LIMITS), {"center_point_box": 1}),
    ("NonMaxSuppression", (BOXES, SCORES, *LIMITS, fixed([9], np.float32)), {}),
    ("Unique", (integers(0, 5, 20),), {"outputs": 4, "sorted": 0}),
    ("Unique", (integers(0, 2, 2, 9),), {"axis": 1}),
    ("RoiAlign", (IMAGE, REGIONS, [1, 0]), {"output_height": 2, "sampling_ratio": 0}),
    ("MaxRoiPool", (IMAGE, np.float32([[1, 0, 0, 5, 5]])), {"pooled_shape": [2, 2]}),
    ("MaxPool", (IMAGE,), {"outputs": 2, "kernel_shape": [3, 3]}),
    ("AffineGrid", (normal(2, 2, 3), fixed([2, 1, 3, 4])), {"opset": 20}),
    ("Col2Im", (normal(1, 4, 9), fixed([4, 4]), fixed([2, 2])), {}),
    ("Det", (IMAGE,), {}),
    ("SpaceToDepth", (IMAGE,), {"blocksize": 2}),
    ("ScatterND", (IMAGE, [[1, 2]], normal(1, 6, 6)), {"reduction": "max"}),
    ("Hardmax", (IMAGE,), {"opset": 11, "axis": 1}),
]


@pytest.mark.parametrize(("op_type", "inputs", "options"), CASES)
def test_one_node_is_saved_as_one(op_type, inputs, options):
    model, feed = single_node(op_type, *inputs, symbolic=(0,), **options)
    saved = to_proto(fw.optimize(fw.load(model)))
    assert [node.op_type for node in saved.graph.node] == [op_type]
    for got, want in zip(run_onnxruntime(saved, feed), run_onnxruntime(model, feed), strict=True):
        assert_close(got, want)


@pytest.mark.parametrize(("case", "opset"), [(CASES[-1], 13), (CASES[8], 13), (CASES[4], 10), (CASES[4], 21)])
def test_another_opset_keeps_the_meaning(case, opset):
    model, feed = single_node(case[0], *case[1], **case[2])
    saved = to_proto(fw.load(model), opset=opset)
    onnx.checker.check_model(saved, full_check=True)
    assert_close(run_onnxruntime(saved, feed)[0], run_onnxruntime(model, feed)[0])


@pytest.mark.parametrize("threshold", [0, 9])
def test_what_follows_a_selection_copes_with_finding_nothing(target, threshold):
    text = """(float[1, 30, 4] boxes, float[1, 3, 30] scores) => (y, places) {
        rows = NonMaxSuppression(boxes, scores, limit, overlap, threshold)
        column = Slice(rows, two, three, one)
        y = Gather<axis = 1>(boxes, column)
        large = Greater(y, overlap)
        places = NonZero(large)
    }"""
    model = parse(text, limit=[5], overlap=[0.3], threshold=[float(threshold)], one=[1], two=[2], three=[3])
    feed, graph = {"boxes": BOXES, "scores": SCORES}, fw.optimize(fw.load(model))
    got = run_onnxruntime(to_proto(graph), feed) if target == "interpreter" else run(graph, feed, target)
    for pair in zip(got, run_onnxruntime(model, feed), strict=True):
        assert_close(*pair)
