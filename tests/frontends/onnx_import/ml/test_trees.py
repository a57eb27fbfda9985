import numpy as np
import pytest
from classical_models import EDGES, assert_like_onnxruntime, indexed_trees, ml_node, numbered_trees, tensor
from machines import MACHINES
from onnx_text import parse
from support import assert_close, normal, run, run_onnxruntime

import fusewright as fw
from fusewright.errors import Error
from fusewright.machine.variants import overriding

TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]
STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [0, 1, 2],
    "nodes_featureids": [1, 0, 0],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_values": [0.0, 0.0, 0.0],
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
    "target_treeids": [0, 0],
    "target_nodeids": [1, 2],
    "target_ids": [0, 0],
    "target_weights": [1.0, 2.0],
    "n_targets": 1,
}


def features(random, rows, count, dtype=np.float32):
    return (
        random.integers(-2, 4, (rows, count), dtype)
        if dtype == np.int64
        else random.choice(EDGES, (rows, count)).astype(dtype)
    )


@pytest.mark.parametrize("seed", range(12))
def test_random_regressors(seed):
    random = np.random.default_rng(seed)
    trees, depth, rows, targets = (
        int(random.choice(item)) for item in ([1, 2, 3, 9, 40], [1, 4, 11], [1, 5, 700], [1, 3, 19])
    )
    most = int(random.choice([1, 3, targets]))

    def votes(tree):
        return [(target, random.normal()) for target in {(tree + step) % targets for step in range(most)}]

    attributes = numbered_trees(random, "target", trees, depth, 7, votes)
    if most == targets:  # ONNX Runtime drops the base value of a target that gets no vote.
        attributes["base_values"] = normal(targets)
    model, feed = ml_node(
        "TreeEnsembleRegressor",
        features(random, rows, 7, [np.float32, np.float64][seed % 5 == 0]),
        symbolic=(0,) * int(random.integers(2)),
        n_targets=targets,
        aggregate_function=["SUM", "AVERAGE", "MIN", "MAX"][seed % 4],
        post_transform=str(random.choice(TRANSFORMS[:3])),
        **attributes,
    )
    with overriding(force=["tree_walk_list"] * int(random.integers(2))):
        assert_like_onnxruntime(model, feed, str(random.choice([*MACHINES])))


