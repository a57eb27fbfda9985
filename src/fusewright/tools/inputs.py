"""The inputs that a tool runs a model on, and the sentence by which every report owns up to random ones."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fusewright.evaluate import prepare_inputs
from fusewright.evaluate.samples import sample_inputs, sample_sizes
from fusewright.ir import STRING, Array, Graph, Symbol, TensorType, specialise
from fusewright.ir.state import state_pairs
from fusewright.tools import units
from fusewright.tools.stateful import callers_part, decoding_sizes, session_arguments

Feed = Mapping[str, object]
MOST_LISTED = 8
USUAL_PAST = 16
"""The positions in a made-up cache."""


@dataclass(frozen=True)
class InputsUsed:
    """`types` has each input's dtype and shape."""

    random: bool
    types: dict[str, str]

    @classmethod
    def of(cls, feed: Feed, random: bool) -> InputsUsed:
        return cls(random, {name: array_type(item) for name, item in feed.items() if isinstance(item, np.ndarray)})

    def __str__(self) -> str:
        listed = units.listed([f"{name} {type}" for name, type in self.types.items()], MOST_LISTED) or "none"
        return f"Run on {'random' if self.random else 'the given'} inputs: {listed}."


def array_type(array: Array) -> str:
    return str(TensorType(STRING if array.dtype.kind in "OUST" else array.dtype, array.shape))


def sizes_for(graph: Graph, feed: Feed | None) -> Mapping[Symbol, int]:
    """The open sizes that `feed` has, or else those of the random inputs."""
    if feed is None:
        return decoding_sizes(graph, USUAL_PAST) or sample_sizes(graph)
    return prepare_inputs(graph, _with_state(graph, feed))[1]


def _random_feed(graph: Graph, seed: int, past: int) -> dict[str, Array]:
    sizes = decoding_sizes(graph, past)
    return sample_inputs(specialise(graph, sizes) if sizes else graph, seed)


def random_first_step(graph: Graph, seed: int) -> dict[str, Array]:
    """Random inputs for a compiled model's first call."""
    return callers_part(graph, _random_feed(graph, seed, past=0))


def _with_state(graph: Graph, feed: Feed) -> Feed:
    """State that `feed` leaves out has its initial value."""
    return session_arguments(graph, feed, in_place=False)[1] if state_pairs(graph).keys() - feed.keys() else feed


def inputs_for(graph: Graph, feed: Feed | None, seed: int = 0) -> tuple[dict[str, Array], InputsUsed]:
    """The checked arrays of `feed`, or else random ones."""
    given = _random_feed(graph, seed, USUAL_PAST) if feed is None else _with_state(graph, feed)
    pairs = zip(graph.inputs, prepare_inputs(graph, given)[0], strict=True)
    arrays = {value.name: array for value, array in pairs if value.name in given}
    state = state_pairs(graph)
    return arrays, InputsUsed.of(dict(sorted(arrays.items(), key=lambda item: item[0] in state)), feed is None)
