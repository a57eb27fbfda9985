"""Support vector classifiers with probabilities, which ONNX's reference gets wrong. They run on the host."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from fusewright.frontends.onnx_import.host import run_on_host
from fusewright.frontends.onnx_import.ml import DOMAIN
from fusewright.frontends.onnx_import.node import Converted, OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import STRING, Array, TensorType, Value

KERNELS = ("LINEAR", "POLY", "RBF", "SIGMOID")


@dataclass(frozen=True, eq=False)
class ProbabilisticClassifier:
    """libsvm's method: one decision for each pair of classes, each made a probability by a fitted sigmoid."""

    labels: Array
    kernel: str
    kernel_parameters: tuple[float, ...]
    vectors: Array
    weights: Array
    """[support vectors, pairs of classes]"""
    offsets: Array
    sigmoid: tuple[Array, Array]

    def __call__(self, x: Array) -> list[Array]:
        decisions = self._kernel(np.atleast_2d(x).astype(np.float64)) @ self.weights + self.offsets
        first, second = np.triu_indices(classes := len(self.labels), 1)
        votes = np.eye(classes, dtype=np.int32)[np.where(decisions > 0, first, second)].sum(1)
        chances = np.clip(1 / (1 + np.exp(decisions * self.sigmoid[0] + self.sigmoid[1])), 1e-7, 1 - 1e-7)
        pairwise = np.zeros((len(decisions), classes, classes))
        pairwise[:, first, second], pairwise[:, second, first] = chances, 1 - chances
        return [self.labels[votes.argmax(1)], _coupled(pairwise)]

    def _kernel(self, x: Array) -> Array:
        (gamma, constant, degree), products = self.kernel_parameters, x @ self.vectors.T
        if self.kernel == "RBF":
            return np.exp(-gamma * ((x * x).sum(1, keepdims=True) - 2 * products + (self.vectors**2).sum(1)))
        if self.kernel == "LINEAR":
            return products
        return (
            (gamma * products + constant) ** degree if self.kernel == "POLY" else np.tanh(gamma * products + constant)
        )


def _coupled(pairwise: Array) -> Array:
    """The probabilities that best agree with the pairwise ones. Each row stops early, as in libsvm."""
    rows, classes, _ = pairwise.shape
    matrix = np.eye(classes) * (pairwise**2).sum(1)[:, None] - pairwise * pairwise.mT
    chances = np.full((rows, classes), 1 / classes)

    def residuals() -> Array:
        products = np.einsum("rij,rj->ri", matrix, chances)
        return products - (chances * products).sum(1, keepdims=True)

    for _ in range(100):
        if not (unsettled := np.abs(residuals()).max(1) >= 0.005 / classes).any():
            break
        for place in range(classes):
            chances[:, place] -= unsettled * residuals()[:, place] / matrix[:, place, place]
            chances /= chances.sum(1, keepdims=True)
    return chances


@converts("SVMClassifier", domain=DOMAIN, runs="host")
def _(node: OnnxNode, x: Value) -> Converted:
    if not node.numbers("prob_a", ()) or not (counts := node.integers("vectors_per_class", ())):
        return run_on_host(node)
    node.refuse(post_transform=node.text("post_transform", "NONE") != "NONE")
    numbers, names = node.integers("classlabels_ints", ()), node.texts("classlabels_strings", ())
    labels, owners = (
        np.array(names, STRING) if names else np.array(numbers, np.int64),
        np.repeat(range(len(counts)), counts),
    )
    coefficients = np.reshape(node.numbers("coefficients"), (len(counts) - 1, len(owners)))
    pairs = itertools.combinations(range(len(counts)), 2)
    weights = [coefficients[j - 1] * (owners == i) + coefficients[i] * (owners == j) for i, j in pairs]
    run = ProbabilisticClassifier(
        labels,
        node.choice("kernel_type", *KERNELS),
        node.numbers("kernel_params", ()) or (0, 0, 0),
        np.reshape(node.numbers("support_vectors"), (len(owners), -1)),
        np.transpose(weights),
        np.array(node.numbers("rho")),
        (np.array(node.numbers("prob_a")), np.array(node.numbers("prob_b"))),
    )
    rows = x.shape[0] if x.rank > 1 else 1
    return run_on_host(
        node, types=[TensorType(labels.dtype, [rows]), TensorType(np.float32, [rows, len(labels)])], run=run
    )
