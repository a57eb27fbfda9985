import numpy as np
import pytest
from classical_models import assert_like_onnxruntime, ml_node
from machines import MACHINES
from support import normal

import fusewright as fw
from fusewright.errors import Error

KERNELS = ["LINEAR", "POLY", "RBF", "SIGMOID"]


@pytest.mark.parametrize(
    ("targets", "transform"), [(1, "NONE"), (1, "LOGISTIC"), (3, "SOFTMAX"), (3, "SOFTMAX_ZERO"), (3, "PROBIT")]
)
def test_linear_models(targets, transform):
    weights = {"coefficients": normal(targets, 5) / 20, "intercepts": normal(targets) / 20 + 0.5}
    x, labels = normal(20, 5), [7, 3, 5][: max(targets, 2)]
    for op_type, own in ("LinearRegressor", {"targets": targets}), ("LinearClassifier", {"classlabels_ints": labels}):
        assert_like_onnxruntime(*ml_node(op_type, x, post_transform=transform, **weights, **own), tolerance=1e-4)


def classifier(counts, kernel, probabilities, x, **options):
    classes = len(counts)
    sizes = {"support_vectors": sum(counts) * x.shape[1], "coefficients": sum(counts) * (classes - 1)}
    sizes |= dict.fromkeys(["rho", "prob_a", "prob_b"][: 3 if probabilities else 1], classes * (classes - 1) // 2)
    lists = {name: normal(size, seed=seed) for seed, (name, size) in enumerate(sizes.items())}
    labels = {} if "classlabels_strings" in options else {"classlabels_ints": list(range(3 * classes, 0, -3))}
    settings = {"kernel_type": kernel, "kernel_params": [0.2, 0.5, 2.0], "vectors_per_class": counts}
    return ml_node("SVMClassifier", x, **settings | labels | lists | options)


@pytest.mark.parametrize("probabilities", [False, True])
@pytest.mark.parametrize(
    ("kernel", "counts"), [*zip(KERNELS, [[3, 2], [3, 2, 4, 1], [2, 1] * 7, [9, 30, 1]], strict=True)]
)
def test_support_vector_classifiers(kernel, counts, probabilities):
    assert_like_onnxruntime(*classifier(counts, kernel, probabilities, normal(21, 5)), tolerance=1e-4)


@pytest.mark.parametrize(("counts", "transform"), [([3, 2], "LOGISTIC"), ([3, 2], "SOFTMAX"), ([1, 2, 3], "SOFTMAX")])
def test_transformed_decisions_with_string_labels(counts, transform):
    options = {"classlabels_strings": ["a", "b", "c"][: len(counts)], "post_transform": transform}
    assert_like_onnxruntime(*classifier(counts, "RBF", False, normal(9, 5), **options))


def test_a_classifier_without_support_vectors():
    options = {"coefficients": normal(3, 4), "rho": [0.5], "classlabels_ints": [1, 2, 4], "kernel_params": [0.0] * 3}
    assert_like_onnxruntime(*ml_node("SVMClassifier", normal(9, 4), **options))


@pytest.mark.parametrize("seed", range(4))
def test_distances_far_from_the_origin_keep_their_digits(seed):
    random = np.random.default_rng(seed)
    rows, count, width = (int(random.choice(item)) for item in ([1, 3, 130], [1, 7, 150], [1, 9]))
    options = {"support_vectors": normal(count, width) + 3000, "coefficients": normal(count), "rho": [0.5]}
    options |= {"kernel_type": "RBF", "kernel_params": [0.3, 0.0, 0.0], "n_supports": count}
    model, feed = ml_node("SVMRegressor", normal(rows, width, seed=1) + 3000, symbolic=(0,) * (seed % 2), **options)
    assert_like_onnxruntime(model, feed, [*MACHINES][seed])


@pytest.mark.parametrize("options", [{}, {"one_class": 1}, {"n_supports": 4, "kernel_type": "POLY"}])
def test_other_regressors(options):
    weights = {"coefficients": normal(4), "support_vectors": normal(4, 4), "kernel_params": [0.2, 0.1, 5.0]}
    assert_like_onnxruntime(*ml_node("SVMRegressor", normal(9, 4), rho=[0.1], **weights, **options))


@pytest.mark.parametrize("name", ["rho", "coefficients", "prob_b", "support_vectors"])
def test_short_tables_are_refused(name):
    with pytest.raises(Error, match=f"'{name}' has 1 values"):
        fw.load(classifier([1, 2, 3], "RBF", True, normal(2, 5), **{name: [1.0]})[0])
