import numpy as np
import pytest
from single_node import assert_like_onnxruntime, fixed, integers, results_of
from support import assert_close, normal

import fusewright as fw

TIES = integers(0, 4, 3, 7).astype(np.float32)


@pytest.mark.parametrize(("largest", "count"), [(1, fixed([1])), (0, fixed([1])), (1, [3]), (0, [0])])
def test_top_k_prefers_the_first_of_equals(target, largest, count):
    assert_like_onnxruntime(target, "TopK", TIES, count, outputs=2, largest=largest)


def test_top_k_takes_an_attribute_before_opset_10():
    assert_like_onnxruntime("interpreter", "TopK", TIES, outputs=2, opset=9, k=2, axis=0)


def test_top_k_refuses_more_than_there_is(target):
    with pytest.raises(fw.Error, match="at most"):
        results_of(target, "TopK", TIES, [8], outputs=2)


@pytest.mark.parametrize("x", [TIES, np.zeros((2, 3), bool), np.zeros((0, 3), np.int32)])
def test_non_zero(target, x):
    assert_like_onnxruntime(target, "NonZero", x, symbolic=(0, 1))


def test_compress_with_a_short_condition(target):
    assert_like_onnxruntime(target, "Compress", TIES, [False, True, True], axis=-1)


@pytest.mark.parametrize("options", [{}, {"sorted": 0}, {"axis": 1}, {"axis": 1, "sorted": 0}])
def test_unique(target, options):
    assert_like_onnxruntime(target, "Unique", integers(0, 3, 2, 14), outputs=4, symbolic=(0, 1), **options)


def test_unique_counts_nans_as_one(target):
    values, _, _, counts = results_of(target, "Unique", np.float32([np.nan, 1, np.nan]), outputs=4)
    assert_close(values, np.float32([1, np.nan]))
    assert_close(counts, [1, 2])


@pytest.mark.parametrize(("centred", "threshold"), [(0, None), (1, np.float32([0.2])), (0, np.float32([9]))])
def test_non_max_suppression(target, centred, threshold):
    boxes, scores = np.abs(normal(2, 40, 4)), normal(2, 3, 40).round(1)
    inputs = boxes, scores, [9], np.float32([0.1]), threshold
    assert_like_onnxruntime(target, "NonMaxSuppression", *inputs, center_point_box=centred, symbolic=(0,))


def test_one_hot_wraps_once(target):
    assert_like_onnxruntime(target, "OneHot", [[-5, -1], [2, 4]], np.int64(4), np.float32([3, 7]), axis=1)


@pytest.mark.parametrize("opset", [11, 13])
def test_hardmax_flattens_before_opset_13(target, opset):
    assert_like_onnxruntime(target, "Hardmax", normal(2, 3, 4), axis=1, opset=opset)


@pytest.mark.parametrize(("largest", "dtype"), [(1, np.float32), (0, np.int32)])
@pytest.mark.parametrize(("length", "symbolic"), [(403, ()), (7, (0,))])
def test_top_k_of_long_axes_with_ties(target, largest, dtype, length, symbolic):
    x = integers(0, 150, length, 3, dtype=dtype)
    assert_like_onnxruntime(target, "TopK", x, fixed([6]), outputs=2, axis=0, largest=largest, symbolic=symbolic)


def test_top_k_never_picks_its_padding(target):
    x = np.full(99, -np.inf, np.float32)
    x[98] = np.nan
    assert_close(results_of(target, "TopK", x, fixed([3]), outputs=2)[1], [98, 0, 1])
