"""State that stays on the device although the session's caller gives and takes NumPy arrays."""

from __future__ import annotations

import numpy as np
import torch

from fusewright.ir import Array
from fusewright.targets.cuda.devices import bytes_of


class DeviceState:
    """A tensor that passes for a NumPy array. It is copied to the host only when someone reads it as one."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.shape = tensor, tuple(tensor.shape)

    def __getitem__(self, index: tuple[slice, ...]) -> DeviceState:
        return DeviceState(self.tensor[index])

    def __array__(self, dtype: object = None, copy: bool | None = None) -> Array:
        array = empty_array_like(self.tensor)
        if array.size:
            bytes_of(array).copy_(self.tensor.contiguous().view(-1).view(torch.uint8))
        return array

    def __reduce__(self) -> tuple[object, ...]:
        return np.asarray, (self.__array__(),)


def empty_array_like(tensor: torch.Tensor) -> Array:
    """Raises TypeError if NumPy has no such dtype."""
    return np.empty(tensor.shape, str(tensor.dtype).removeprefix("torch."))
