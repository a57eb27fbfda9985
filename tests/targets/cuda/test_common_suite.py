"""ONNX's operator tests and the random graphs, with the same switches as on the other targets."""

import numpy as np
import pytest
from conformance.test_operators import cases, test_each_gap_names_a_test, test_operators  # noqa: F401
from fuzzing.test_random_graphs import SEEDS, assert_all_close
from random_graphs import RandomGraph

import fusewright as fw


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graphs(seed):
    case = RandomGraph(seed)
    model = fw.compile(case.model, target="cuda", strict=True)
    for feed, want in zip(case.feeds, case.expected, strict=True):
        assert_all_close(model.run(feed), want, "cuda")
    poisoned = {name: array.copy() for name, array in case.feeds[0].items()}
    poisoned["x"].flat[seed % poisoned["x"].size] = np.nan
    reference = fw.compile(case.model, target="interpreter", optimize=False)
    assert_all_close(model.run(poisoned), list(reference.run(poisoned).values()), "cuda, with NaN")
