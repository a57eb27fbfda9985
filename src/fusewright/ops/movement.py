"""Ops that move elements without changing them. The gradients of `slice` and `pad` scatter: see indexing.py."""

from __future__ import annotations

import builtins
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from fusewright.errors import GraphError
from fusewright.ir import Array, Dimension, Node, Shape, TensorType, Value, primitive, require, unify
from fusewright.ir.dimensions import as_dimension, ceil_divide, minimum, product
from fusewright.ops.sources import as_value


def normal_axis(axis: int, rank: int) -> int:
    if not isinstance(axis, int) or not -rank <= axis < rank:
        raise GraphError(f"a tensor of rank {rank} has no axis {axis}")
    return axis % rank


def respell_axis(x: Value, *others: Value | None, axis: int, **attributes: object) -> dict[str, object]:
    """The normaliser of ops that have an `axis`."""
    return {"axis": normal_axis(axis, x.rank)}


Item = TypeVar("Item")


def replaced(items: Sequence[Item], position: int, *new: Item) -> tuple[Item, ...]:
    """`items`, with `new` in place of the item at `position`."""
    return (*items[:position], *new, *items[position + 1 :])


def _one_for_each_axis(x: Value, **lists: Sequence[object]) -> None:
    for name, items in lists.items():
        if len(items) != x.rank:
            raise GraphError(f"{name} has {len(items)} entries, but {x.type} has {x.rank} axes")


@primitive
def reshape(x: Value, *, shape: Shape) -> TensorType:
    """The same elements in row-major order. One size may be -1."""
    for size in shape:
        require(0, "be at most", size, "a size")
    require(x.size, "equal", product(shape), f"the number of elements in {list(x.shape)} and {list(shape)}")
    return TensorType(x.dtype, shape)


