"""Whether two results really differ, or only as much as rounding explains."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from fusewright import ops
from fusewright.evaluate import interpret
from fusewright.evaluate.samples import KEEPS_ELEMENTS
from fusewright.ir import Array, Graph, Node, TensorType, Value, is_float, map_subgraphs, rebuild
from fusewright.tools.files import flatten
from fusewright.transforms.extract import varying_values

TOLERANCE = 1e-4
JITTER = 4e-6
"""The relative error of one long float32 sum, added in another order."""
NOISE_MARGIN = 4
SENTINEL = 1e30
"""Attention masks hold numbers past this in place of infinity. They say nothing of a tensor's scale."""


def magnitude(array: Array) -> float:
    """The largest ordinary absolute value."""
    absolute = np.abs(array)
    with np.errstate(over="ignore"):
        return float(absolute.max(initial=0, where=absolute < SENTINEL))


def relative_error(got: Any, want: Any) -> float:
    """The largest difference as a share of the largest expected value.

    It is infinite for another shape, or for a NaN or an infinity on one side only.
    """
    if not isinstance(want, np.ndarray) or not isinstance(got, np.ndarray):
        got, want = flatten({"": got}), flatten({"": want})
        errors = (relative_error(got[name], want[name]) for name in want)
        return max(errors, default=0.0) if got.keys() == want.keys() else np.inf
    if got.shape != want.shape:
        return np.inf
    if np.array_equal(got, want):
        return 0.0
    if want.dtype.kind in "OUST":
        return np.inf
    if not is_float(want.dtype):  # Subtract first: float64 does not hold every int64.
        distance = np.maximum(got, want).astype(np.uint64).ravel() - np.minimum(got, want).astype(np.uint64).ravel()
        return float(distance.max()) / max(magnitude(want.astype(np.float64)), 1)
    wide = np.float64 if want.dtype == np.float64 else np.float32
    got, want = got.astype(wide, copy=False), want.astype(wide, copy=False)
    with np.errstate(all="ignore"):
        errors = np.abs(got - want) / np.maximum(np.abs(want), magnitude(want))
        worst = errors.max(initial=0, where=(got != want) & ~(np.isnan(got) & np.isnan(want)))
    return np.inf if np.isnan(worst) else float(worst)


def allowance(want: Any, inputs: Iterable[Any], tolerance: float) -> float:
    """The relative error that is always let pass in a result that was computed from `inputs`.

    Integers must be equal. A float may be off by a few of its own steps, or by a few steps of its inputs:
    a sigmoid that gives 1e-9 and one that gives 0 are both right.
    """
    if not isinstance(want, np.ndarray):
        return tolerance
    if not is_float(want.dtype):
        return 0.0
    steps = 4 * float(ml_dtypes.finfo(want.dtype).eps)
    scales = [magnitude(item) for item in inputs if isinstance(item, np.ndarray) and is_float(item.dtype)]
    return max(tolerance, steps, steps * min(max(scales, default=0), 1) / max(magnitude(want), 1e-30))


def rounding_noise(graph: Graph, feed: Mapping[str, Any], seed: int = 0) -> dict[str, float]:
    """How far each output moves when every float in the graph is shaken by about one rounding error."""
    calm, shaken = interpret(graph, feed), interpret(_shaken(graph, np.random.default_rng(seed)), feed)
    return {name: relative_error(shaken[name], calm[name]) for name in calm}


def explained_by_rounding(graph: Graph, feed: Mapping[str, Any], errors: Mapping[str, float]) -> bool:
    """Whether the graph itself magnifies rounding to these errors, as cancellation and thresholds do."""
    if np.inf in errors.values():
        return False
    left = dict(errors)
    for seed in range(3):  # A threshold may flip on one try and not on the next.
        if left:
            noise = rounding_noise(graph, feed, seed)
            left = {name: error for name, error in left.items() if not error <= NOISE_MARGIN * noise[name] < np.inf}
    return not left


def _shaken(graph: Graph, generator: np.random.Generator) -> Graph:
    varying = varying_values(graph)

    def jitter(array: Array) -> list[Array]:
        spread = max(JITTER, float(ml_dtypes.finfo(array.dtype).eps))
        factors = 1 + spread * (2 * generator.random(array.shape, np.float32) - 1)
        exact = np.floor(array * 256) == array * 256  # Round numbers, such as counts and halves, were never rounded.
        return [np.where(exact, array, array * factors)]

    def shake(value: Value) -> Value:
        if not isinstance(value.type, TensorType) or not is_float(value.dtype) or value.dtype.itemsize == 1:
            return value
        return ops.opaque(value, kind="rounding", types=[value.type], run=jitter)[0]

    def transform(node: Node, inputs: list[Any]) -> list[Value]:
        outputs = map_subgraphs(node, inputs, lambda body: _shaken(body, generator)).outputs
        rounds = node.output in varying and node.op not in KEEPS_ELEMENTS
        return [shake(value) if rounds else value for value in outputs]

    return rebuild(graph, transform, {value: shake(value) for value in graph.inputs if value in varying})
