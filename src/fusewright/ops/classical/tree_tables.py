"""Decision trees as one table in which every kind of branch is the same comparison of unsigned integers.

Features and thresholds become *keys*: integers that sort as the floats do. A missing value becomes the least key or the
greatest, whichever sends it the right way. A step of a walk is then `next + (threshold < key)`, without a jump.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from fusewright.errors import GraphError
from fusewright.ir import Array

COLUMN, THRESHOLD, NEXT, PAIR = 0, 2, 4, 6
"""Two siblings take `PAIR` words. Each field's two words lie side by side, so their positions differ by 1.

A leaf reads column 0, whose key is 0, and is its own `NEXT`, so a walk stays on it. Its `THRESHOLD` is its number.
"""
WALKS = 8
"""How many walks take their steps in turn, so that none waits for its loads. More do not fit x86's registers."""
SHALLOW = 8
"""Up to this depth, walking to the bottom costs less than testing at each step whether all walks have ended."""


class Mode(IntEnum):
    """When a branch takes its true side. These are ONNX's names and numbers."""

    BRANCH_LEQ = 0
    BRANCH_LT = 1
    BRANCH_GTE = 2
    BRANCH_GT = 3
    BRANCH_EQ = 4
    BRANCH_NEQ = 5
    BRANCH_MEMBER = 6


@dataclass(frozen=True)
class Branches:
    """The inner nodes of all trees, with an element for each. A child is a branch's number, or a leaf's inverted."""

    features: Array
    modes: Array
    thresholds: Array
    if_true: Array
    if_false: Array
    missing_is_true: Array
    members: tuple[Array, Array]
    """The sets of the `BRANCH_MEMBER` branches: for each value its branch, and the values."""


@dataclass(frozen=True, eq=False, repr=False)
class TreeTable:
    nodes: Array
    """The roots, then each split's children. Trees are sorted by depth, and filled up to whole groups."""
    features: Array
    missing_is_high: Array
    """For each column of keys, the feature that it holds and where its missing values go."""
    group_size: int
    steps: Array
    """For each group of trees, how many steps to take before the first test for the end."""
    uneven: bool
    """Whether some walks are longer than those steps."""


