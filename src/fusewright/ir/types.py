"""The types of values."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from fusewright.errors import GraphError
from fusewright.ir.dimensions import Dimension, Shape, as_dimension, product

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

STRING: DType = np.dtype(object)
HALF_FLOATS: tuple[DType, ...] = (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))
LARGEST_TENSOR_BYTES = 2**36
LARGEST_RANK = 32


def is_float(dtype: DType) -> bool:
    return "float" in dtype.name


def is_integer(dtype: DType) -> bool:
    return "int" in dtype.name


@dataclass(frozen=True, init=False)
class TensorType:
    """A dtype and a shape. Strings are tensors of dtype `STRING`."""

    dtype: DType
    shape: Shape

    def __init__(self, dtype: DTypeLike, shape: Iterable[object]) -> None:
        sizes = tuple(size if type(size) is int else as_dimension(size) for size in shape)
        object.__setattr__(self, "dtype", np.dtype(dtype))
        object.__setattr__(self, "shape", sizes)
        known = self.dtype.itemsize
        for size in sizes:
            if isinstance(size, int):
                if size < 0:
                    raise GraphError(f"the shape {list(sizes)} has a negative size")
                known *= size or 1
        if known > LARGEST_TENSOR_BYTES or len(sizes) > LARGEST_RANK:
            raise GraphError(f"{self} is past the limit of {LARGEST_TENSOR_BYTES >> 30} GiB and {LARGEST_RANK} axes")

    @property
    def size(self) -> Dimension:
        return product(self.shape)

    @property
    def bytes(self) -> Dimension:
        return self.size * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"{'string' if self.dtype == STRING else self.dtype.name}{list(self.shape)}"


@dataclass(frozen=True)
class SequenceType:
    """A Python list at run time. Elements may differ in shape; `element` is None where the rank is unknown too."""

    element: Type | None
    dtype: DType | None = None


@dataclass(frozen=True)
class OptionalType:
    """A value of the type `element`, or None."""

    element: Type


@dataclass(frozen=True)
class OpaqueType:
    """Anything else that only host nodes handle, such as a map. `description` belongs to the frontend."""

    description: bytes | None = None


Type: TypeAlias = TensorType | SequenceType | OptionalType | OpaqueType
