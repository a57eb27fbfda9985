"""Ops that combine the elements along axes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fusewright.errors import GraphError
from fusewright.ir import Array, DType, Op, TensorType, Value, composite, is_float, primitive, require
from fusewright.ir.dimensions import product
from fusewright.ops.elementwise import common_dtype
from fusewright.ops.movement import normal_axis, replaced, respell_axis


def identity_element(combiner: str, dtype: DType) -> Any:
    """What reducing no elements by "add", "multiply", "maximum" or "minimum" gives."""
    if combiner in ("add", "multiply"):
        return int(combiner == "multiply")
    if dtype == np.bool_:
        return combiner == "minimum"
    low, high = (-np.inf, np.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low if combiner == "maximum" else high


def respell_axes(x: Value, *others: Any, axes: Any, **attributes: Any) -> dict[str, Any]:
    """The normaliser of ops that have `axes`: None is all of them."""
    listed = range(x.rank) if axes is None else [axes] if isinstance(axes, int) else axes
    return {"axes": tuple(sorted({normal_axis(axis, x.rank) for axis in listed}))}


COMBINERS: dict[Op, str] = {}
"""For each reduction, the name of the scalar op that it repeats."""


def _reduction(name: str, combiner: str, kind: str) -> Op:
    def type_rule(x: Value, *, axes: Any = None, keepdims: bool = False) -> TensorType:
        sizes = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdims or axis not in axes]
        return TensorType(common_dtype(x, kind=kind), sizes)

    def meaning(x: Array, *, axes: tuple[int, ...], keepdims: bool) -> Array:
        wide = np.float64 if is_float(x.dtype) and combiner == "add" else x.dtype
        initial = identity_element(combiner, x.dtype)
        return getattr(np, combiner).reduce(x, axes, wide, keepdims=keepdims, initial=initial)

    op = Op(type_rule, name)
    op.type_rule, op.meaning, op.normaliser = type_rule, meaning, respell_axes
    COMBINERS[op] = combiner
    return op


reduce_sum = _reduction("reduce_sum", "add", "numbers")
reduce_product = _reduction("reduce_product", "multiply", "numbers")
reduce_max = _reduction("reduce_max", "maximum", "numbers or booleans")
reduce_min = _reduction("reduce_min", "minimum", "numbers or booleans")


@composite
def reduce_mean(x: Value, *, axes: Any = None, keepdims: bool = False) -> Value:
    return reduce_sum(x, axes=axes, keepdims=keepdims) / product(x.shape[axis] for axis in axes)


reduce_mean.normaliser = respell_axes


def _arg_reduction(name: str, function: Callable[..., Any]) -> Op:
    def type_rule(x: Value, *, axis: int, keepdims: bool = False, last: bool = False) -> TensorType:
        """The index of the extreme element, which is a NaN if there is one. Of equals, the first or the `last`."""
        common_dtype(x, kind="numbers or booleans")
        require(1, "be at most", x.shape[axis], "the length of the axis")
        return TensorType(np.int64, replaced(x.shape, axis, *[1] * keepdims))

    def meaning(x: Array, *, axis: int, keepdims: bool, last: bool) -> Array:
        found = function(np.flip(x, axis) if last else x, axis, keepdims=keepdims)
        return x.shape[axis] - 1 - found if last else found

    op = Op(type_rule, name)
    op.type_rule, op.meaning, op.normaliser = type_rule, meaning, respell_axis
    return op


argmax = _arg_reduction("argmax", np.argmax)
argmin = _arg_reduction("argmin", np.argmin)


@primitive
def cumulative(x: Value, *, axis: int, combiner: str = "add") -> TensorType:
    """Running results of "add" or "multiply" along `axis`, each including its own element."""
    if combiner not in ("add", "multiply"):
        raise GraphError(f"there is no running {combiner!r}")
    return TensorType(common_dtype(x, kind="numbers"), x.shape)


cumulative.normaliser = respell_axis
cumulative.means(lambda x, *, axis, combiner: getattr(np, combiner).accumulate(x, axis, x.dtype))
