"""The calls by which a model with state is timed: what each is fed, and what the last must give."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fusewright import api
from fusewright.evaluate.samples import sample_inputs
from fusewright.ir import Array, Graph, specialise
from fusewright.ir.dimensions import as_symbol
from fusewright.ir.state import state_pairs
from fusewright.targets.state.plan import CACHE_FLAG
from fusewright.tools.inputs import Feed


class Steps(NamedTuple):
    """`fed_back` has, for each state, the output that feeds it and its initial value."""

    feeds: list[dict[str, Array]]
    fed_back: dict[str, tuple[str, Array]]
    expected: dict[str, Array]


def steps_for(graph: Graph, feed: Feed | None, count: int, seed: int) -> Steps:
    """Each step repeats `feed`, but for an attention mask, which grows with the cache."""
    model = api.compile(graph, target="interpreter", optimize=False)
    session, pairs = model.session(), state_pairs(graph)
    empty_axes = {name: np.array(array.shape) == 0 for name, array in session.state.items()}
    grows = any(axes.any() for axes in empty_axes.values())
    first = random_feed(graph, seed) if feed is None else {name: np.asarray(array) for name, array in feed.items()}
    open_ended = {value.name for value in graph.inputs if value.rank and not isinstance(value.shape[-1], int)}
    masks = [name for name in first if grows and name in open_ended and "mask" in name and "encoder" not in name]
    flags = [value for value in graph.inputs if value.name == CACHE_FLAG and value.name not in model.inputs]
    feeds = [
        first
        | {name: np.tile(first[name], step + 1) for name in masks}
        | {flag.name: np.full([1] * flag.rank, step > 0) for flag in flags}
        for step in range(count)
    ]
    for step in feeds:
        expected = session.run(step)
    zeros = {
        name: np.zeros(np.where(empty_axes[name], 0, last.shape), last.dtype) for name, last in session.state.items()
    }
    return Steps(feeds, {name: (pairs[name], graph.defaults.get(name, zeros[name])) for name in pairs}, expected)


def random_feed(graph: Graph, seed: int) -> dict[str, Array]:
    """Random inputs for a compiled model's first call, without those that its session supplies."""
    if not state_pairs(graph):
        return sample_inputs(graph, seed)
    model = api.compile(graph, target="interpreter", optimize=False)
    empty_axes = {name: np.array(array.shape) == 0 for name, array in model.session().state.items()}
    grows = any(axes.any() for axes in empty_axes.values())
    sample = sample_inputs(_for_one_position(graph, empty_axes) if grows else graph, seed)
    return {name: array for name, array in sample.items() if name in model.inputs}


def _for_one_position(graph: Graph, empty_axes: dict[str, Array]) -> Graph:
    """A decoder's first step: one token, and an empty cache."""
    past = {
        as_symbol(size)
        for value in graph.inputs
        if value.name in empty_axes
        for size, is_empty in zip(value.shape, empty_axes[value.name], strict=True)
        if is_empty
    }
    given = {as_symbol(size) for value in graph.inputs if value.name not in empty_axes for size in value.shape}
    return specialise(graph, {symbol: int(symbol in given or symbol not in past) for symbol in graph.input_symbols})
