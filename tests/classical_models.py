"""Models of one ai.onnx.ml node, random trees for them, and their comparison with ONNX Runtime."""

import numpy as np
from machines import MACHINES, THREADS
from onnx import helper, numpy_helper
from single_node import single_node
from support import assert_close, run, run_onnxruntime

import fusewright as fw
from fusewright.codegen.checked import checking
from fusewright.frontends.onnx_export import to_proto
from fusewright.targets.cpu import compile_for

MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ")
TRACKS_TRUE = "missing_value_tracks_true"
TINY = float(np.finfo(np.float32).smallest_subnormal)
EDGES = (-np.inf, -2.0, -1.0, -TINY, -0.0, 0.0, TINY, 0.5, 1.0, 1.0 + 2**-23, 2.0, 3.0, np.inf, np.nan)
"""Features and thresholds are drawn from these few, so that they are often equal."""


def ml_node(op_type, *inputs, version=3, symbolic=(0,), **attributes):
    """The model and its feed. An array is a list attribute, unless it is wrapped by `tensor`."""
    listed = {
        name: item.ravel().tolist() if isinstance(item, np.ndarray) else item for name, item in attributes.items()
    }
    outputs = 2 if op_type.endswith("Classifier") else 1
    model, feed = single_node(f"ai.onnx.ml:{op_type}", *inputs, outputs=outputs, symbolic=symbolic, **listed)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", version))
    return model, feed


def tensor(items, dtype):
    return numpy_helper.from_array(np.array(items, dtype))


def assert_like_onnxruntime(model, feed, machine="host", tolerance=1e-5):
    """On the interpreter, as generated code in checked mode, and saved again as the same op."""
    expected, graph = run_onnxruntime(model, feed), fw.optimize(fw.load(model))
    saved = to_proto(graph)
    assert model.graph.node[0].op_type in [node.op_type for node in saved.graph.node]
    results = [run(graph, feed, "interpreter"), run_onnxruntime(saved, feed)]
    if any(array.dtype == object for array in (*feed.values(), *expected)):
        results.append(run(graph, feed))
    else:
        with checking():
            results.append(compile_for(MACHINES[machine], graph, threads=THREADS[machine]).run(feed).values())
    for outputs in results:
        for got, want in zip(outputs, expected, strict=True):
            assert_close(got, want, tolerance)


def numbered_trees(random, prefix, trees, depth, features, votes):
    """The attributes of a classifier or regressor. `votes(tree)` gives one leaf's pairs of a target and a weight."""
    nodes, weights = [], []

    def grow(tree, first, remaining):
        place, number = len(nodes), len(nodes) - first
        nodes.append(None)
        if remaining == 0 or random.random() < 0.15:
            nodes[place] = tree, number, 0, "LEAF", 0.0, 0, 0, 0
            weights.extend((tree, number, int(target), float(weight)) for target, weight in votes(tree))
        else:
            test = int(random.integers(features)), str(random.choice(MODES)), float(random.choice(EDGES))
            children = grow(tree, first, remaining - 1), grow(tree, first, int(random.integers(remaining)))
            nodes[place] = tree, number, *test, *children, int(random.integers(2))
        return number

    for tree in range(trees):
        grow(tree, len(nodes), depth)
    names = ["treeids", "nodeids", "featureids", "modes", "values", "truenodeids", "falsenodeids", TRACKS_TRUE]
    return _columns("nodes", names, nodes) | _columns(prefix, ["treeids", "nodeids", "ids", "weights"], weights)


def _columns(prefix, names, rows):
    return {f"{prefix}_{name}": list(column) for name, column in zip(names, zip(*rows, strict=True), strict=True)}


def indexed_trees(random, trees, depth, features, targets, dtype):
    """The attributes of TreeEnsemble."""
    nodes, sets, leaves = [], [], []

    def grow(remaining):
        if remaining == 0:
            leaves.append(random.normal())
            return len(leaves) - 1, 1
        place, mode = len(nodes), int(random.choice([*range(7), 6, 6]))
        nodes.append(None)
        if mode == 6:
            sets.extend([*random.integers(-2, 4, random.integers(1, 7)), np.nan])
        test = int(random.integers(features)), int(random.integers(2))
        nodes[place] = mode, random.choice(EDGES), *test, *grow(remaining - 1), *grow(random.integers(remaining))
        return place, 0

    roots = [grow(depth)[0] for _ in range(trees)]
    names = ["modes", "splits", "featureids", TRACKS_TRUE, "truenodeids", "trueleafs", "falsenodeids", "falseleafs"]
    columns = _columns("nodes", names, nodes)
    return {
        **columns,
        **({"membership_values": tensor(sets, dtype)} if sets else {}),
        "nodes_modes": tensor(columns["nodes_modes"], np.uint8),
        "nodes_splits": tensor(columns["nodes_splits"], dtype),
        "leaf_weights": tensor(leaves, dtype),
        "leaf_targetids": random.integers(targets, size=len(leaves)),
        "tree_roots": roots,
        "n_targets": targets,
    }
