import numpy as np
import pytest
import torch
from single_node import assert_like_onnxruntime, fixed, integers, results_of
from support import assert_close, normal

IMAGES = normal(2, 4, 6, 8)
BOXES = np.float32([[0, 0, 15, 11], [3.2, 1.1, 4, 9.5], [-6, -4, 20, 5], [5, 5, 5, 5]])


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_grid_sample(mode, padding, align_corners):
    grid, options = normal(2, 3, 5, 2) * 1.5, {"mode": mode, "padding_mode": padding}
    want = torch.nn.functional.grid_sample(
        torch.tensor(IMAGES), torch.tensor(grid), align_corners=bool(align_corners), **options
    )
    (got,) = results_of("interpreter", "GridSample", IMAGES, grid, opset=16, align_corners=align_corners, **options)
    assert_close(got, want.numpy())


def test_grid_sample_in_three_dimensions(target):
    assert_like_onnxruntime(
        target, "GridSample", normal(2, 2, 3, 4, 5), normal(2, 2, 3, 2, 3), opset=20, symbolic=(0, 2)
    )


@pytest.mark.parametrize("align_corners", [0, 1])
def test_affine_grid(target, align_corners):
    assert_like_onnxruntime(target, "AffineGrid", normal(2, 2, 3), [2, 3, 4, 5], opset=20, align_corners=align_corners)


@pytest.mark.parametrize("options", [{"opset": 10, "sampling_ratio": 2}, {"opset": 16}, {"opset": 16, "mode": "max"}])
def test_roi_align(target, options):
    shape = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
    assert_like_onnxruntime(target, "RoiAlign", IMAGES, BOXES, [1, 0, 1, 0], symbolic=(0,), **shape, **options)


def test_max_roi_pool(target):
    boxes = np.hstack([np.float32([[1], [0], [1], [0]]), BOXES])
    assert_like_onnxruntime(target, "MaxRoiPool", IMAGES, boxes, pooled_shape=[2, 3], spatial_scale=0.5)


def test_deformable_convolution(target):
    inputs = IMAGES, normal(6, 2, 2, 3), normal(2, 24, 3, 6), normal(6), normal(2, 12, 3, 6)
    options = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 2], "group": 2, "offset_group": 2}
    assert_like_onnxruntime(target, "DeformConv", *inputs, **options)


@pytest.mark.parametrize(
    ("op_type", "others", "options"),
    [
        ("DepthToSpace", (), {"blocksize": 2, "opset": 9}),
        ("DepthToSpace", (), {"blocksize": 2, "mode": "CRD"}),
        ("SpaceToDepth", (), {"blocksize": 2}),
        ("CenterCropPad", ([9, 3],), {"axes": [2, -1]}),
        ("ReverseSequence", ([2, 1, 1, 2],), {}),
        ("LRN", (), {"size": 3, "alpha": 0.5}),
        ("LRN", (), {"size": 5, "alpha": 0.5, "beta": 0.3, "bias": 2.0}),
        ("LpNormalization", (), {"p": 1, "axis": 1}),
        ("MeanVarianceNormalization", (), {}),
        ("Trilu", (np.int64(-1),), {"upper": 0}),
    ],
)
def test_with_unknown_sizes(target, op_type, others, options):
    assert_like_onnxruntime(target, op_type, IMAGES, *others, symbolic=(2, 3), **options)


def test_columns_overlap_in_the_image(target):
    options = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 1]}
    assert_like_onnxruntime(target, "Col2Im", normal(2, 12, 9), fixed([5, 6]), fixed([2, 3]), **options)


def test_max_unpool(target):
    indices = np.random.default_rng(0).permutation(32)[:8].reshape(1, 2, 2, 2)
    assert_like_onnxruntime(target, "MaxUnpool", normal(1, 2, 2, 2), indices, kernel_shape=[2, 2], strides=[2, 2])


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_cross_entropy_of_pixels(target, reduction):
    inputs = IMAGES, integers(-1, 4, 2, 6, 8), np.abs(normal(4))
    assert_like_onnxruntime(target, "SoftmaxCrossEntropyLoss", *inputs, outputs=2, ignore_index=-1, reduction=reduction)
