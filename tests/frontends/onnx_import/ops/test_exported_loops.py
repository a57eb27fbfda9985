"""Loops as exporters write them. Each must compile without host nodes, unless a test says otherwise."""

import numpy as np
import pytest
from onnx_text import assert_like_onnxruntime, parse
from support import assert_close, normal, run_onnxruntime

import fusewright as fw
from fusewright.frontends.onnx_export import to_proto

INTEGERS = {"zero": [0], "one": [1], "true": True}


@pytest.mark.parametrize("axis", [0, 1])
def test_repeat_interleave(target, axis):
    sizes, merged = ("one, count, four", [-1, 4]) if axis == 0 else ("four, one, count", [4, -1])
    text = f"""(float[{"n, 4" if axis == 0 else "4, n"}] x, int64[n] counts) => (y) {{
        length = Shape(counts)
        ones = ConstantOfShape<value = int64[1] {{1}}>(length)
        each_count = SplitToSequence(counts, ones)
        rows = SplitToSequence<axis = {axis}>(x, ones)
        empty = SequenceEmpty()
        parts = Loop(length, true, empty) <body = step (int64[1] i, bool go, seq(float[?, ?]) old) => (again, new) {{
            count = SequenceAt(each_count, i)
            row = SequenceAt(rows, i)
            spaced = Unsqueeze(row, after)
            sizes = Concat<axis = 0>({sizes})
            repeated = Expand(spaced, sizes)
            part = Reshape(repeated, merged)
            new = SequenceInsert(old, part)
            again = Identity(go)
        }}>
        y = ConcatFromSequence<axis = {axis}>(parts)
    }}"""
    model = parse(text, opset=17, **INTEGERS, four=[4], after=[axis + 1], merged=merged)
    feeds = [
        {"x": normal(len(c), 4).swapaxes(0, axis).copy(), "counts": c} for c in map(np.int64, ([2, 0, 3, 1, 0], [4]))
    ]
    assert_like_onnxruntime(model, *feeds, target=target)
    assert_close(run_onnxruntime(to_proto(fw.load(model)), feeds[0])[0], feeds[0]["x"].repeat(feeds[0]["counts"], axis))


def appending(element, results):
    text = f"""(float[2, 3] x, int64 steps) => (y, last) {{
        empty = SequenceEmpty()
        parts, last, each = Loop(steps, true, empty, x)
            <body = step (int64 i, bool go, seq(float) old, float[2, 3] h) => (again, new, next, total) {{
                next = Tanh(h)
                {element}
                new = SequenceInsert(old, element)
                total = ReduceSum(h)
                again = Identity(go)
            }}>
        {results}
    }}"""
    return parse(text, opset=17, **INTEGERS), *({"x": normal(2, 3), "steps": np.int64(steps)} for steps in (4, 1))


@pytest.mark.parametrize(
    "results",
    [
        "y = ConcatFromSequence<axis = 1, new_axis = 1>(parts)",
        "y = ConcatFromSequence<axis = -1, new_axis = 1>(parts)",
        "y = ConcatFromSequence<axis = -1>(parts)",
        "y = ConcatFromSequence<axis = 0>(parts)",
        "y = SequenceLength(parts)",
        "end = Constant<value_int = -1>() y = SequenceAt(parts, end)",
        "y = Identity(each)",
    ],
)
def test_a_loop_that_appends(target, results):
    assert_like_onnxruntime(*appending("element = Neg(next)", results), target=target)


@pytest.mark.parametrize(
    ("element", "results"),
    [
        ("element = Neg(next)", "y = Identity(parts)"),
        ("end = Unsqueeze(i, zero) element = Slice(next, zero, end)", "y = ConcatFromSequence<axis = 0>(parts)"),
        (
            "n = SequenceLength(old) f = Cast<to = 1>(n) element = Mul(next, f)",
            "y = ConcatFromSequence<axis = 0>(parts)",
        ),
    ],
)
def test_sequences_that_need_the_host(element, results):
    assert_like_onnxruntime(*appending(element, results), strict=False)


def test_pieces_of_unequal_length(target):
    text = """(float[6, 2] x, int64[n] lengths, int64 i) => (y) {
        parts = SplitToSequence(x, lengths)
        y = SequenceAt(parts, i)
    }"""
    feeds = ({"x": normal(6, 2), "lengths": np.int64([1, 3, 0, 2]), "i": np.int64(i)} for i in (1, 2, -1))
    assert_like_onnxruntime(parse(text), *feeds, target=target)


def test_crop_and_resize(target):
    """The bounds of one slice are the result of another, whose length of one is not evident."""
    text = """(float[2, 3, 8, 8] x, float[n, 8] boxes, int64[n] images) => (y) {
        count = Size(images)
        y = Loop(count, true) <body = step (int64[1] i, bool go) => (again, crop) {
            after = Add(i, one)
            box = Slice(boxes, i, after, zero)
            region = Squeeze(box, zero)
            first = Slice(images, i, after)
            last = Add(first, one)
            image = Slice(x, first, last, zero)
            resized = Resize<coordinate_transformation_mode = "tf_crop_and_resize", mode = "linear">(
                image, region, , sizes
            )
            crop = Squeeze(resized, zero)
            again = Identity(go)
        }>
    }"""
    boxes = np.float32([[0, 0, 0.1, 0.2, 1, 1, 0.7, 0.9], [0, 0, 0.5, 0, 1, 1, 1, 0.4]])
    feed = {"x": normal(2, 3, 8, 8), "boxes": boxes, "images": np.int64([1, 0])}
    assert_like_onnxruntime(parse(text, opset=15, **INTEGERS, sizes=[1, 3, 4, 5]), feed, target=target)
