"""Classical models as C."""

import numpy as np
import pytest
from c_support import on_board, on_host
from classical_models import EDGES, ml_node, numbered_trees
from onnx import helper
from support import assert_close, normal, run_onnxruntime

import fusewright as fw


@pytest.mark.parametrize("build", [on_host, on_board])
def test_a_forest_with_string_labels_and_a_map(build, tmp_path):
    random, names = np.random.default_rng(0), ["a", 'b"', "c"]
    trees = numbered_trees(random, "class", 10, 10, 5, lambda tree: [(tree % 3, random.normal())])
    x = np.float32(random.choice(EDGES, (7, 5)))
    model, feed = ml_node("TreeEnsembleClassifier", x, symbolic=(), classlabels_strings=names, **trees)
    labels, scores = run_onnxruntime(model, feed)
    zip_map = helper.make_node("ZipMap", ["output_1"], ["map"], domain="ai.onnx.ml", classlabels_strings=names)
    model.graph.node.append(zip_map)
    model.graph.output[1].name = "map"
    results = build(fw.load(model), tmp_path).run(feed)
    assert [names[number] for number in results["output_0"]] == labels.tolist()
    assert_close(results["map"], scores)
    assert r'#define MODEL_OUTPUT_1_LABELS {"a", "b\042", "c"}' in fw.emit_c(model).header


MACHINE = {"kernel_type": "RBF", "kernel_params": [0.2, 0.0, 0.0], "vectors_per_class": [2, 3, 1]}
MACHINE |= {"support_vectors": normal(6, 4), "coefficients": normal(2, 6), "classlabels_ints": [4, 5, 6]}
MACHINE |= {name: normal(3, seed=seed) for seed, name in enumerate(["rho", "prob_a", "prob_b"])}
ENCODER = {"keys_floats": normal(5, 4)[::2], "values_int64s": np.arange(12)}


@pytest.mark.parametrize(("op_type", "attributes"), [("SVMClassifier", MACHINE), ("LabelEncoder", ENCODER)])
def test_other_kernels(op_type, attributes, tmp_path):
    model, feed = ml_node(op_type, normal(5, 4), symbolic=(), **attributes)
    results = on_host(fw.load(model), tmp_path).run(feed)
    for got, want in zip(results.values(), run_onnxruntime(model, feed), strict=True):
        assert_close(got, want, 1e-4)
