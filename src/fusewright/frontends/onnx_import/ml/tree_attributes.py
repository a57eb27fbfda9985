"""Reads the two layouts in which ONNX lists trees, and checks every number that will become an index."""

from __future__ import annotations

import numpy as np

from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.ml.composites import floats, integers, listed, shaped
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.ir import Array, DType
from fusewright.ops.classical.tree_tables import Branches, Mode
from fusewright.ops.classical.trees import Votes

Trees = tuple[Branches, Array, int, Votes]
"""The branches, the roots, the number of leaves and their votes."""
LEAF = -1
MODES = {"LEAF": LEAF} | {mode.name: mode.value for mode in Mode if mode is not Mode.BRANCH_MEMBER}
MOST_FEATURES = 1 << 40


def numbers(node: OnnxNode, name: str) -> Array:
    """A list of floats, which may come as a tensor so that it can be float64."""
    listed = floats(node, name, ())
    return node.array(f"{name}_as_tensor").ravel() if node.has(f"{name}_as_tensor") else listed


def _within(indices: Array, name: str, limit: int) -> Array:
    if (wrong := (indices < 0) | (indices >= limit)).any():
        raise GraphError(f"the attribute {name!r} holds {indices[wrong][0]}, which is not from 0 to {limit - 1}")
    return indices


def _column(node: OnnxNode, name: str, count: int) -> Array:
    return shaped(integers(node, name, ()), name, count)


def _missing_is_true(node: OnnxNode, count: int) -> Array:
    name = "nodes_missing_value_tracks_true"
    flags = integers(node, name, ())
    return shaped(flags, name, count) != 0 if flags.size else np.zeros(count, bool)


def _precision(dtype: DType, *tables: Array) -> DType:
    """Comparisons are exact: in float64 if the features or the tables are."""
    return np.dtype(np.float64 if np.float64 in (dtype, *(table.dtype for table in tables)) else np.float32)


class _NodeNames:
    """Finds nodes by the numbers of their tree and of themselves within it, which may be any integers."""

    def __init__(self, trees: Array, nodes: Array) -> None:
        self._trees, self._nodes = np.unique(trees), np.unique(nodes)
        codes = self._codes(trees, nodes)
        self._order = np.argsort(codes, kind="stable")
        self._sorted, self._names = codes[self._order], (trees, nodes)
        if len(repeated := self._order[1:][np.diff(self._sorted) == 0]):
            raise GraphError(f"tree {trees[repeated[0]]} has two nodes with the number {nodes[repeated[0]]}")

    def _codes(self, trees: Array, nodes: Array) -> Array:
        dense = self._nodes[0] == 0 and self._nodes[-1] == len(self._nodes) - 1
        return np.searchsorted(self._trees, trees) * len(self._nodes) + (
            nodes if dense else np.searchsorted(self._nodes, nodes)
        )

    def find(self, trees: Array, nodes: Array, attribute: str) -> Array:
        found = self._order.take(np.searchsorted(self._sorted, self._codes(trees, nodes)), mode="clip")
        if (wrong := (self._names[0][found] != trees) | (self._names[1][found] != nodes)).any():
            raise GraphError(
                f"the attribute {attribute!r} names node {nodes[wrong][0]}, which tree {trees[wrong][0]} lacks"
            )
        return found


def _modes(node: OnnxNode) -> Array:
    names = listed(node, "nodes_modes").strings if node.has("nodes_modes") else ()
    try:
        return np.fromiter(map({name.encode(): mode for name, mode in MODES.items()}.__getitem__, names), np.int8)
    except KeyError as problem:
        wrong = problem.args[0].decode(errors="replace")
        raise GraphError(f"the attribute 'nodes_modes' holds {wrong!r}, but may hold only {list(MODES)}") from None


