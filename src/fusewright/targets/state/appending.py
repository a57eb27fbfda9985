"""Restates a graph so that, for state that only grows, it reads a buffer and gives just the new positions."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from fusewright import ops
from fusewright.ir import Dimension, Graph, Node, Value, inline, rebuild, unknown
from fusewright.ops.kv_cache import write_cache
from fusewright.ops.movement import replaced
from fusewright.targets.state.growth import is_kept, unwrapped
from fusewright.targets.state.plan import CACHE_FLAG, State


class Appended(NamedTuple):
    new: Value
    starts: Value | None = None
    """For each batch entry, where the new positions go, if that may be other than the end."""


def _appended(update: Value, past: Value, axis: int) -> Appended | None:
    """What `update` adds to `past`, if that is all that it does."""
    node = unwrapped(update).node
    if node is None or node.op not in (ops.concatenate, write_cache):
        return None
    first, *rest = node.inputs
    if node.op is write_cache:
        return Appended(*rest) if unwrapped(first) is past else None
    if node.attributes["axis"] != axis:
        return _appended_to_stack(node, past, axis)
    if unwrapped(first) is not past or not rest:
        return None
    return Appended(rest[0] if len(rest) == 1 else ops.concatenate(*rest, axis=axis))


def _is_entry(value: Value, stack: Value, place: int) -> bool:
    node = value.node
    if node is None or value.shape != stack.shape[1:]:
        return False
    if node.op is ops.gather:
        index = node.inputs[1].constant
        return node.inputs[0] is stack and node.attributes["axis"] == 0 and index is not None and bool(index == place)
    part = node.inputs[0].node if node.op is ops.reshape else None
    if part is None or part.op is not ops.slice or part.inputs[0] is not stack:
        return False
    return bool(part.attributes["starts"] == (place, *[0] * value.rank))


def _appended_to_stack(node: Node, past: Value, axis: int) -> Appended | None:
    """Keys and values in one tensor, which the file takes apart, lengthens and stacks again."""
    if node.attributes["axis"] != 0 or past.shape[0] != len(node.inputs):
        return None
    parts = []
    for place, part in enumerate(node.inputs):
        entry = unwrapped(part.node.inputs[0]) if part.op is ops.reshape else part
        if entry.node is None or entry.op is not ops.concatenate or part.shape != (1, *entry.shape):
            return None
        old = unwrapped(entry.node.inputs[0])
        if not _is_entry(old, past, place) or not (found := _appended(entry, old, axis - 1)):
            return None
        parts.append(found.new)
    return Appended(ops.stack(parts, 0))


def _merged_branch(graph: Graph) -> Node | None:
    """The branch of a merged decoder: the cache flag chooses its side, and it gives all the outputs."""
    node, *others = {value.node for value in graph.outputs.values()}
    if others or node is None or node.op is not ops.branch:
        return None
    condition = node.inputs[0]
    while condition.op is ops.reshape:
        condition = condition.node.inputs[0]
    return node if condition.node is None and condition.name == CACHE_FLAG else None


class Appending:
    """Finds the states that a graph only appends to."""

    def __init__(self, graph: Graph, pairs: Mapping[str, str], states: list[State]) -> None:
        self.graph, self.pairs, self.branch = graph, pairs, _merged_branch(graph)
        self.states = {state.name: state for state in states}
        self.inputs = {value.name: value for value in graph.inputs}
        self.buffers: dict[Value, Value] = {}
        self.axes: dict[str, int] = {}
        self.groups: dict[tuple[int, Dimension, Dimension, Value | None], list[str]] = {}
        """The states that grow together, by their axis, their lengths before and after, and their starts."""
        for state in states:
            axis, past, update = state.growing_axis, self.inputs[state.name], graph.outputs[pairs[state.name]]
            if self.branch and past in self.branch.inputs[1:]:
                body = self.branch.attributes["then"]
                past, update = body.inputs[self.branch.inputs.index(past) - 1], [*body.outputs.values()][update.index]
            if axis is None or not (found := _appended(update, past, axis)) or (self.branch and found.starts):
                continue
            self.axes[state.name] = axis
            self.groups.setdefault((axis, past.shape[axis], update.shape[axis], found.starts), []).append(state.name)

    def restated(self) -> tuple[Graph, list[Value | None]]:
        """The new graph, whose inputs end with each group's length. Also each group's placement."""
        buffers, markers = self.buffers, []
        for (axis, length, *_), names in self.groups.items():
            capacity = unknown("capacity")
            for past in map(self.inputs.__getitem__, names):
                buffers[past] = ops.input(past.name, replaced(past.shape, axis, capacity), past.dtype)
            markers.append(ops.input(f"{names[0]} (length)", (length, 0), np.uint8))
        views = {past: self._view(past) for past in buffers}
        inputs = [*(buffers.get(value, value) for value in self.graph.inputs), *markers]
        graph = rebuild(self.graph, lambda node, operands: None, views, inputs=inputs)
        if self.branch:
            return self._with_both_sides(graph, views), [None] * len(markers)
        outputs, placements = dict(graph.outputs), list[Value | None]()
        for (axis, *_), names in self.groups.items():
            starts = None
            for name in names:
                update = graph.outputs[self.pairs[name]]
                found = _appended(update, views[self.inputs[name]], axis)
                assert found is not None
                starts, shape = found.starts, replaced(update.shape, axis, found.new.shape[axis])
                # As the very value that attention reads, it is stored at once and not after the last layer.
                fits = found.new.shape == shape
                outputs[self.pairs[name]] = found.new if fits else ops.assume_shape(found.new, shape=shape)
            end = ops.dimensions(values=(update.shape[axis],), shape=(1,))
            placements.append(starts and ops.concatenate(starts, end, axis=0))
        return graph.replace(outputs=outputs), placements

    def _view(self, past: Value) -> Value:
        return ops.slice(self.buffers[past], starts=(0,) * past.rank, sizes=past.shape)

    def _with_both_sides(self, graph: Graph, views: Mapping[Value, Value]) -> Graph:
        """The first side's results are new positions already, as it runs only when there are no others."""
        branch = _merged_branch(graph)
        assert branch is not None
        pasts = {view: past for past, view in views.items()}

        def side(name: str) -> list[Value]:
            # A view from outside the branch would be copied in order to be passed in.
            inner = {past: self._view(past) for past in views}
            arguments = [inner[pasts[value]] if value in pasts else value for value in branch.inputs[1:]]
            results = inline(branch.attributes[name], arguments)
            outputs = {output: results[value.index] for output, value in graph.outputs.items()}
            for state, output in self.pairs.items() if name == "then" else ():
                if state in self.axes:
                    found = _appended(outputs[output], inner[self.inputs[state]], self.axes[state])
                    assert found is not None
                    outputs[output] = found.new
                elif self.states[state].written_once and is_kept(outputs[output]):
                    outputs[output] = ops.full((0,) * outputs[output].rank, 0, outputs[output].dtype)
            return list(outputs.values())

        results = ops.if_else(branch.inputs[0], partial(side, "then"), partial(side, "otherwise"))
        sizes = {symbol: source for symbol, source in graph.sizes.items() if source not in branch.outputs}
        return graph.replace(outputs=dict(zip(graph.outputs, results, strict=True)), sizes=sizes)
