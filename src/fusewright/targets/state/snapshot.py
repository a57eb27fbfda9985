"""The arrays of `session.state`, as users read and assign them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fusewright.errors import InputError
from fusewright.ir import Array
from fusewright.targets.state.plan import State


class Snapshot(dict[str, Array]):
    """A session's state at one moment. Assigning an entry changes the session too."""

    def __init__(self, assign: Callable[[Mapping[str, ArrayLike]], None], values: Mapping[str, Array]) -> None:
        super().__init__({name: _read_only(array) for name, array in values.items()})
        self._assign = assign

    def __setitem__(self, name: str, value: ArrayLike) -> None:
        self.update({name: value})

    def update(self, *others: Any, **named: Any) -> None:
        self._assign(values := dict(*others, **named))
        super().update(values)

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (dict(self),)


def _read_only(array: Array) -> Array:
    if not hasattr(array, "is_cuda"):  # PyTorch's tensors have no such flag.
        array = np.asarray(array).view()
        array.flags.writeable = False
    return array


def checked_copy(state: State, value: Any) -> Array:
    """A copy, so that the caller may go on using the array."""
    array = value.clone() if hasattr(value, "is_cuda") and value.is_cuda else np.array(value)
    if isinstance(value, (list, tuple, int, float)) and np.can_cast(array.dtype, state.type.dtype, "same_kind"):
        array = array.astype(state.type.dtype)
    dtype, shape, declared = str(array.dtype).removeprefix("torch."), list(array.shape), state.type.shape
    fixed_differ = any(isinstance(size, int) and size != given for size, given in zip(declared, shape, strict=False))
    if dtype != state.type.dtype.name or len(shape) != len(declared) or fixed_differ:
        raise InputError(f"the state {state.name!r} must be {state.type}, got {dtype}{shape}")
    return array