def read_numbered_nodes(node: OnnxNode, prefix: str, targets: int, dtype: DType) -> Trees:
    """The layout of the classifier and the regressor. The attributes of the votes start with `prefix`."""
    node.ignore("nodes_hitrates", "nodes_hitrates_as_tensor")
    modes = _modes(node)
    if not (count := len(modes)):
        raise GraphError("it has no trees")
    trees, is_branch = _column(node, "nodes_treeids", count), modes != LEAF
    names = _NodeNames(trees, _column(node, "nodes_nodeids", count))
    if_true, if_false = (
        names.find(trees[is_branch], _column(node, name, count)[is_branch], name)
        for name in ("nodes_truenodeids", "nodes_falsenodeids")
    )
    is_root = np.ones(count, bool)
    is_root[if_true] = is_root[if_false] = False
    roots = np.flatnonzero(is_root)[np.sort(np.unique(trees[is_root], return_index=True)[1])]
    if not len(roots):
        raise GraphError("its nodes form a cycle, so they are not trees")
    children = np.where(is_branch, np.cumsum(is_branch) - 1, -np.cumsum(~is_branch))

    weights, thresholds = (
        numbers(node, f"{prefix}_weights"),
        shaped(numbers(node, "nodes_values"), "nodes_values", count),
    )
    dtype = _precision(dtype, weights, thresholds)
    voting_trees, voting_nodes, ids = (
        _column(node, f"{prefix}_{name}", len(weights)) for name in ("treeids", "nodeids", "ids")
    )
    voters = children[names.find(voting_trees, voting_nodes, f"{prefix}_nodeids")]
    counted = voters < 0  # Old exporters gave weights to branches too.
    votes = Votes(~voters[counted], _within(ids, f"{prefix}_ids", targets)[counted], weights[counted].astype(dtype))
    branches = Branches(
        _within(_column(node, "nodes_featureids", count)[is_branch], "nodes_featureids", MOST_FEATURES),
        modes[is_branch],
        thresholds[is_branch].astype(dtype),
        children[if_true],
        children[if_false],
        _missing_is_true(node, count)[is_branch],
        (np.zeros(0, np.int64), np.zeros(0, dtype)),
    )
    return branches, children[roots], count - len(if_true), votes


def read_indexed_nodes(node: OnnxNode, targets: int, dtype: DType) -> Trees:
    """The layout of TreeEnsemble, which lists branches and leaves apart."""
    node.ignore("nodes_hitrates")
    modes = _within(node.array("nodes_modes").ravel(), "nodes_modes", len(Mode))
    count, weights = len(modes), node.array("leaf_weights").ravel()
    thresholds = shaped(node.array("nodes_splits"), "nodes_splits", count)
    dtype = _precision(dtype, weights, thresholds)

    def children(side: str) -> Array:
        name = f"nodes_{side}nodeids"
        ids, is_leaf = _column(node, name, count), _column(node, f"nodes_{side}leafs", count) != 0
        _within(ids[is_leaf], name, len(weights))
        _within(ids[~is_leaf], name, count)
        return np.where(is_leaf, ~ids, ids)

    if not len(roots := _within(integers(node, "tree_roots"), "tree_roots", count)):
        raise GraphError("it has no trees")
    branches = Branches(
        _within(_column(node, "nodes_featureids", count), "nodes_featureids", MOST_FEATURES),
        modes,
        thresholds.astype(dtype),
        children("true"),
        children("false"),
        _missing_is_true(node, count),
        _members(node, np.flatnonzero(modes == Mode.BRANCH_MEMBER), dtype),
    )
    ids = _within(_column(node, "leaf_targetids", len(weights)), "leaf_targetids", targets)
    return branches, roots, len(weights), Votes(np.arange(len(weights)), ids, weights.astype(dtype))


def _members(node: OnnxNode, owners: Array, dtype: DType) -> tuple[Array, Array]:
    """The sets come in the order of their branches, and NaN ends each."""
    values = (node.array("membership_values") if node.has("membership_values") else np.zeros(0)).ravel().astype(dtype)
    ends = np.isnan(values)
    sets = int(ends.sum()) + bool(len(values) and not ends[-1])
    if sets != len(owners):
        raise GraphError(f"the attribute 'membership_values' has {sets} sets for {len(owners)} branches")
    return owners[np.cumsum(ends)[~ends]], values[~ends]
