import numpy as np
import pytest
from single_node import assert_like_onnxruntime, fixed, results_of, single_node
from support import assert_close, normal

import fusewright as fw

IMAGE = normal(1, 2, 6, 10)
COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


def scales(*spatial):
    return fixed([1, 1, *spatial], np.float32)


@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
@pytest.mark.parametrize("factors", [(2, 4), (0.5, 1.75)])
def test_nearest(coordinates, rounding, factors):
    options = {"coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    assert_like_onnxruntime("interpreter", "Resize", IMAGE, None, scales(*factors), symbolic=(2, 3), **options)


@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_interpolation(coordinates, mode):
    options = {"coordinate_transformation_mode": coordinates, "mode": mode}
    assert_like_onnxruntime("interpreter", "Resize", IMAGE, None, scales(1.3, 0.7), **options)
    assert_like_onnxruntime("interpreter", "Resize", IMAGE, None, None, fixed([1, 2, 1, 13]), **options)


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "nearest"},
        {"mode": "linear"},
        {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5},
        {"mode": "linear", "antialias": 1},
        {"mode": "linear", "keep_aspect_ratio_policy": "not_smaller"},
    ],
)
def test_sizes_known_only_at_run_time(target, options):
    assert_like_onnxruntime(target, "Resize", IMAGE, None, None, [9, 4], axes=[2, 3], symbolic=(2, 3), **options)


def test_a_scale_that_float32_rounds_down_keeps_its_meant_size(target):
    assert_like_onnxruntime(target, "Resize", IMAGE, None, scales(1, 0.7), symbolic=(3,))
    assert_like_onnxruntime(target, "Resize", IMAGE, None, np.float32([1, 1, 1, 0.7]))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_opsets(mode):
    assert_like_onnxruntime("interpreter", "Upsample", IMAGE, opset=7, mode=mode, scales=[1.0, 1.0, 2.0, 1.5])
    assert_like_onnxruntime("interpreter", "Upsample", IMAGE, scales(3, 2), opset=9, mode=mode)
    assert_like_onnxruntime("interpreter", "Resize", IMAGE, scales(1.5, 0.6), opset=10, mode=mode)


def test_empty_inputs_stand_for_absent_ones(target):
    nothing, options = fixed([], np.float32), {"coordinate_transformation_mode": "tf_half_pixel_for_nn"}
    assert_like_onnxruntime(target, "Resize", IMAGE, nothing, nothing, fixed([1, 2, 4, 7]), opset=11, **options)


def test_integers_are_rounded(target):
    (got,) = results_of(target, "Resize", np.uint8([0, 255]), None, None, fixed([4]), mode="linear")
    assert_close(got, np.uint8([0, 64, 191, 255]))


def test_only_the_axes_that_change_are_resized():
    (node,) = fw.load(single_node("Resize", IMAGE, None, scales(1, 2), symbolic=(0, 2, 3))[0]).nodes
    assert (node.attributes["axes"], node.inputs[1]) == ((3,), None)


@pytest.mark.parametrize("inputs", [(None, None, None), (None, scales(1, -1)), (None, scales(2))])
def test_bad_scales_are_refused(inputs):
    with pytest.raises(fw.Error, match="scales"):
        fw.load(single_node("Resize", IMAGE, *inputs)[0])
