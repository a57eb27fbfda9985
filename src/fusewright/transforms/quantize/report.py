"""How far each layer of a quantised graph is from the float one."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fusewright import ops
from fusewright.evaluate import interpret
from fusewright.ir import Array, Graph, Value
from fusewright.transforms.quantize.calibration import Feeds, is_activation
from fusewright.transforms.quantize.insertion import Candidate
from fusewright.transforms.quantize.plan import Plan, activations, moves_elements


@dataclass(frozen=True)
class Layer:
    """A node of the float graph, with any bias and activation that were merged into it."""

    name: str
    op: str
    quantised: bool
    error: float
    """The RMS error of its result over the RMS of the float result. It includes that of the layers before."""
    reason: str
    """Why it is left in float, if it is."""


def measure_errors(graph: Graph, candidates: Sequence[Candidate], feeds: Feeds) -> list[dict[Value, float]]:
    """For each candidate, the relative error of each float value."""
    expected: dict[Value, Array] = {}
    totals: list[dict[Value, Array]] = [defaultdict(partial(np.zeros, 2)) for _ in candidates]

    def remember(value: Value, array: Any) -> None:
        if is_activation(value):
            expected[value] = array

    def compare(sums: dict[Value, Array], originals: Mapping[Value, Value], value: Value, array: Any) -> None:
        want = expected.get(originals.get(value, value)) if value in originals else None
        if want is not None and want.shape == array.shape:
            if not (finite := np.isfinite(want)).all():
                want, array = want[finite], array[finite]
            sums[originals[value]] += [np.square(part, dtype=np.float64).sum() for part in (array - want, want)]

    for feed in feeds:
        interpret(graph, feed, remember)
        for (quantised, counterparts, _), sums in zip(candidates, totals, strict=True):
            interpret(quantised, feed, partial(compare, sums, {new: old for old, new in counterparts.items()}))
    return [{value: math.sqrt(wrong / (whole or 1)) for value, (wrong, whole) in sums.items()} for sums in totals]


def describe_layers(plan: Plan, errors: Mapping[Value, float]) -> list[Layer]:
    layers: list[Layer] = []
    for node in plan.graph.nodes:
        computes = not moves_elements(node) and node.op not in (ops.concatenate, ops.dequantize)
        if not activations(node) or not computes or plan.continues(node, plan.integer):
            continue
        last = node
        while (user := plan.only_user(last.output)) and plan.continues(user, plan.integer):
            last = user
        name = node.origins[0] if node.origins else node.output.name or f"{node.op.name}_{len(layers)}"
        error = errors.get(last.output, 0.0)
        layers.append(Layer(name, node.op.name, node in plan.integer, error, plan.reasons.get(node, "")))
    return layers
