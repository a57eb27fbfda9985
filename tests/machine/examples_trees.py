"""Trees of uneven depth, with a last list of walks that is not full."""

import numpy as np
from classical_models import EDGES, ml_node, numbered_trees
from variant_examples import example

import fusewright as fw


@example("tree_walk_list")
def _():
    random = np.random.default_rng(0)
    trees = numbered_trees(random, "target", 43, 11, 5, lambda tree: [(tree % 3, random.normal())])
    x = np.float32(random.choice(EDGES, (75, 5)))
    node = fw.load(ml_node("TreeEnsembleRegressor", x, n_targets=3, **trees)[0]).nodes[-1]
    return lambda x: node.with_inputs([x]).output, x
