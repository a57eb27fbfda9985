import numpy as np
import pytest
from onnx import helper
from onnx_text import parse
from single_node import single_node
from support import assert_close, normal, run, run_onnxruntime


@pytest.mark.parametrize("labels", [{"classlabels_ints": [7, 3]}, {"classlabels_strings": ["a", "b", "c", "d"]}])
@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
def test_probabilities_of_a_support_vector_classifier(labels, kernel):
    classes = len(*labels.values())
    counts, pairs = [3, 2, 4, 1][:classes], classes * (classes - 1) // 2
    sizes = {"support_vectors": sum(counts) * 5, "coefficients": sum(counts) * (classes - 1)}
    sizes |= dict.fromkeys(["rho", "prob_a", "prob_b"], pairs)
    lists = {name: normal(size, seed=seed).tolist() for seed, (name, size) in enumerate(sizes.items())}
    options = {"kernel_type": kernel, "kernel_params": [0.2, 0.5, 2.0], "vectors_per_class": counts, **labels, **lists}
    model, feed = single_node("ai.onnx.ml:SVMClassifier", normal(40, 5), outputs=2, symbolic=(0,), **options)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    for got, want in zip(run(model, feed, "interpreter"), run_onnxruntime(model, feed), strict=True):
        assert_close(got, want, 1e-4)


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
