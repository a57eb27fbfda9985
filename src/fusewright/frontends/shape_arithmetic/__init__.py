"""Arithmetic on shapes, done while a file of any format is read, so that it leaves no nodes behind.

The functions here answer one question each. A reader that asks many keeps a `ShapeEvaluator`, which remembers.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from fusewright import ops
from fusewright.errors import UnsupportedError
from fusewright.frontends.shape_arithmetic.evaluator import Element, Entry, ShapeEvaluator, scalar
from fusewright.frontends.shape_arithmetic.scalar_ops import is_equal, is_less
from fusewright.ir import Array, Dimension, Value


def known(value: Value, role: str) -> Array:
    """The array of a value that must not depend on the model's inputs."""
    if (array := ShapeEvaluator().constant(value)) is None:
        raise UnsupportedError(f"{role} must be constant")
    return array


def integers(value: Value, role: str) -> list[int]:
    return [int(item) for item in known(value, role).flat]


def sizes(value: Value) -> list[Dimension]:
    """The elements of an integer tensor as sizes. They may be negative, and may depend on data."""
    return ShapeEvaluator().sizes(value, signed=True)


def tensor_of_sizes(values: Sequence[Dimension], dtype: DTypeLike = np.int64) -> Value:
    """A vector that holds the sizes. It is a constant if they are all fixed."""
    if all(isinstance(size, int) for size in values):
        return ops.constant(values, dtype)
    return ops.as_dtype(ops.dimensions(values=tuple(values), shape=(len(values),)), dtype)
