"""Random graphs must give the same values every way they can run. `FUSEWRIGHT_SEEDS=0:5000` runs many more."""

import os

import numpy as np
import pytest
import random_steps  # noqa: F401 (it fills the table of steps)
from random_graphs import RandomGraph

import fusewright as fw

SEEDS = range(*map(int, os.environ.get("FUSEWRIGHT_SEEDS", "0:8").split(":")))


def assert_all_close(got, want, way):
    for position, (array, wanted) in enumerate(zip(got.values(), want, strict=True)):
        assert (array.shape, array.dtype) == (wanted.shape, wanted.dtype), f"{way}, output {position}"
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1) if wanted.dtype == np.float32 else 0
        np.testing.assert_allclose(array, wanted, rtol=0, atol=2e-4 * scale, err_msg=f"{way}, output {position}")


@pytest.mark.parametrize("seed", SEEDS)
def test_every_way_agrees(seed, tmp_path):
    case = RandomGraph(seed)
    graph = fw.load(case.model)
    fw.save(fw.optimize(graph), tmp_path / "saved.onnx")
    ways = {
        "unoptimised": fw.compile(graph, target="interpreter", optimize=False),
        "optimised": fw.compile(graph, target="interpreter"),
        "saved": fw.compile(tmp_path / "saved.onnx", target="interpreter", optimize=False),
        "cpu": fw.compile(graph, strict=True),
    }
    # ONNX Runtime drops NaN in some ops, so the plain interpreter is the reference for that.
    poisoned = {name: array.copy() for name, array in case.feeds[0].items()}
    poisoned["x"].flat[seed % poisoned["x"].size] = np.nan
    pairs = [*zip(case.feeds, case.expected, strict=True), (poisoned, list(ways["unoptimised"].run(poisoned).values()))]
    for way, model in ways.items():
        for feed, want in pairs:
            assert_all_close(model.run(feed), want, way + ", with NaN" * (feed is poisoned))
