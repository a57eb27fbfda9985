"""Support vector machines, in libsvm's layout. Without support vectors they are linear models."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.host import source_of
from fusewright.frontends.onnx_import.ml import DOMAIN
from fusewright.frontends.onnx_import.ml.composites import as_rows, classical, floats, integers, shaped
from fusewright.frontends.onnx_import.ml.linear import linear_scores
from fusewright.frontends.onnx_import.ml.scores import (
    best_label,
    both_classes,
    class_count,
    classify,
    post_transform_of,
    transformed,
)
from fusewright.frontends.onnx_import.node import Converted, OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import Array, Value
from fusewright.ops.classical.support_vectors import couple_probabilities, squared_distances

LEAST_CHANCE = 1e-7
CLASSES_IN_A_PRODUCT = 12
"""A support vector counts only for its own class, so one product for many classes would multiply mostly zeros."""


@dataclass(frozen=True, eq=False)
class KernelFunction:
    kind: str
    gamma: float
    constant: float
    degree: float
    vectors: Array = field(repr=False)
    """[features, support vectors]"""

    def __call__(self, x: Value) -> Value:
        """Its value for each row and each support vector."""
        x, vectors = as_rows(x, np.float32), ops.constant(self.vectors)
        if self.kind == "RBF":
            return ops.exp(squared_distances(x, vectors) * -self.gamma)
        if self.kind == "LINEAR":
            return x @ vectors
        affine = (x @ vectors) * self.gamma + self.constant
        if self.kind == "SIGMOID":
            return ops.tanh(affine)
        if self.degree in (2, 3):
            return affine * affine * affine if self.degree == 3 else affine * affine
        return ops.power(affine, self.degree)


def _kernel_function(node: OnnxNode, count: int) -> KernelFunction | None:
    kind = node.choice("kernel_type", "LINEAR", "POLY", "RBF", "SIGMOID")
    parameters, vectors = floats(node, "kernel_params", ()), floats(node, "support_vectors", ())
    gamma, constant, degree = shaped(parameters, "kernel_params", 3).tolist() if parameters.size else (0, 0, 0)
    if not count:
        return None
    return KernelFunction(kind, gamma, constant, degree, shaped(vectors, "support_vectors", count, -1).T.copy())


@classical
def svm_regressor(
    x: Value, *, kernel: KernelFunction | None, coefficients: Array, rho: Array, one_class: bool
) -> Value:
    scores = linear_scores(kernel(x) if kernel else x, coefficients, rho)
    return ops.where(ops.less(0, scores), ops.constant(np.array(1, np.float32)), -1) if one_class else scores


@converts("SVMRegressor", domain=DOMAIN)
def _(node: OnnxNode, x: Value) -> Converted:
    post_transform_of(node)  # ONNX Runtime applies none.
    count = node.integer("n_supports", 0)
    return svm_regressor(
        x,
        kernel=_kernel_function(node, count),
        coefficients=shaped(floats(node, "coefficients"), "coefficients", 1, count or -1),
        rho=shaped(floats(node, "rho"), "rho", 1),
        one_class=node.flag("one_class"),
        source=source_of(node),
    )


@classical
def linear_svm_classifier(
    x: Value, *, coefficients: Array, rho: Array, transform: str, labels: Array
) -> tuple[Value, Value]:
    scores = linear_scores(x, coefficients, rho)
    return best_label(scores, labels), transformed(scores, transform)


@classical
def svm_classifier(
    x: Value,
    *,
    kernel: KernelFunction,
    counts: Array,
    coefficients: Array,
    rho: Array,
    sigmoid: tuple[Array, Array] | None,
    transform: str,
    labels: Array,
) -> tuple[Value, Value]:
    """One decision for each pair of classes. The label wins most of them, and a fitted sigmoid makes each a chance."""
    classes = len(labels)
    decisions = _pair_sums(kernel(x), counts, coefficients) + ops.constant(rho)
    first, second = np.triu_indices(classes, 1)
    pairs = np.zeros((classes, classes), np.int64)
    pairs[first, second] = pairs[second, first] = np.arange(len(first))
    is_first, is_second = (
        ops.constant(side) for side in (np.tri(classes, k=-1, dtype=bool).T, np.tri(classes, k=-1, dtype=bool))
    )

    def against_each(shares: Value) -> Value:
        """[rows, classes, classes], from the share that the first class has in each pair."""
        spread = ops.gather(shares, ops.constant(pairs), axis=1)
        return ops.where(is_first, spread, ops.where(is_second, 1 - spread, 0))

    wins = against_each(ops.as_dtype(ops.less(0, decisions), np.float32))
    label = best_label(ops.reduce_sum(wins, axes=[2], keepdims=False), labels)
    if sigmoid is not None:
        chances = ops.sigmoid(-(decisions * ops.constant(sigmoid[0]) + ops.constant(sigmoid[1])))
        chances = ops.minimum(ops.maximum(chances, LEAST_CHANCE), 1 - LEAST_CHANCE)
        return label, transformed(couple_probabilities(against_each(chances)), transform)
    if classes == 2:
        return label, both_classes(decisions, transform != "NONE", transform)
    return label, transformed(decisions, transform)


def _pair_sums(similarities: Value, counts: Array, coefficients: Array) -> Value:
    """For each pair of classes, the weighted sum over the support vectors of both.

    A support vector's column of `coefficients` has one for each class but its own.
    """
    classes, edges = len(counts), np.cumsum([0, *counts]).tolist()
    first, second = np.triu_indices(classes, 1)
    owners, sums = np.repeat(np.arange(classes), counts), []
    if classes <= CLASSES_IN_A_PRODUCT:
        weights = coefficients[second - 1].T * (owners[:, None] == first) + coefficients[first].T * (
            owners[:, None] == second
        )
        return similarities @ ops.constant(weights)
    for low in range(0, classes, CLASSES_IN_A_PRODUCT):
        high = min(low + CLASSES_IN_A_PRODUCT, classes)
        start, end = edges[low], edges[high]
        weights = (owners[start:end, None] == np.arange(low, high))[:, :, None] * coefficients.T[start:end, None]
        matrix = ops.constant(weights.reshape(end - start, (high - low) * (classes - 1)))
        sums.append(ops.slice_axis(similarities, 1, start, end) @ matrix)
    joined = ops.concatenate(*sums, axis=1)
    own, other = first * (classes - 1) + second - 1, second * (classes - 1) + first
    return ops.gather(joined, ops.constant(own), axis=1) + ops.gather(joined, ops.constant(other), axis=1)


@converts("SVMClassifier", domain=DOMAIN)
def _(node: OnnxNode, x: Value) -> Converted:
    classes, counts = class_count(node, "classlabels_ints"), integers(node, "vectors_per_class", ())
    if (counts < 0).any():
        raise GraphError("the attribute 'vectors_per_class' has a negative count")
    total, pairs, transform = sum(counts.tolist()), classes * (classes - 1) // 2, post_transform_of(node)
    kernel, coefficients, rho = _kernel_function(node, total), floats(node, "coefficients"), floats(node, "rho")
    sigmoid = {name: floats(node, name, ()) for name in ("prob_a", "prob_b")}
    if kernel is None:
        linear = {"coefficients": shaped(coefficients, "coefficients", classes, -1), "rho": shaped(rho[:1], "rho", 1)}
        return classify(linear_svm_classifier, node, x, "classlabels_ints", transform=transform, **linear)
    if classes < 2:
        raise GraphError("it needs at least two classes")
    has_sigmoid = any(map(len, sigmoid.values()))
    return classify(
        svm_classifier,
        node,
        x,
        "classlabels_ints",
        kernel=kernel,
        counts=shaped(counts, "vectors_per_class", classes),
        coefficients=shaped(coefficients, "coefficients", classes - 1, total),
        rho=shaped(rho, "rho", pairs),
        sigmoid=tuple(shaped(array, name, pairs) for name, array in sigmoid.items()) if has_sigmoid else None,
        transform=transform,
    )
