"""What the tools need for a model with state: sizes that fit together, and the calls that a session would make."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from fusewright import api
from fusewright.ir import Array, Graph, Symbol, TensorType
from fusewright.ir.dimensions import as_symbol
from fusewright.ir.state import state_pairs
from fusewright.targets.state.plan import CACHE_FLAG, StatePlan
from fusewright.targets.state.planning import plan_state
from fusewright.targets.state.session import Session
from fusewright.tools.costs import evaluated


class Steps(NamedTuple):
    """`fed_back` has, for each state, the output that feeds it and its initial value. `expected` is the last step's."""

    feeds: list[dict[str, Array]]
    fed_back: dict[str, tuple[str, Array]]
    expected: dict[str, Array]


def _plan(graph: Graph) -> StatePlan:
    return plan_state(graph, in_place=False).metadata["state_plan"]


def _growing_masks(graph: Graph) -> dict[str, Symbol]:
    """The inputs that cover a decoder's whole cache, each with its length."""
    tensors = [value for value in graph.inputs if isinstance(value.type, TensorType) and value.rank]
    masks = [value for value in tensors if "mask" in value.name and "encoder" not in value.name]
    others = {as_symbol(size) for value in tensors if value not in masks for size in value.shape}
    return {mask.name: length for mask in masks if (length := as_symbol(mask.shape[-1])) and length not in others}


def decoding_sizes(graph: Graph, past: int) -> dict[Symbol, int] | None:
    """If the state grows: the sizes of a step that adds one position to `past` of them."""
    states = _plan(graph).states if state_pairs(graph) else ()
    axes = [(state, state.growing_axis) for state in states if state.growing_axis is not None]
    if not axes:
        return None
    lengths, masks = {as_symbol(state.type.shape[axis]) for state, axis in axes}, _growing_masks(graph).values()
    sizes = {
        symbol: past if symbol in lengths else past + 1 if symbol in masks else 1 for symbol in graph.input_symbols
    }
    for state in states:  # Such as a head's size, which some files leave open.
        for size, first in zip(state.type.shape, state.first_shape, strict=True):
            if (symbol := as_symbol(size)) and symbol not in lengths:
                sizes[symbol] = evaluated(first, sizes) or 1
    state, axis = axes[0]
    return sizes | dict.fromkeys(masks, evaluated(graph.outputs[state_pairs(graph)[state.name]].shape[axis], sizes))


def callers_part(graph: Graph, feed: dict[str, Array]) -> dict[str, Array]:
    """The feed without what a session supplies."""
    inputs = _plan(graph).inputs if state_pairs(graph) else feed
    return {name: array for name, array in feed.items() if name in inputs}


def steps_for(graph: Graph, first: dict[str, Array], count: int) -> Steps:
    """Each step repeats the `first` feed, but for an attention mask, which grows with the cache."""
    session, plan = api.compile(graph, target="interpreter", optimize=False).session(), _plan(graph)
    is_empty = {name: np.array(array.shape) == 0 for name, array in session.state.items()}
    masks = _growing_masks(graph) if any(state.growing_axis is not None for state in plan.states) else {}
    feeds = [first | {name: np.tile(first[name], step + 1) for name in masks if name in first} for step in range(count)]
    for step, feed in enumerate(feeds):
        feed |= {} if plan.flag is None else {CACHE_FLAG: np.full(np.array(plan.flag, int), step > 0)}
        expected = session.run(feed)
    zeros = {
        name: np.zeros(np.where(is_empty[name], 0, last.shape), last.dtype) for name, last in session.state.items()
    }
    fed_back = {name: (output, graph.defaults.get(name, zeros[name])) for name, output in state_pairs(graph).items()}
    return Steps(feeds, fed_back, expected)


def session_arguments(graph: Graph, feed: Mapping[str, object], in_place: bool) -> tuple[Graph, Mapping[str, object]]:
    """The graph that a target compiles, with caches that may grow `in_place`, and what a session passes to it."""
    if not state_pairs(graph):
        return graph, feed
    planned, arguments = plan_state(graph, in_place), list[Array]()

    def record(*arrays: Array) -> None:
        arguments.extend(arrays)
        raise StopIteration

    session = Session(record, planned.metadata["state_plan"])
    session.state = {name: np.asarray(feed[name]) for name in state_pairs(graph) if name in feed}
    with suppress(StopIteration):
        session.run({name: array for name, array in feed.items() if name not in state_pairs(graph)})
    return planned, {value.name: array for value, array in zip(planned.inputs, arguments, strict=True)}
