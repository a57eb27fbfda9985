"""Linear classifiers and regressors."""

from __future__ import annotations

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.host import source_of
from fusewright.frontends.onnx_import.ml import DOMAIN
from fusewright.frontends.onnx_import.ml.composites import as_rows, classical, floats, shaped
from fusewright.frontends.onnx_import.ml.scores import (
    best_label,
    both_classes,
    class_count,
    classify,
    either_label,
    post_transform_of,
    transformed,
)
from fusewright.frontends.onnx_import.node import Converted, OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import Array, Value


def linear_scores(x: Value, coefficients: Array, intercepts: Array) -> Value:
    return as_rows(x, np.float32) @ ops.constant(np.ascontiguousarray(coefficients.T)) + ops.constant(intercepts)


def _parameters(node: OnnxNode, targets: int) -> dict[str, object]:
    coefficients, intercepts = (
        shaped(floats(node, "coefficients"), "coefficients", targets, -1),
        floats(node, "intercepts", ()),
    )
    intercepts = shaped(intercepts, "intercepts", targets) if intercepts.size else np.zeros(targets, np.float32)
    return {"coefficients": coefficients, "intercepts": intercepts, "transform": post_transform_of(node)}


@classical
def linear_regressor(x: Value, *, coefficients: Array, intercepts: Array, transform: str) -> Value:
    return transformed(linear_scores(x, coefficients, intercepts), transform)


@converts("LinearRegressor", domain=DOMAIN)
def _(node: OnnxNode, x: Value) -> Converted:
    return linear_regressor(x, source=source_of(node), **_parameters(node, node.integer("targets", 1)))


@classical
def linear_classifier(
    x: Value, *, coefficients: Array, intercepts: Array, transform: str, labels: Array
) -> tuple[Value, Value]:
    scores = linear_scores(x, coefficients, intercepts)
    if len(intercepts) > 1:
        return best_label(scores, labels), transformed(scores, transform)
    if len(labels) == 1:
        return either_label(scores, 0, np.arange(2)), transformed(scores, transform)
    return either_label(scores, 0, labels), both_classes(scores, True, transform)


@converts("LinearClassifier", domain=DOMAIN)
def _(node: OnnxNode, x: Value) -> Converted:
    node.ignore("multi_class")  # It tells how the model was trained.
    classes = class_count(node, "classlabels_ints")
    targets = len(node.numbers("intercepts", ())) or classes
    if targets != classes and (targets, classes) != (1, 2):
        raise GraphError(f"it has {targets} intercepts for {classes} classes")
    return classify(linear_classifier, node, x, "classlabels_ints", **_parameters(node, targets))