@pytest.mark.parametrize("seed", range(4))
def test_random_ensembles_with_sets(seed):
    random, dtype = np.random.default_rng(seed), [np.float32, np.float64][seed // 2]
    attributes = indexed_trees(random, 11, 5, 4, 1 + seed % 3, dtype)
    options = {"aggregate_function": seed % 4, "version": 5}
    x = random.choice([*range(-2, 4), np.nan], (90, 4)).astype(dtype)  # ONNX Runtime's sets hold only whole numbers.
    assert_like_onnxruntime(*ml_node("TreeEnsemble", x, **options, **attributes))


@pytest.mark.parametrize(("number", "expected"), [(0, [1.0, 0]), (1, [0.731059, 0.268941]), (2, [0.731059, 0.5])])
def test_sets_and_numbered_transforms_follow_the_specification(number, expected):
    sides = {"nodes_truenodeids": [0], "nodes_trueleafs": [1], "nodes_falsenodeids": [1], "nodes_falseleafs": [1]}
    branch = {"nodes_featureids": [0], "nodes_modes": tensor([6], np.uint8), "nodes_splits": tensor([0], np.float32)}
    leaves = {"leaf_targetids": [0, 1], "leaf_weights": tensor([1, 1], np.float32), "n_targets": 2}
    options = {"membership_values": tensor([0.5, 2, np.nan], np.float32), "post_transform": number, "version": 5}
    x = np.float32([[0.5], [2.5]])
    (got,) = run(*ml_node("TreeEnsemble", x, tree_roots=[0], **sides, **branch, **leaves, **options))
    assert_close(got, np.float32([expected, expected[::-1]]))


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_classifiers_of_several_classes(transform):
    labels = {"classlabels_strings": ["a", "b", "c"]} if transform == "SOFTMAX" else {"classlabels_int64s": [5, 2, 9]}
    random = np.random.default_rng(0)
    attributes = numbered_trees(random, "class", 10, 4, 5, lambda tree: [(tree % 3, random.normal())])
    x = features(random, 40, 5, np.int64 if transform == "NONE" else np.float32)
    options = {"post_transform": transform, "base_values": [0.1, 0.2, -0.3], **labels}
    assert_like_onnxruntime(*ml_node("TreeEnsembleClassifier", x, **options, **attributes))


def two_classes(scored, least, **options):
    random = np.random.default_rng(0)
    attributes = numbered_trees(random, "class", 8, 3, 5, lambda _: [(n, random.uniform(least, 0.1)) for n in scored])
    x = features(random, 40, 5)
    return ml_node("TreeEnsembleClassifier", x, classlabels_int64s=[4, 7], **options, **attributes)


@pytest.mark.parametrize(
    ("scored", "least", "options"),
    [
        (0, 0, {}),
        (0, -0.1, {"base_values": [-0.125]}),
        (0, -0.1, {"base_values": [-0.125], "post_transform": "LOGISTIC"}),
        (0, -0.1, {"post_transform": "SOFTMAX"}),
        (1, 0, {}),
    ],
)
def test_two_classes_with_one_score(scored, least, options):
    assert_like_onnxruntime(*two_classes([scored], least, **options))


@pytest.mark.parametrize(("scored", "transform"), [([0, 1], "NONE"), ([0], "LOGISTIC")])
def test_the_label_of_two_classes_is_the_likelier(scored, transform):
    """ONNX Runtime's labels contradict its own scores for these."""
    model, feed = two_classes(scored, 0, post_transform=transform)
    (labels, scores), expected = run(model, feed), run_onnxruntime(model, feed)[1]
    assert_close(scores, expected)
    assert_close(labels, np.array([4, 7])[expected.argmax(1)])


def test_thresholds_of_float64_are_not_rounded(target):
    exact = {"nodes_values_as_tensor": tensor([1 + 1e-12, 0, 0], np.float64), **STUMP}
    del exact["nodes_values"]
    x = np.array([[0, 1 + 1e-12], [0, 1 + 2e-12]])
    assert run(*ml_node("TreeEnsembleRegressor", x, **exact), target)[0].tolist() == [[1], [2]]


@pytest.mark.parametrize("shape", [(2,), (0, 2)])
def test_one_row_as_a_vector_and_no_rows(target, shape):
    (got,) = run(*ml_node("TreeEnsembleRegressor", np.ones(shape, np.float32), **STUMP), target)
    assert_close(got, np.full((int(len(shape) == 1), 1), 2, np.float32))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_truenodeids": [7, 0, 0]}, "'nodes_truenodeids' names node 7, which tree 0 lacks"),
        ({"nodes_falsenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_nodeids": [0, 1, 1]}, "tree 0 has two nodes with the number 1"),
        ({"nodes_featureids": [-1, 0, 0]}, "'nodes_featureids' holds -1"),
        ({"nodes_featureids": [2, 0, 0]}, "number of features"),
        ({"nodes_values": [0.0]}, "'nodes_values' has 1 values, but needs 3"),
        ({"nodes_modes": ["BRANCH", "LEAF", "LEAF"]}, "'nodes_modes' holds 'BRANCH'"),
        ({"target_ids": [0, 1]}, "'target_ids' holds 1"),
        ({"target_treeids": [0, 3]}, "which tree 3 lacks"),
        ({"base_values": [1.0, 2.0]}, "'base_values' has 2 values"),
        ({"n_targets": 0}, "'n_targets' is 0"),
    ],
)
def test_bad_tables_are_refused(change, message):
    with pytest.raises(Error, match=message):
        fw.load(ml_node("TreeEnsembleRegressor", normal(3, 2), **STUMP | change)[0])


@pytest.mark.parametrize("name", ["tree_roots", "nodes_truenodeids", "nodes_falsenodeids", "leaf_targetids"])
def test_indices_out_of_range_are_refused(name):
    attributes = indexed_trees(np.random.default_rng(0), 2, 3, 2, 2, np.float32)
    attributes[name][0] = 1000
    with pytest.raises(Error, match=f"'{name}' holds 1000"):
        fw.load(ml_node("TreeEnsemble", normal(3, 2), version=5, **attributes)[0])


def test_too_few_features_at_run_time_are_refused(target):
    with pytest.raises(Error, match="number of features"):
        run(*ml_node("TreeEnsembleRegressor", normal(3, 1), symbolic=(0, 1), **STUMP), target)


def test_a_classifier_that_declares_one_label_takes_a_batch(target):
    text = """(float[?, 1] x) => (int64[1] label) {
        found, scores = ai.onnx.ml.TreeEnsembleClassifier<
            nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2], nodes_featureids = [0, 0, 0],
            nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values = [0.0, 0.0, 0.0],
            nodes_truenodeids = [1, 0, 0], nodes_falsenodeids = [2, 0, 0], classlabels_int64s = [0, 1],
            class_treeids = [0, 0], class_nodeids = [1, 2], class_ids = [0, 1], class_weights = [1.0, 1.0]
        >(x)
        label = Cast<to = 7>(found)
    }"""
    x = normal(9, 1)
    assert_close(run(parse(text, opset=9, domains=["ai.onnx.ml"]), {"x": x}, target)[0], np.int64(x[:, 0] > 0))
