"""How far rounding the activations moves each layer's channels on average. Their biases can undo that.

A channel that hardly varies is always rounded the same way, and so is every flat part of an image.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.evaluate import interpret
from fusewright.ir import Array, Graph, Node, Value
from fusewright.transforms.quantize.calibration import Feeds
from fusewright.transforms.quantize.insertion import Candidate

FEWEST_SAMPLES = 4
"""With fewer, the corrections would suit just those."""
FEWEST_POSITIONS = 16
"""In one sample. The mean of fewer errors is mostly chance."""


def _by_channel(adder: Node, array: Array) -> Array:
    return np.moveaxis(array, -1 if adder.op is ops.add else 1, -1)


def measure_drifts(graph: Graph, candidate: Candidate, feeds: Feeds) -> dict[Node, Array]:
    """Each layer is corrected as soon as it is measured, so that later ones do not make up for it again."""
    adders = {adder.output: adder for adder in candidate.biased.values()}
    expected: dict[Node, Array] = {}
    found: dict[Node, list[Array]] = defaultdict(list)

    def means(adder: Node, array: Array) -> Array:
        return _by_channel(adder, array).mean(tuple(range(array.ndim - 1)), np.float64)

    def remember(value: Value, array: Any) -> None:
        if value in adders and array.size >= FEWEST_POSITIONS * _by_channel(adders[value], array).shape[-1]:
            expected[adders[value]] = means(adders[value], array)

    def correct(value: Value, array: Any) -> None:
        if (adder := candidate.biased.get(value)) in expected:
            found[adder].append(drift := means(adder, array) - expected.pop(adder))
            _by_channel(adder, array)[...] -= drift

    for feed in feeds:
        interpret(graph, feed, remember)
        interpret(candidate.graph, feed, correct)
    return {adder: _shrunk(np.array(drifts)).astype(np.float32) for adder, drifts in found.items()}


def _shrunk(drifts: Array) -> Array:
    """The mean over the samples, less the share of it that their disagreement explains."""
    mean = drifts.mean(0)
    chance = drifts.var(0, ddof=1).sum() / len(drifts) if len(drifts) > 1 else np.inf
    return mean * max(1 - chance / (np.square(mean).sum() or 1), 0)
