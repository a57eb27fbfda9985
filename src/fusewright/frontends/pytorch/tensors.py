"""Between PyTorch's tensors and NumPy's arrays, without copying."""

from __future__ import annotations

import ml_dtypes
import numpy as np
import torch

from fusewright.ir import Array, DType

NAMES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
NUMPY_DTYPES: dict[torch.dtype, DType] = {getattr(torch, name): np.dtype(name) for name in NAMES}
TORCH_DTYPES = {dtype: original for original, dtype in NUMPY_DTYPES.items()}


def as_array(tensor: torch.Tensor) -> Array:
    """Not by `Tensor.numpy`, after which the caller could never resize the tensor again."""
    if tensor.dtype == torch.bfloat16:
        return as_array(tensor.detach().view(torch.int16)).view(ml_dtypes.bfloat16)
    return np.from_dlpack(tensor.detach().resolve_neg())


def as_tensor(array: Array) -> torch.Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def traced_sizes(sizes: tuple[int | torch.SymInt, ...]) -> list[int]:
    """Sizes or strides as they were in the call that was traced. `int` would make PyTorch fix them for good."""
    return [size.node.hint if isinstance(size, torch.SymInt) else size for size in sizes]


def memory_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """The axes from the outermost in memory to the innermost, such as (0, 2, 3, 1) for channels last."""
    sizes, strides = traced_sizes(tensor.shape), traced_sizes(tensor.stride())
    return tuple(sorted(range(tensor.ndim), key=lambda axis: (-strides[axis], sizes[axis] == 1)))


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill the start of the tensor's storage, in some order of the axes."""
    sizes, strides, filled = traced_sizes(tensor.shape), traced_sizes(tensor.stride()), 1
    for axis in reversed(memory_order(tensor)):
        if sizes[axis] > 1 and strides[axis] != filled:
            return False
        filled *= max(sizes[axis], 1)
    return traced_sizes((tensor.storage_offset(),)) == [0]
