"""The parts of a support vector machine that other ops would compute slowly or with less accuracy."""

from __future__ import annotations

import numpy as np

from fusewright.ir import Array, TensorType, Value, primitive, unify
from fusewright.ops.elementwise import common_dtype

COUPLING_ROUNDS, COUPLING_TOLERANCE = 100, 0.005
"""libsvm's. The tolerance is loose enough that results agree only if they stop at the same round."""


@primitive
def squared_distances(x: Value, points: Value) -> TensorType:
    """From each row of `x` to each column of `points`. A matrix product would lose digits to cancellation."""
    unify(x.shape[1], points.shape[0], "the number of features")
    return TensorType(common_dtype(x, points), (x.shape[0], points.shape[1]))


@squared_distances.means
def _(x: Array, points: Array) -> Array:
    total = np.zeros((len(x), points.shape[1]), x.dtype)
    for feature, coordinates in zip(x.T, points, strict=True):
        total += np.square(feature[:, None] - coordinates)
    return total


@primitive
def couple_probabilities(pairwise: Value) -> TensorType:
    """The probabilities of classes that best agree with `pairwise[row, i, j]`, the chance of i against j.

    The diagonal is 0. This is libsvm's iteration.
    """
    return TensorType(pairwise.dtype, pairwise.shape[:2])


@couple_probabilities.means
def _(pairwise: Array) -> Array:
    rows, classes, _ = pairwise.shape
    matrix = np.eye(classes) * (pairwise**2).sum(1)[:, None] - pairwise * pairwise.mT
    chances = np.full((rows, classes), 1 / classes)

    def residuals() -> Array:
        products = np.einsum("rij,rj->ri", matrix, chances)
        return products - (chances * products).sum(1, keepdims=True)

    for _ in range(COUPLING_ROUNDS):
        # A row with NaN takes one round, which spreads it.
        unsettled = ~(np.abs(residuals()).max(1) < COUPLING_TOLERANCE / classes) & ~np.isnan(chances[:, 0])
        if not unsettled.any():
            break
        for place in range(classes):
            chances[:, place] -= unsettled * residuals()[:, place] / matrix[:, place, place]
            chances /= chances.sum(1, keepdims=True)
    return chances
