"""The kernels of classical models are for the CPU, so here their ops run on the host."""

import numpy as np
import pytest
from classical_models import EDGES, ml_node, numbered_trees
from support import assert_close, run_onnxruntime

import fusewright as fw


def test_a_forest_is_walked_on_the_host():
    pytest.importorskip("torch")
    pytest.importorskip("triton")
    random = np.random.default_rng(0)
    trees = numbered_trees(random, "class", 5, 4, 3, lambda tree: [(tree % 3, random.normal())])
    x = np.float32(random.choice(EDGES, (9, 3)))
    options = {"classlabels_int64s": [4, 5, 6], "base_values": [0.1, 0.2, 0.3], "post_transform": "SOFTMAX"}
    source, feed = ml_node("TreeEnsembleClassifier", x, **options, **trees)
    model = fw.compile(source, target="cuda")
    assert [label.split()[0] for label in model.host_nodes] == ["walk_trees"]
    for got, want in zip(model.run(feed).values(), run_onnxruntime(source, feed), strict=True):
        assert_close(got, want)
