"""Ensembles of decision trees: what their leaves hold, and the op that walks them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fusewright.ir import Array, TensorType, Value, primitive, require
from fusewright.ops.classical.tree_tables import COLUMN, NEXT, THRESHOLD, Branches, TreeTable, root_position, tree_table
from fusewright.ops.elementwise import as_dtype, bitcast, bitwise_and, bitwise_xor, is_nan, less, where
from fusewright.ops.indexing import gather
from fusewright.ops.sources import constant

COMBINERS = {"add": (np.add, 0.0), "minimum": (np.fmin, np.nan), "maximum": (np.fmax, np.nan)}
"""How the trees' weights for a target combine, and what stands for no weight."""
INTERPRETED_AT_ONCE = 1 << 20


class Votes(NamedTuple):
    """Leaf `leaves[i]` gives `weights[i]` to `targets[i]`."""

    leaves: Array
    targets: Array
    weights: Array


@dataclass(frozen=True, eq=False)
class Forest:
    table: TreeTable
    weights: Array
    first_targets: Array
    """Each leaf's row of `weights` is for consecutive targets from this one, as boosted trees serve only one each."""
    trees: int
    targets: int
    combiner: str

    @classmethod
    def of(cls, branches: Branches, roots: Array, leaves: int, votes: Votes, targets: int, combiner: str) -> Forest:
        """Every number of a branch, a leaf or a target must be in range. Thresholds and weights share a dtype."""
        combine, nothing = COMBINERS[combiner]
        if combiner == "add":
            votes = Votes(*(column[votes.weights != 0] for column in votes))
        first = np.full(leaves + 1, targets)
        np.minimum.at(first, votes.leaves, votes.targets)
        width = int((votes.targets - first[votes.leaves]).max(initial=0)) + 1
        width = targets if 2 * width > targets else width
        first = np.minimum(first, targets - width)
        weights = np.full((leaves + 1) * width, nothing, votes.weights.dtype)
        combine.at(weights, votes.leaves * width + votes.targets - first[votes.leaves], votes.weights)
        table = tree_table(branches, roots, spare_leaf=leaves)
        return cls(table, weights.reshape(-1, width), first.astype(np.int32), len(roots), targets, combiner)

    def __call__(self, x: Value) -> Value:
        """For each row of features, each target's combined weights, or 0 if it got none."""
        table, dtype = self.table, self.weights.dtype
        require(int(table.features.max()) + 1, "be at most", x.shape[1], "the number of features that the trees read")
        scores = walk_trees(
            _keys(as_dtype(gather(x, table.features, axis=1), dtype), table),
            *map(constant, (table.nodes, table.steps, self.weights)),
            constant(self.first_targets) if self.weights.shape[1] < self.targets else None,
            group_size=table.group_size,
            uneven=table.uneven,
            targets=self.targets,
            combiner=self.combiner,
        )
        return scores if self.combiner == "add" else where(is_nan(scores), 0, scores)

    def __repr__(self) -> str:
        return f"{self.trees} trees"


def _keys(columns: Value, table: TreeTable) -> Value:
    signed = np.dtype(f"i{columns.dtype.itemsize}")
    limits, bits = np.iinfo(signed), bitcast(columns, dtype=signed)
    magnitudes = bitwise_and(bits, limits.max)
    keys = bitwise_xor(where(less(bits, 0), 0 - magnitudes, magnitudes), limits.min)
    keys = where(is_nan(columns), constant(-table.missing_is_high.astype(signed)), keys)
    all_but_first = -(np.arange(len(table.features)) > 0).astype(signed)
    return bitcast(bitwise_and(keys, constant(all_but_first)), dtype=table.nodes.dtype)


@primitive
def walk_trees(
    keys: Value,
    nodes: Value,
    steps: Value,
    weights: Value,
    first_targets: Value | None = None,
    *,
    group_size: int,
    uneven: bool,
    targets: int,
    combiner: str,
) -> TensorType:
    """Combines the weights of the leaves that each row of keys reaches. It trusts its tables: see `Forest`."""
    return TensorType(weights.dtype, (keys.shape[0], targets))


@walk_trees.means
def _(
    keys: Array,
    nodes: Array,
    steps: Array,
    weights: Array,
    first_targets: Array | None,
    *,
    group_size: int,
    uneven: bool,
    targets: int,
    combiner: str,
) -> Array:
    combine, nothing = COMBINERS[combiner]
    roots, width = np.array([root_position(tree) for tree in range(len(steps) * group_size)]), weights.shape[1]
    scores = np.full(len(keys) * targets, nothing, weights.dtype)
    block = max(INTERPRETED_AT_ONCE // (len(roots) * width), 1)
    for start in range(0, len(keys), block):
        rows = np.arange(start, min(start + block, len(keys)))
        rows, positions = np.repeat(rows, len(roots)), np.tile(roots, len(rows))
        walking = np.arange(len(rows))
        while len(walking := walking[nodes[positions[walking] + COLUMN] != 0]):
            at = positions[walking]
            positions[walking] = nodes[at + NEXT] + (nodes[at + THRESHOLD] < keys[rows[walking], nodes[at + COLUMN]])
        leaves = nodes[positions + THRESHOLD]
        offsets = rows * targets + (0 if first_targets is None else first_targets[leaves])
        combine.at(scores, (offsets[:, None] + np.arange(width)).ravel(), weights[leaves].ravel())
    return scores.reshape(len(keys), targets)