def tree_table(branches: Branches, roots: Array, spare_leaf: int) -> TreeTable:
    """The trees that fill up the last group are just the `spare_leaf`."""
    owners, thresholds, high, children, entries = _splits(branches)
    roots = _entered(roots, entries)
    levels = _levels(children)
    deepest, shallowest = (_heights(children, levels, pick)[np.maximum(roots, -1)] for pick in (np.max, np.min))
    groups = math.ceil(len(roots) / WALKS)
    group_size = 1 if len(roots) == 1 else 2 * math.ceil(len(roots) / (2 * groups))  # Roots lie in pairs.
    by_depth, filling = np.argsort(deepest, kind="stable"), -len(roots) % group_size
    deepest, shallowest = (
        np.pad(depths[by_depth], (0, filling)).reshape(-1, group_size).max(1) for depths in (deepest, shallowest)
    )
    steps = np.where(deepest <= SHALLOW, deepest, shallowest)
    roots = np.pad(roots[by_depth], (0, filling + (group_size == 1)), constant_values=~spare_leaf)

    columns, column_of = np.unique(np.append(branches.features[owners] * 2 + high, -1), return_inverse=True)
    order = _tree_by_tree(children, levels, roots)
    pair_of = np.empty(len(order), np.int64)
    pair_of[order] = np.arange(len(order)) + len(roots) // 2
    held = np.concatenate([roots.reshape(-1, 2), children[order]])
    is_split, nodes = held >= 0, np.zeros((len(held), PAIR // 2, 2), thresholds.dtype)
    column, threshold, following = (nodes[:, field // 2] for field in (COLUMN, THRESHOLD, NEXT))
    threshold[:], following[:] = np.maximum(~held, 0), np.arange(len(held))[:, None] * PAIR + [0, 1]
    splits = held[is_split]
    column[is_split], threshold[is_split] = column_of[splits], thresholds[splits]
    following[is_split] = pair_of[splits] * PAIR
    features, uneven = np.maximum(columns // 2, 0), bool((steps < deepest).any())
    return TreeTable(nodes.ravel(), features, columns % 2 == 1, group_size, steps.astype(np.int32), uneven)


def root_position(tree: int) -> int:
    return tree // 2 * PAIR + tree % 2


def _keys(values: Array) -> Array:
    """Both zeros share a key, and no number has the least key or one of the greatest two."""
    bits = np.abs(values).view(f"u{values.itemsize}")
    middle = bits.dtype.type(1 << 8 * values.itemsize - 1)
    return np.where(values < 0, middle - bits, middle + bits)


def _cuts(branches: Branches, missing_is_odd: Array) -> tuple[Array, Array]:
    """Each branch as cuts in the range of keys, between which its two sides alternate: whose they are, and where."""
    modes, keys, unordered = branches.modes, _keys(branches.thresholds), np.isnan(branches.thresholds)
    past_numbers, is_set = keys.dtype.type(np.iinfo(keys.dtype).max - 1), modes >= Mode.BRANCH_EQ
    single = keys - np.isin(modes, (Mode.BRANCH_LT, Mode.BRANCH_GTE))
    single[unordered] = np.where(modes[unordered] <= Mode.BRANCH_LT, 0, past_numbers)

    equalities = np.flatnonzero(is_set & (modes != Mode.BRANCH_MEMBER) & ~unordered)
    sets = np.concatenate([equalities, branches.members[0]]).astype(keys.dtype)
    sets, members = np.unique([sets, np.concatenate([keys[equalities], _keys(branches.members[1])])], axis=1)
    sets = sets.astype(np.int64)
    # One more cut parts the missing values from the greatest numbers, or lets an empty set be a split at all.
    extra = np.flatnonzero(is_set & (missing_is_odd | (np.bincount(sets, minlength=len(modes)) == 0)))
    owners = np.concatenate([np.flatnonzero(~is_set), sets, sets, extra])
    cuts = np.concatenate([single[~is_set], members - 1, members, np.full(len(extra), past_numbers)])
    order = np.lexsort((cuts, owners))
    return owners[order], cuts[order]


def _splits(branches: Branches) -> tuple[Array, Array, Array, Array, Array]:
    """Each branch as a binary search among its cuts, each of which is a split.

    Gives each split's branch, key, side for missing values and children, and then each branch's first split.
    """
    modes = branches.modes
    even_is_true = np.isin(modes, (Mode.BRANCH_LEQ, Mode.BRANCH_LT, Mode.BRANCH_NEQ))
    missing_is_odd = (branches.missing_is_true | (modes == Mode.BRANCH_NEQ)) != even_is_true
    owners, cuts = _cuts(branches, missing_is_odd)
    edges = np.searchsorted(owners, np.arange(len(modes) + 1))
    low, high = edges[:-1], edges[1:]
    entries = (low + high) // 2
    if_true, if_false = _entered(branches.if_true, entries), _entered(branches.if_false, entries)
    children = np.empty((len(cuts), 2), np.int64)
    while len(low):
        middle = (low + high) // 2
        owner = owners[middle][:, None]
        low, high = np.stack([low, middle + 1], 1), np.stack([middle, high], 1)
        is_true = ((low - edges[owner]) % 2 == 0) == even_is_true[owner]
        children[middle] = np.where(low < high, (low + high) // 2, np.where(is_true, if_true[owner], if_false[owner]))
        low, high = low[low < high], high[low < high]
    return owners, cuts, missing_is_odd[owners], children, entries


def _entered(children: Array, entries: Array) -> Array:
    result = children.copy()
    result[children >= 0] = entries[children[children >= 0]]
    return result


def _levels(children: Array) -> list[Array]:
    """The splits in levels, each after all its parents. Several parents may share a child."""
    parents = np.bincount(children[children >= 0], minlength=len(children))
    levels = [np.flatnonzero(parents == 0)]
    while len(levels[-1]):
        below = children[levels[-1]]
        below, counts = np.unique(below[below >= 0], return_counts=True)
        parents[below] -= counts
        levels.append(below[parents[below] == 0])
    if parents.any():
        raise GraphError("its nodes form a cycle, so they are not trees")
    return levels


def _heights(children: Array, levels: list[Array], pick: Callable[..., Array]) -> Array:
    """The longest or the shortest way from each split to a leaf. A last element stands for the leaves."""
    heights = np.zeros(len(children) + 1, np.int64)
    for level in reversed(levels):
        heights[level] = 1 + pick(heights[np.maximum(children[level].T, -1, order="C")], axis=0)
    return heights


def _tree_by_tree(children: Array, levels: list[Array], roots: Array) -> Array:
    """The splits in an order that keeps each tree, and above all its top, within few cache lines."""
    trees = np.zeros(len(children) + 1, np.int64)
    trees[np.maximum(roots, -1)] = np.arange(len(roots))
    for level in levels:
        trees[np.maximum(children[level], -1)] = trees[level, None]
    order = np.concatenate(levels)
    return order[np.argsort(trees[order], kind="stable")]
