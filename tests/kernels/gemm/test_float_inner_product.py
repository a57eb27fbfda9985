"""The float inner product is about as accurate as the plain sum, and steps aside where it would not be."""

import numpy as np
import pytest
from fuzzing import estimates
from fuzzing.estimates import Estimate
from machines import MACHINES
from support import normal

import fusewright as fw
from fusewright.codegen.checked import checking
from fusewright.machine.variants import counting, overriding
from fusewright.targets.cpu import compile_for

ROWS, DEPTH, COLUMNS = 43, 385, 100
CHANNEL_SIZES = 10 ** normal(DEPTH)
UNEVEN_WEIGHTS = normal(DEPTH, COLUMNS) * CHANNEL_SIZES[:, None] * 10 ** (2 * normal(COLUMNS))


def multiply(array, weights, skip=()):
    """The product, and how many tiles took the inner product."""
    x = fw.ops.input("x", array.shape)
    with counting() as counts, checking(), overriding(["float_inner_product"]):
        model = compile_for(MACHINES["avx512"], fw.Graph([x], x @ weights), frozenset(skip), threads=2)
        result = model(array.astype(np.float32))
    return result, counts["float_inner_product"]


@pytest.mark.parametrize(
    "change",
    [lambda x: x, lambda x: x.clip(0), lambda x: x + 1000, lambda x: x**3, lambda x: x * 10 ** (4 * normal(ROWS, 1))],
    ids=["normal", "rectified", "offset", "heavy tails", "uneven rows"],
)
def test_it_is_about_as_accurate_as_the_plain_sum(change):
    x = change(normal(ROWS, DEPTH)) / CHANNEL_SIZES
    exact, sizes = x.astype(np.float64) @ UNEVEN_WEIGHTS, np.abs(x) @ np.abs(UNEVEN_WEIGHTS)
    (fast, fast_tiles), (plain, plain_tiles) = (multiply(x, UNEVEN_WEIGHTS, skip) for skip in ([], ["lower.winograd"]))
    assert fast_tiles > 0 == plain_tiles
    assert np.linalg.norm((fast - exact) / sizes) < 2 * np.linalg.norm((plain - exact) / sizes)


@pytest.mark.parametrize("value", [0, 1e-30, 1e38, np.inf, -np.inf, np.nan])
def test_an_extreme_row_spoils_neither_itself_nor_its_neighbours(value):
    x, weights = normal(ROWS, DEPTH), normal(DEPTH, COLUMNS) / 100
    x[3, 7], x[20] = value, value * x[20].clip(-1, 1)
    result, tiles = multiply(x, weights)
    assert tiles > 0
    assert np.isfinite(result).all() == np.isfinite(value)
    with np.errstate(all="ignore"):
        estimates.matmul(Estimate.of(x), weights).judge(result)


def test_rows_of_one_element_pick_weights_exactly():
    np.testing.assert_array_equal(multiply(np.eye(ROWS, DEPTH), UNEVEN_WEIGHTS)[0], UNEVEN_WEIGHTS[:ROWS])


def test_whole_numbers_give_exact_sums():
    x, weights = np.rint(normal(ROWS, DEPTH) * 1000), np.rint(normal(DEPTH, COLUMNS) * 9)
    np.testing.assert_array_equal(multiply(x, weights)[0], x.astype(np.float64) @ weights)


def test_terms_that_are_all_zero_sum_to_zero():
    x, weights = normal(ROWS, DEPTH), normal(DEPTH, COLUMNS)
    weights[:200, 5], weights[:, 70], x[:, 200:] = 0, 0, 0
    result, tiles = multiply(x, weights)
    assert tiles > 0
    assert not result[:, [5, 70]].any()


def test_large_inputs_do_not_reach_a_column_that_masks_them():
    x, weights = normal(ROWS, DEPTH), normal(DEPTH, COLUMNS)
    weights[:60, 5] = 0
    x[:, :60] *= 1e6
    result, tiles = multiply(x, weights)
    assert tiles > 0
    estimates.matmul(Estimate.of(x), weights).judge(result)


@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_weights_that_are_not_finite_go_plainly(value):
    x, weights = normal(ROWS, DEPTH), normal(DEPTH, COLUMNS)
    weights[4, 9] = value
    result, tiles = multiply(x, weights)
    assert tiles == 0
    with np.errstate(all="ignore"):
        estimates.matmul(Estimate.of(x), weights).judge(result)
