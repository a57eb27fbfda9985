"""What the layer fuzzer does not reach of the kernels that select and sample."""

import numpy as np
import pytest
from machines import check
from support import normal

import fusewright as fw
from fusewright import ops
from fusewright.errors import InputError
from fusewright.ops.sampling import align_regions


@pytest.mark.parametrize("channels", [1, 19])
@pytest.mark.parametrize("mode", ["avg", "max"])
def test_regions_that_are_empty_or_partly_outside(channels, mode):
    def pooled(x, *edges):
        return align_regions(x, np.zeros(12, np.int64), *edges, bins=(2, 7), samples=0, mode=mode)

    check(pooled, (1, channels, 9, 8), *(normal(4, 12) * 9 + 3), tolerance=1e-4)


def test_a_huge_region_takes_no_longer_than_the_image_needs():
    x = ops.input("x", (1, 3, 5, 5))
    edges = np.float32([[-1e9, 0], [-1e9, 0], [2e9, np.inf], [2e9, np.nan]])
    pooled = align_regions(x, np.zeros(2, np.int64), *edges, bins=(1, 1), samples=0, mode="avg")
    np.testing.assert_allclose(fw.compile(fw.Graph([x], pooled))(np.ones((1, 3, 5, 5), np.float32))[0], 0, atol=1e-9)


def test_an_empty_image_cannot_be_sampled():
    x = ops.input("x", (1, 2, "height", 4))
    model = fw.compile(fw.Graph([x], ops.grid_sample(x, normal(1, 3, 3, 2))))
    with pytest.raises(InputError, match="out of range"):
        model(np.zeros((1, 2, 0, 4), np.float32))


def test_a_single_point_of_each_of_several_images():
    check(ops.grid_sample, (3, 40, 2, 2), (3, 1, 1, 2))


@pytest.mark.parametrize("dtype", [np.bool_, np.float16, np.int16, np.float64])
def test_both_zeros_tie_and_nan_is_greatest(dtype):
    x = np.tile([0.0, -0.0, 3, np.nan if np.dtype(dtype).kind == "f" else 1, -0.0, -2], 70).astype(dtype)
    check(lambda x: [ops.argsort(x), ops.argmin(x, axis=0), ops.top_k(x, count=90, largest=False)[1]], x)
