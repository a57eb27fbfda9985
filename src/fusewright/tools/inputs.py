"""The inputs that a tool runs a model on, and the sentence by which every report owns up to random ones."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fusewright.evaluate import prepare_inputs
from fusewright.evaluate.samples import sample_inputs
from fusewright.ir import STRING, Array, Graph, TensorType
from fusewright.ir.state import state_pairs
from fusewright.tools import units

Feed = Mapping[str, object]
MOST_LISTED = 8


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


def inputs_for(graph: Graph, feed: Feed | None, seed: int = 0) -> tuple[dict[str, Array], InputsUsed]:
    """The checked arrays of `feed`, or else random ones."""
    given = sample_inputs(graph, seed) if feed is None else feed
    pairs = zip(graph.inputs, prepare_inputs(graph, given)[0], strict=True)
    arrays = {value.name: array for value, array in pairs if value.name in given}
    state = state_pairs(graph)
    return arrays, InputsUsed.of(dict(sorted(arrays.items(), key=lambda item: item[0] in state)), feed is None)
