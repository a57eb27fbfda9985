"""Large constants that are computed only when they are read.

Lowering pads, reorders and transforms weights. Doing that at once would hold a second copy of every weight, so it
keeps the recipes instead, and the target computes one weight at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from fusewright.ir.types import Array, TensorType

SMALLEST_DEFERRED_BYTES = 256 << 10
MOST_STEPS = 32
"""Each reading repeats every step of the recipe, so a longer one is computed at once."""


class Deferred(NDArrayOperatorsMixin):
    """Stands for the array `function(*operands)`. Its shape and dtype are free; any other use computes it anew."""

    __hash__ = object.__hash__

    def __init__(self, type: TensorType, function: Callable[..., Array], operands: Sequence[object]) -> None:
        self.dtype, self.shape = type.dtype, cast("tuple[int, ...]", type.shape)
        self.ndim, self.size, self.itemsize = len(self.shape), math.prod(self.shape), self.dtype.itemsize
        self.nbytes = self.size * self.itemsize
        self._function, self._operands = function, tuple(operands)
        self._steps: int = 1 + sum(operand._steps for operand in operands if isinstance(operand, Deferred))

    @property
    def is_worth_deferring(self) -> bool:
        return self.nbytes >= SMALLEST_DEFERRED_BYTES and self._steps <= MOST_STEPS

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        with np.errstate(all="ignore"):
            result = np.asarray(self._function(*map(_computed, self._operands)), self.dtype)
        return np.array(result, dtype, copy=copy)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: object, **options: object) -> object:
        return getattr(ufunc, method)(*map(_computed, operands), **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return iter(np.asarray(self))


def _computed(operand: object) -> object:
    return np.asarray(operand) if isinstance(operand, Deferred) else operand
