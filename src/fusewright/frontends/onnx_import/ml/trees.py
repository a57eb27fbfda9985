"""Tree ensembles: random forests and gradient boosting."""

from __future__ import annotations

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.host import source_of
from fusewright.frontends.onnx_import.ml import DOMAIN
from fusewright.frontends.onnx_import.ml.composites import as_rows, classical, shaped
from fusewright.frontends.onnx_import.ml.scores import (
    POST_TRANSFORMS,
    best_label,
    both_classes,
    class_count,
    classify,
    either_label,
    post_transform_of,
    transformed,
)
from fusewright.frontends.onnx_import.ml.tree_attributes import numbers, read_indexed_nodes, read_numbered_nodes
from fusewright.frontends.onnx_import.node import Converted, OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import Array, Value
from fusewright.ops.classical.trees import Forest

AGGREGATES = {"AVERAGE": "add", "SUM": "add", "MIN": "minimum", "MAX": "maximum"}
"""In the order of their numbers in TreeEnsemble."""
MOST_TARGETS = 1 << 24


def _scores(x: Value, forest: Forest, base: Array, average: bool = False) -> Value:
    scores = forest(as_rows(x))
    scores = scores / forest.trees if average else scores
    return scores + ops.constant(base.astype(scores.dtype)) if base.any() else scores


def _target_count(node: OnnxNode) -> int:
    if not 0 < (count := node.integer("n_targets")) <= MOST_TARGETS:
        raise GraphError(f"the attribute 'n_targets' is {count}, but must be from 1 to {MOST_TARGETS}")
    return count


def _numbered(node: OnnxNode, name: str, default: int, choices: tuple[str, ...]) -> str:
    if not 0 <= (number := node.integer(name, default)) < len(choices):
        raise GraphError(f"the attribute {name!r} is {number}, but must be from 0 to {len(choices) - 1}")
    return choices[number]


@classical
def tree_ensemble(x: Value, *, forest: Forest, average: bool, transform: str) -> Value:
    return ops.as_dtype(transformed(_scores(x, forest, np.zeros(0), average), transform), x.dtype)


@converts("TreeEnsemble", domain=DOMAIN)
def _(node: OnnxNode, x: Value) -> Converted:
    targets, aggregate = _target_count(node), _numbered(node, "aggregate_function", 1, tuple(AGGREGATES))
    forest = Forest.of(*read_indexed_nodes(node, targets, x.dtype), targets, AGGREGATES[aggregate])
    transform = _numbered(node, "post_transform", 0, POST_TRANSFORMS)
    return tree_ensemble(x, forest=forest, average=aggregate == "AVERAGE", transform=transform, source=source_of(node))


@classical
def tree_regressor(x: Value, *, forest: Forest, base: Array, average: bool, transform: str) -> Value:
    return transformed(ops.as_dtype(_scores(x, forest, base, average), np.float32), transform)


@converts("TreeEnsembleRegressor", domain=DOMAIN)
def _(node: OnnxNode, x: Value) -> Converted:
    targets, aggregate = _target_count(node), node.choice("aggregate_function", "SUM", "AVERAGE", "MIN", "MAX")
    base = numbers(node, "base_values")
    return tree_regressor(
        x,
        forest=Forest.of(*read_numbered_nodes(node, "target", targets, x.dtype), targets, AGGREGATES[aggregate]),
        base=shaped(base, "base_values", targets) if base.size else base,
        average=aggregate == "AVERAGE",
        transform=post_transform_of(node),
        source=source_of(node),
    )


@classical
def tree_classifier(
    x: Value, *, forest: Forest, base: Array, threshold: float | None, transform: str, labels: Array
) -> tuple[Value, Value]:
    """With a `threshold` there are two classes, and the trees score only the second."""
    scores = _scores(x, forest, base)
    label = best_label(scores, labels) if threshold is None else either_label(scores, threshold, labels)
    scores = ops.as_dtype(scores, np.float32)
    if forest.targets < len(labels):
        return label, both_classes(scores, threshold != 0, transform)
    return label, transformed(scores, transform)


@converts("TreeEnsembleClassifier", domain=DOMAIN)
def _(node: OnnxNode, x: Value) -> Converted:
    targets, base = class_count(node, "classlabels_int64s"), numbers(node, "base_values")
    branches, roots, leaves, votes = read_numbered_nodes(node, "class", targets, x.dtype)
    transform, threshold = post_transform_of(node), None
    if targets == 2:
        # Forests add up a probability, and boosted trees a margin. Exporters mostly file either under the first class.
        if votes.targets.all() or not votes.targets.any():
            threshold = 0.5 if transform != "LOGISTIC" and (votes.weights >= 0).all() else 0.0
        if not votes.targets.any():
            targets, base = 1, base[:1] if base.size == 2 else base
        elif base.size == 1:
            base = np.append(base, 0)
    return classify(
        tree_classifier,
        node,
        x,
        "classlabels_int64s",
        forest=Forest.of(branches, roots, leaves, votes, targets, "add"),
        base=shaped(base, "base_values", targets) if base.size else base,
        threshold=threshold,
        transform=transform,
    )
