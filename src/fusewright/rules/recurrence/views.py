"""Sees through slices, transposes and unit axes, so that the steps of a sequence can be put together again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fusewright import ops
from fusewright.ir import Dimension, Node, Shape, Value
from fusewright.ops.movement import replaced
from fusewright.ops.recurrent import join

Walk = tuple[int, Dimension]
"""An axis of the base, and the distance between neighbours along it."""


@dataclass(frozen=True)
class View:
    """Elements of `base` from `starts` on. Each axis of `shape` has a walk, or None if its size is 1."""

    base: Value
    starts: Shape
    walks: tuple[Walk | None, ...]
    shape: Shape

    @classmethod
    def of_all(cls, base: Value) -> View:
        walks = tuple(None if size == 1 else (axis, 1) for axis, size in enumerate(base.shape))
        return cls(base, (0,) * base.rank, walks, base.shape)

    def runs_backwards(self, axis: int) -> bool:
        walk = self.walks[axis]
        return walk is not None and isinstance(walk[1], int) and walk[1] < 0

    def sliced(self, starts: Shape, sizes: Shape, steps: Shape) -> View | None:
        origin, walks = list(self.starts), []
        for walk, start, size, step in zip(self.walks, starts, sizes, steps, strict=True):
            if walk is not None:
                origin[walk[0]] += walk[1] * start
            elif size != 1:
                return None
            walks.append(None if walk is None or size == 1 else (walk[0], walk[1] * step))
        return View(self.base, tuple(origin), tuple(walks), sizes)

    def reshaped(self, shape: Shape) -> View | None:
        """The view with other unit axes."""
        if [size for size in shape if size != 1] != [size for size in self.shape if size != 1]:
            return None
        walks = filter(None, self.walks)
        return replace(self, walks=tuple(None if size == 1 else next(walks) for size in shape), shape=shape)

    def build(self) -> Value:
        """The view, by at most one slice, one transpose and one reshape."""
        value, order = self.base, [walk[0] for walk in self.walks if walk]
        sizes: list[Dimension] = [1] * value.rank
        steps = list(sizes)
        for walk, size in zip(self.walks, self.shape, strict=True):
            if walk:
                sizes[walk[0]], steps[walk[0]] = size, walk[1]
        if tuple(sizes) != value.shape or set(steps) - {1}:
            value = ops.slice(value, starts=self.starts, sizes=sizes, steps=steps)
        if order != sorted(order):
            units = [axis for axis in range(value.rank) if axis not in order]
            if len(self.shape) == value.rank:
                order = [walk[0] if walk else units.pop() for walk in self.walks]
            value = ops.transpose(value, permutation=order + units)
        return ops.reshaped(value, self.shape)


def selection(node: Node) -> tuple[Shape, Shape, Shape] | None:
    """The starts, sizes and steps of a slice, or of a gather at one constant index."""
    if node.op is ops.slice:
        return node.attributes["starts"], node.attributes["sizes"], node.attributes["steps"]
    if node.op is not ops.gather or node.inputs[1].constant is None or node.inputs[1].size != 1:
        return None
    x, index, axis = node.inputs[0], node.inputs[1].constant.item(), node.attributes["axis"]
    length = x.shape[axis]
    if isinstance(length, int) and not -length <= index < length:
        return None
    starts = replaced((0,) * x.rank, axis, index + length if index < 0 else index)
    return starts, replaced(x.shape, axis, 1), (1,) * x.rank


def view_of(value: Value) -> View:
    """`value` as a view of the earliest value that it can be."""
    trail: list[Node] = []
    while (node := value.node) and (node.op in (ops.reshape, ops.transpose) or selection(node)):
        if not (trail and node.op is trail[-1].op is ops.reshape):
            trail.append(node)
        value = node.inputs[0]
    view = View.of_all(value)
    for node in reversed(trail):
        view = _through(view, node) or View.of_all(node.output)
    return view


def _through(view: View, node: Node) -> View | None:
    if node.op is ops.transpose:
        walks = tuple(view.walks[axis] for axis in node.attributes["permutation"])
        return replace(view, walks=walks, shape=node.output.shape)
    chosen = selection(node)
    selected = view.sliced(*chosen) if chosen else view
    return selected and selected.reshaped(node.output.shape)


def _joined(parts: Sequence[View], axis: int) -> View | None:
    """The concatenation of two or more views, if each goes on where the one before it ends."""
    first, second = parts[:2]
    if any(part.base is not first.base for part in parts):
        return None
    gaps = [(index, b - a) for index, (a, b) in enumerate(zip(first.starts, second.starts, strict=True)) if a != b]
    walk = first.walks[axis] or next(iter(gaps), None)
    others = replaced(first.walks, axis), replaced(first.shape, axis)
    if walk is None or not isinstance(walk[1], int) or any(other and other[0] == walk[0] for other in others[0]):
        return None
    length: Dimension = 0
    for part in parts:
        starts = replaced(first.starts, walk[0], first.starts[walk[0]] + length * walk[1])
        if (part.starts, replaced(part.walks, axis), replaced(part.shape, axis)) != (starts, *others):
            return None
        if part.walks[axis] not in (None, walk):
            return None
        length += part.shape[axis]
    return replace(first, walks=replaced(first.walks, axis, walk), shape=replaced(first.shape, axis, length))


def join_now(parts: Sequence[Value], axis: int) -> Value:
    """Joins constants at once, since folding declines where one of them is repeated."""
    arrays = [part.constant for part in parts if part.constant is not None]
    return ops.constant(np.concatenate(arrays, axis)) if len(arrays) == len(parts) else join(parts, axis)


def concatenation(parts: Sequence[View], axis: int, shape: Shape) -> Value | None:
    """The value of this `shape` that joins the parts, if it is a view or a reshape of one."""
    stacked = filter(None, (part.reshaped((*part.shape[:axis], 1, *part.shape[axis:])) for part in parts))
    view = _joined(parts, axis) or _joined(list(stacked), axis)
    if view is None:
        return None
    value = view.build()
    return ops.reshaped(value, shape)
