"""Ops that combine the elements along axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from fusewright.errors import GraphError
from fusewright.ir import (
    Array,
    Dimension,
    DType,
    Node,
    Op,
    Shape,
    TensorType,
    Value,
    composite,
    is_float,
    primitive,
    require,
)
from fusewright.ir.dimensions import at_most, maximum, product
from fusewright.ops.elementwise import as_dtype, common_dtype, equal, is_nan, where
from fusewright.ops.movement import broadcast_to, flip, normal_axis, replaced, reshape, reshaped, respell_axis

Axes = int | Sequence[int] | None
"""None stands for all."""


def identity_element(combiner: str, dtype: DType) -> float:
    """What reducing no elements by "add", "multiply", "maximum" or "minimum" gives."""
    if combiner in ("add", "multiply"):
        return int(combiner == "multiply")
    if dtype == np.bool_:
        return combiner == "minimum"
    low, high = (-np.inf, np.inf) if is_float(dtype) else (ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max)
    return low if combiner == "maximum" else high


def respell_axes(x: Value, *others: Value | None, axes: Axes, **attributes: object) -> dict[str, object]:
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


def _with_kept_axes(node: Node, reduced: Value) -> Value:
    """A value that is shaped like the node's result, reshaped to broadcast against its operand."""
    shape = tuple(1 if axis in node.attributes["axes"] else size for axis, size in enumerate(node.inputs[0].shape))
    return reshaped(reduced, shape)


@reduce_sum.differentiates
def _(node: Node, gradient: Value) -> list[Value]:
    return [broadcast_to(_with_kept_axes(node, gradient), shape=node.inputs[0].shape)]


@reduce_max.differentiates
@reduce_min.differentiates
def _(node: Node, gradient: Value) -> list[Value]:
    """Equal extremes share the gradient."""
    (x,) = node.inputs
    extreme = equal(x, _with_kept_axes(node, node.output)) | is_nan(x)
    count = reduce_sum(as_dtype(extreme, x.dtype), axes=node.attributes["axes"], keepdims=True)
    return [where(extreme, _with_kept_axes(node, gradient) / count, 0)]


@reduce_product.differentiates
def _(node: Node, gradient: Value) -> list[Value]:
    (x,), over = node.inputs, {"axes": node.attributes["axes"], "keepdims": True}
    others = product_of_others(x, lambda part: reduce_product(part, **over), lambda part: reduce_sum(part, **over))
    return [_with_kept_axes(node, gradient) * others]


def product_of_others(x: Value, multiplied: Callable[[Value], Value], summed: Callable[[Value], Value]) -> Value:
    """For each element, the product of the others in its group. The functions reduce each element's whole group."""
    zero = equal(x, 0)
    nonzero, flags, zeros = where(zero, 1, x), as_dtype(zero, x.dtype), where(zero, x, 0)
    other_zeros = summed(flags) - flags
    # A lone zero among the others stays a factor, since the second derivative depends on it.
    factor = where(equal(other_zeros, 0), 1, where(equal(other_zeros, 1), summed(zeros) - zeros, 0))
    return multiplied(nonzero) / nonzero * factor


def sum_to_shape(x: Value, shape: Shape) -> Value:
    """The transpose of broadcasting `shape` to that of `x`: the sum over every axis that was stretched."""
    if x.shape == shape:
        return x
    split: list[Dimension] = []
    summed = []
    for size, wanted in zip(x.shape, (1,) * (x.rank - len(shape)) + shape, strict=True):
        if size != wanted and size != 1 and not at_most(2, wanted):
            # Whether an unknown size stretches shows only at run time. The copies are then all of the axis, or one.
            summed.append(len(split))
            split.append(size // maximum(wanted, 1))
            split += [wanted] * (wanted != 1)
        else:
            split.append(wanted)
    if tuple(split) != x.shape:
        x = reshape(x, shape=split)
    x = reduce_sum(x, axes=summed) if summed else x
    return reshaped(x, shape)


@composite
def reduce_mean(x: Value, *, axes: Any = None, keepdims: bool = False) -> Value:
    return reduce_sum(x, axes=axes, keepdims=keepdims) / product(x.shape[axis] for axis in axes)


reduce_mean.normaliser = respell_axes


def _arg_reduction(name: str, function: Callable[..., Array]) -> Op:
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


@cumulative.differentiates
def _(node: Node, gradient: Value) -> list[Value]:
    (x,), axis = node.inputs, node.attributes["axis"]

    def sum_of_rest(terms: Value) -> Value:
        return flip(cumulative(flip(terms, [axis]), axis=axis), [axis])

    if node.attributes["combiner"] == "add":
        return [sum_of_rest(gradient)]
    # Dividing by an element removes it from the products, unless it is zero. Only the first zero has a slope.
    zero = equal(x, 0)
    first_zero = zero & equal(cumulative(as_dtype(zero, np.int64), axis=axis), 1)
    without_it = cumulative(where(first_zero, 1, x), axis=axis, combiner="multiply")
    divided = sum_of_rest(gradient * node.output) / where(zero, 1, x)
    return [where(first_zero, sum_of_rest(gradient * without_it), where(zero, 0, divided))]
