"""Random tree ensembles, in the manner of `layers.py`. ONNX Runtime is their oracle."""

import numpy as np
from classical_models import EDGES, ml_node, numbered_trees
from fuzzing.estimates import TOLERANCE, Estimate
from fuzzing.layers import Case, Layer, pick
from support import run_onnxruntime

import fusewright as fw


def forest(random):
    count, depth, targets = pick(random, 1, 7, 43, 120), pick(random, 1, 4, 9), pick(random, 2, 3, 10)
    trees = numbered_trees(random, "target", count, depth, 5, lambda tree: [(tree % targets, random.uniform(-1, 1))])

    def model(x):
        return ml_node("TreeEnsembleRegressor", np.float32(x), n_targets=targets, **trees)

    node = fw.load(model(np.zeros((1, 5)))[0]).nodes[-1]
    layer = Layer(
        f"forest({count}, {depth}, {targets})",
        lambda x: node.with_inputs([x]).output,
        lambda x: Estimate.of(run_onnxruntime(*model(x.exact))[0], TOLERANCE * count),
    )
    sizes = {"rows": (1, pick(random, 1, 5, 75, 700))}
    return Case(layer, [("rows", 5)], sizes, lambda random, shape: np.float32(random.choice(EDGES, shape)))


FAMILIES = [forest]