@reshape.normalises
def _(x: Value, *, shape: Shape) -> dict[str, object]:
    shape = tuple(map(as_dimension, shape))
    if shape.count(-1) == 1:
        if 0 in shape:
            raise GraphError(f"the -1 in {list(shape)} could be any size")
        shape = replaced(shape, shape.index(-1), x.size // -product(shape))
    return {"shape": shape}


reshape.means(lambda x, *, shape: x.reshape(shape))
reshape.differentiates(lambda node, gradient: [reshape(gradient, shape=node.inputs[0].shape)])


@primitive
def assume_shape(x: Value, *, shape: Shape) -> TensorType:
    """`x` itself. Each of its sizes must equal that in `shape`, and the result's type has the better known."""
    _one_for_each_axis(x, shape=shape)
    subject = f"the shapes {list(x.shape)} and {list(shape)}"
    return TensorType(x.dtype, [unify(wanted, size, subject) for size, wanted in zip(x.shape, shape, strict=True)])


assume_shape.means(lambda x, *, shape: x)
assume_shape.differentiates(lambda node, gradient: [assume_shape(gradient, shape=node.inputs[0].shape)])


@primitive
def transpose(x: Value, *, permutation: tuple[int, ...]) -> TensorType:
    """Axis `i` of the result is axis `permutation[i]` of `x`."""
    if sorted(permutation) != list(range(x.rank)):
        raise GraphError(f"{list(permutation)} is no permutation of the axes of {x.type}")
    return TensorType(x.dtype, [x.shape[axis] for axis in permutation])


transpose.means(lambda x, *, permutation: x.transpose(permutation))


@transpose.differentiates
def _(node: Node, gradient: Value) -> list[Value]:
    return [transpose(gradient, permutation=np.argsort(node.attributes["permutation"]).tolist())]


@primitive
def broadcast_to(x: Value, *, shape: Shape) -> TensorType:
    """`x` stretched to exactly `shape`."""
    if x.rank > len(shape):
        raise GraphError(f"{x.type} has more axes than {list(shape)}")
    for size in shape:
        require(0, "be at most", size, "a size")
    for size, wanted in zip(reversed(x.shape), reversed(shape), strict=False):
        require(size, "stretch to", wanted, f"broadcasting {list(x.shape)} to {list(shape)}")
    return TensorType(x.dtype, shape)


broadcast_to.means(lambda x, *, shape: np.broadcast_to(x, shape))
broadcast_to.differentiates(lambda node, gradient: [gradient])
broadcast_to.normaliser = assume_shape.normaliser = lambda x, *, shape: {"shape": tuple(map(as_dimension, shape))}


@primitive
def slice(x: Value, *, starts: Shape, sizes: Shape, steps: Shape = ()) -> TensorType:
    """Along each axis, `size` elements from `start` on, `step` apart. Nothing wraps or is clamped."""
    _one_for_each_axis(x, starts=starts, sizes=sizes, steps=steps)
    if 0 in steps:
        raise GraphError("a step cannot be zero")
    for length, start, size, step in zip(x.shape, starts, sizes, steps, strict=True):
        require(0, "be at most", size, "a slice's length")
        if size == length and (start, step) in ((0, 1), (length - 1, -1)):
            continue
        occupied = minimum(size, 1)  # An empty slice may start anywhere.
        for index in (start, start + (size - 1) * step):
            require(0, "be at most", index * occupied, "an index of the slice")
            require((index + 1) * occupied, "be at most", length, "the end of the slice")
    return TensorType(x.dtype, sizes)


slice.normaliser = lambda x, *, starts, sizes, steps: {"steps": steps or (1,) * x.rank}


@slice.means
def _(x: Any, *, starts: tuple[int, ...], sizes: tuple[int, ...], steps: tuple[int, ...]) -> Array:
    x = x[(*(builtins.slice(start, None, step) for start, step in zip(starts, steps, strict=True)), ...)]
    return x[(*map(builtins.slice, sizes), ...)]


@primitive
def concatenate(*parts: Value, axis: int) -> TensorType:
    """The parts, joined along `axis`."""
    shape = list(parts[0].shape)
    for part in parts[1:]:
        if part.dtype != parts[0].dtype or part.rank != len(shape):
            raise GraphError(f"{parts[0].type} and {part.type} cannot be joined")
        for position, size in enumerate(part.shape):
            if position == axis:
                shape[axis] += size
            elif size != shape[position]:
                shape[position] = unify(shape[position], size, f"axis {position} of the parts")
    return TensorType(parts[0].dtype, shape)


@concatenate.normalises
def _(*parts: Value, axis: int) -> dict[str, object]:
    if not parts or None in parts:
        raise GraphError("it needs at least one part, and none may be absent")
    return respell_axis(*parts, axis=axis)


concatenate.means(lambda *parts, axis: np.concatenate(parts, axis))


@concatenate.differentiates
def _(node: Node, gradient: Value) -> list[Value]:
    axis = node.attributes["axis"]
    edges = itertools.accumulate((part.shape[axis] for part in node.inputs), initial=0)
    return [slice_axis(gradient, axis, start, stop) for start, stop in itertools.pairwise(edges)]


@primitive
def pad(x: Value, fill: Value | None = None, *, low: Shape, high: Shape, mode: str = "constant") -> TensorType:
    """Adds `low` and `high` elements to each axis: the scalar `fill` (or zero), or by "edge", "reflect" or "wrap"."""
    _one_for_each_axis(x, low=low, high=high)
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise GraphError(f"there is no padding mode {mode!r}")
    if fill is not None and fill.type != TensorType(x.dtype, ()):
        raise GraphError(f"the fill must be a {x.dtype.name} scalar, not {fill.type}")
    for size, before, after in zip(x.shape, low, high, strict=True):
        require(0, "be at most", minimum(before, after), "the padding")
        if mode != "constant":
            require(minimum(before + after, 1), "be at most", size, f"the length of an axis padded by {mode}")
    return TensorType(x.dtype, [sum(sizes) for sizes in zip(x.shape, low, high, strict=True)])


@pad.means
def _(x: Array, fill: Array | None, *, low: tuple[int, ...], high: tuple[int, ...], mode: Any) -> Array:
    if mode != "constant" and x.ndim:
        return np.pad(x, list(zip(low, high, strict=True)), mode)
    shape = [sum(sizes) for sizes in zip(x.shape, low, high, strict=True)]
    result = np.full_like(x, 0 if fill is None else fill, shape=shape)  # In the order of x, so the copy is plain.
    result[tuple(builtins.slice(start, start + size) for start, size in zip(low, x.shape, strict=True))] = x
    return result


def full(shape: Iterable[Dimension], fill: object, dtype: DTypeLike | None = None) -> Value:
    """A tensor with `fill` everywhere, which takes no memory."""
    return broadcast_to(as_value(fill, dtype), shape=tuple(shape))


def slice_axis(x: Value, axis: int, start: Dimension, stop: Dimension, step: int = 1) -> Value:
    """`x[start:stop:step]` along one axis, for bounds that lie inside it and a positive step."""
    axis = normal_axis(axis, x.rank)
    starts, steps = replaced((0,) * x.rank, axis, start), replaced((1,) * x.rank, axis, step)
    return slice(x, starts=starts, sizes=replaced(x.shape, axis, ceil_divide(stop - start, step)), steps=steps)


def pad_axis(x: Value, axis: int, before: Dimension, after: Dimension, fill: Value | None = None) -> Value:
    """`x` with `fill`, or zeros, before and after one axis."""
    if before == after == 0:
        return x
    axis, zeros = normal_axis(axis, x.rank), (0,) * x.rank
    return pad(x, fill, low=replaced(zeros, axis, before), high=replaced(zeros, axis, after))


def flip(x: Value, axes: Iterable[int]) -> Value:
    flipped = {normal_axis(axis, x.rank) for axis in axes}
    starts = [size - 1 if axis in flipped else 0 for axis, size in enumerate(x.shape)]
    return slice(x, starts=starts, sizes=x.shape, steps=[-1 if axis in flipped else 1 for axis in range(x.rank)])


def unsqueeze(x: Value, axis: int) -> Value:
    axis = normal_axis(axis, x.rank + 1)
    return reshape(x, shape=(*x.shape[:axis], 1, *x.shape[axis:]))


def squeeze(x: Value, axis: int) -> Value:
    return reshape(x, shape=replaced(x.shape, normal_axis(axis, x.rank)))


def move_axis(x: Value, source: int, destination: int) -> Value:
    source, destination = normal_axis(source, x.rank), normal_axis(destination, x.rank)
    order = [axis for axis in range(x.rank) if axis != source]
    order.insert(destination, source)
    return x if source == destination else transpose(x, permutation=order)


def along_axis(vector: Value, axis: int, rank: int) -> Value:
    """A vector, reshaped to broadcast along `axis` of a tensor of this rank."""
    trailing = rank - 1 - normal_axis(axis, rank)
    return reshape(vector, shape=(vector.size, *(1,) * trailing)) if trailing or vector.rank != 1 else vector


def reshaped(x: Value, shape: Sequence[Dimension]) -> Value:
    """Like `reshape`, but it adds no node if `x` has the shape already."""
    return x if x.shape == tuple(shape) else reshape(x, shape=shape)


def with_shape(x: Value, shape: Sequence[Dimension]) -> Value:
    """Like `assume_shape`, but it adds no node if the sizes are known to be equal."""
    return x if x.shape == tuple(shape) else assume_shape(x, shape=shape)


def tile(x: Value, repeats: Sequence[Dimension]) -> Value:
    """`x` repeated so many times along each of its axes."""
    pairs = list(zip(repeats, x.shape, strict=True))
    shape = [count * size for count, size in pairs]
    if all(1 in pair for pair in pairs):
        return broadcast_to(x, shape=shape)
    spaced = reshape(x, shape=[item for size in x.shape for item in (1, size)])
    return reshape(broadcast_to(spaced, shape=[item for pair in pairs for item in pair]), shape=shape)


def flattened(x: Value) -> Value:
    return reshaped(x, [x.size])


def stack(parts: Sequence[Value], axis: int) -> Value:
    """The parts, joined along a new axis."""
    return concatenate(*(unsqueeze(part, axis) for part in parts), axis=axis)
