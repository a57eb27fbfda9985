"""From a model's raw scores to its outputs: post-transforms and labels."""

from __future__ import annotations

import math

import numpy as np
import onnx

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.host import source_of
from fusewright.frontends.onnx_import.ml.composites import integers, strings
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.ir import Array, Op, Value

POST_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
"""In the order of their numbers in TreeEnsemble."""
NEARLY_ZERO, WINITZKI = 1e-7, 0.147


def post_transform_of(node: OnnxNode) -> str:
    return node.choice("post_transform", *POST_TRANSFORMS)


def transformed(scores: Value, transform: str) -> Value:
    """As in ONNX Runtime, a lone score passes through every transform but the probit unchanged."""
    if transform == "PROBIT":
        return _probit(scores)
    if transform == "NONE" or scores.shape[1] == 1:
        return scores
    if transform == "LOGISTIC":
        return ops.sigmoid(scores)
    if transform == "SOFTMAX":
        return ops.softmax(scores, axis=1)
    is_zero = ops.less_equal(ops.absolute(scores), NEARLY_ZERO)
    return ops.softmax(ops.where(is_zero, -np.inf, scores), axis=1)


def _probit(chances: Value) -> Value:
    """By Winitzki's approximation of the inverse error function, which ONNX Runtime and ONNX's reference both use."""
    x = 2 * chances - 1
    logarithm = ops.log((1 - x) * (1 + x))
    middle = 2 / (math.pi * WINITZKI) + logarithm / 2
    return ops.sign(x) * ops.sqrt(2 * (ops.sqrt(middle * middle - logarithm / WINITZKI) - middle))


def both_classes(score: Value, is_probability: bool, transform: str) -> Value:
    """The transformed scores of two classes, from that of the second. As in ONNX Runtime, they get no softmax."""
    both = ops.concatenate(1 - score if is_probability and transform != "LOGISTIC" else -score, score, axis=1)
    return both if transform.startswith("SOFTMAX") else transformed(both, transform)


def best_label(scores: Value, labels: Array) -> Value:
    best = ops.argmax(scores, axis=1, keepdims=False)
    return best if np.array_equal(labels, np.arange(len(labels))) else ops.gather(ops.constant(labels), best)


def either_label(scores: Value, threshold: float, labels: Array) -> Value:
    """The second label where the last column of scores is above the threshold."""
    first, second = (ops.constant(np.asarray(label)) for label in labels)
    return ops.where(ops.less(threshold, ops.gather(scores, ops.constant(np.array(-1)), axis=1)), second, first)


def class_count(node: OnnxNode, numbers: str) -> int:
    """`numbers` is the attribute that holds the labels unless they are strings."""
    if not (count := len(node.texts("classlabels_strings", ())) or len(node.integers(numbers, ()))):
        raise GraphError(f"it needs the attribute {numbers!r} or 'classlabels_strings'")
    return count


def classify(op: Op, node: OnnxNode, x: Value, numbers: str, **attributes: object) -> tuple[Value, Value]:
    """The labels and scores of a classifier. If its labels are strings, it gives their positions to the host."""
    source, names, labels = source_of(node), strings(node, "classlabels_strings"), integers(node, numbers, ())
    if len(names):
        labels, kept = np.arange(len(names)), source.proto.attribute
        for position in reversed([place for place, item in enumerate(kept) if item.name.startswith("classlabels_")]):
            del kept[position]
        kept.append(onnx.helper.make_attribute(numbers, labels.tolist()))
    found, scores = op(x, labels=labels, source=source, **attributes)
    return ops.gather(ops.constant(names), found) if len(names) else found, scores
