"""Whether two results really differ, or only as much as rounding explains."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import ml_dtypes
import numpy as np

from fusewright import ops
from fusewright.evaluate import interpret
from fusewright.evaluate.samples import KEEPS_ELEMENTS
from fusewright.ir import Array, Graph, Node, TensorType, Value, is_float, map_subgraphs, rebuild
from fusewright.tools import units
from fusewright.tools.files import flatten
from fusewright.transforms.extract import varying_values

TOLERANCE = 1e-4
JITTER = 4e-6
"""The relative error of one long float32 sum, added in another order."""
NOISE_MARGIN = ROUNDING_STEPS = 4
SENTINEL = 1e30
"""Attention masks hold numbers past this in place of infinity. They say nothing of a tensor's scale."""


def magnitude(array: Array) -> float:
    """The largest ordinary absolute value."""
    absolute = np.abs(array)
    with np.errstate(over="ignore"):
        return float(absolute.max(initial=0, where=absolute < SENTINEL))


def relative_error(got: object, want: object) -> float:
    """The largest difference as a share of the largest expected value.

    It is infinite for another shape, or for a NaN or an infinity on one side only.
    """
    if not isinstance(want, np.ndarray) or not isinstance(got, np.ndarray):
        ours, theirs = flatten({"": got}), flatten({"": want})
        errors = (relative_error(ours[name], theirs[name]) for name in theirs)
        return max(errors, default=0.0) if ours.keys() == theirs.keys() else np.inf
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
        shares = np.abs(np.subtract(got, want)) / np.maximum(np.abs(want), magnitude(want))
        worst = shares.max(initial=0, where=(got != want) & ~(np.isnan(got) & np.isnan(want)))
    return np.inf if np.isnan(worst) else float(worst)


def within_precision(error: float, want: object, inputs: Iterable[object]) -> str | None:
    """The evidence, if any, that the error is only a few rounding steps of the result or of its `inputs`.

    A sigmoid that gives 1e-9 and one that gives 0 are both right.
    """
    if not isinstance(want, np.ndarray) or not is_float(want.dtype):
        return None
    steps = ROUNDING_STEPS * float(ml_dtypes.finfo(want.dtype).eps)
    if error <= steps:
        return f"that is within {ROUNDING_STEPS} rounding steps of {want.dtype.name}"
    scales = [magnitude(item) for item in inputs if isinstance(item, np.ndarray) and is_float(item.dtype)]
    scale, largest = min(max(scales, default=0), 1), max(magnitude(want), 1e-30)
    if error * largest <= steps * scale:
        return (
            f"its largest element is only {magnitude(want):.2g}, so the difference of {error * largest:.2g} is within "
            f"{ROUNDING_STEPS} rounding steps of its inputs, which reach {max(scales):.2g}"
        )
    return None


def tolerated(error: float, want: object, tolerance: float) -> bool:
    """Integers must be equal."""
    is_exact = isinstance(want, np.ndarray) and not is_float(want.dtype)
    return error <= (0 if is_exact else tolerance)


def magnified_rounding(graph: Graph, feed: Mapping[str, object], errors: Mapping[str, float]) -> dict[str, str]:
    """The evidence for each output whose error the graph itself makes out of rounding, by cancellation or a threshold.

    Each try shakes every float in the graph by about one rounding error, and sees how far the outputs move.
    """
    evidence, left = {}, {name: error for name, error in errors.items() if error < np.inf}
    calm = interpret(graph, feed) if left else {}
    for seed in range(3):  # A threshold may flip on one try and not on the next.
        shaken = interpret(_shaken(graph, np.random.default_rng(seed)), feed) if left else {}
        for name in list(left):
            if left[name] <= NOISE_MARGIN * (noise := relative_error(shaken[name], calm[name])) < np.inf:
                evidence[name] = (
                    f"the reference itself moves by {units.error(noise)} when each of its floats is changed by one "
                    "rounding error"
                )
                del left[name]
    return evidence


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

    def transform(node: Node, inputs: Sequence[Value | None]) -> list[Value]:
        outputs = map_subgraphs(node, inputs, lambda body: _shaken(body, generator)).outputs
        rounds = node.output in varying and node.op not in KEEPS_ELEMENTS
        return [shake(value) if rounds else value for value in outputs]

    return rebuild(graph, transform, {value: shake(value) for value in graph.inputs if value in varying})
