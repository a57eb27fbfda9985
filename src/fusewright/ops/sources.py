"""Values that have no operands, and the passage between sizes and values."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from numpy.typing import DTypeLike

from fusewright.errors import GraphError
from fusewright.ir import Array, Dimension, Polynomial, Shape, Symbol, TensorType, Value, primitive, require
from fusewright.ir.dimensions import LARGEST_SIZE


def input(name: str, shape: Iterable[Dimension | str | None], dtype: DTypeLike = np.float32) -> Value:
    """An input of a graph. A size is an integer, a name, or None for an unknown."""
    return Value(TensorType(dtype, shape), name)


@primitive
def constant_op(*, array: Array) -> TensorType:
    """A fixed array."""
    return TensorType(array.dtype, array.shape)


constant_op.name = "constant"
constant_op.means(lambda *, array: array)


def constant(data: object, dtype: DTypeLike | None = None, *, name: str = "") -> Value:
    """A constant. An array is not copied, and Python's floats become float32. A `name` makes it a weight."""
    try:
        array = np.asarray(data, dtype)
    except (OverflowError, TypeError, ValueError) as problem:
        raise GraphError(f"a constant cannot be made of this {type(data).__name__}: {problem}") from None
    if array.dtype.kind in "UT":
        array = array.astype(object)
    if dtype is None and array.dtype == np.float64 and not isinstance(data, (np.ndarray, np.generic)):
        array = array.astype(np.float32)
    value = constant_op(array=array)
    value.name = name
    return value


@primitive
def dimensions(*, values: Shape, shape: tuple[int, ...]) -> TensorType:
    """An int64 tensor that holds sizes, in row-major order."""
    require(len(values), "equal", int(np.prod(shape)), "the number of values")
    return TensorType(np.int64, shape)


dimensions.means(lambda *, values, shape: np.array(values, np.int64).reshape(shape))


@primitive
def iota(*, size: Dimension) -> TensorType:
    """The int64 numbers from 0 up to `size`."""
    require(0, "be at most", size, "the length")
    return TensorType(np.int64, [size])


iota.means(lambda *, size: np.arange(size, dtype=np.int64))


def as_value(item: object, dtype: DTypeLike | None = None) -> Value:
    """A value for a number, an array or a size."""
    if isinstance(item, Polynomial):
        value = dimensions(values=(item,), shape=())
        return value if dtype is None or dtype == value.dtype else Value.operators["cast"](value, dtype=dtype)
    return item if isinstance(item, Value) else constant(item, dtype)


def as_size(value: Value, *, signed: bool = False) -> Dimension:
    """The content of an int64 scalar as a size, for shapes that depend on data.

    The run fails if it is negative or past `LARGEST_SIZE`. With `signed`, it is clamped to +-`LARGEST_SIZE`.
    """
    if value.type != TensorType(np.int64, ()):
        raise GraphError(f"a size must be an int64 scalar, not {value.type}")
    if value.constant is not None:
        return int(value.constant)
    symbol = Symbol("size", -LARGEST_SIZE if signed else 0)
    symbol.source = value
    return symbol.dimension


Value.operators["as_value"] = as_value
