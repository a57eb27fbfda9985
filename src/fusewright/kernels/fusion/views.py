"""Ops that only renumber elements, as functions from an index of the result to an index of the operand."""

from __future__ import annotations

from collections.abc import Callable

from fusewright import ops
from fusewright.codegen.language import flatten, unflatten
from fusewright.ir import Dimension, Node, Op, Shape, TensorType, Value, primitive
from fusewright.ir.dimensions import maximum, minimum
from fusewright.ops.movement import replaced


def stretched(index: Shape, result: Shape, operand: Shape) -> Shape:
    """The index into an operand that broadcasts to `result`."""
    skipped = len(result) - len(operand)
    return tuple(
        position if size == wanted else position * minimum(maximum(size - 1, 0), 1)
        for position, wanted, size in zip(index[skipped:], result[skipped:], operand, strict=True)
    )


def reshaped(index: Shape, result: Shape, operand: Shape) -> Shape:
    """The index of the same element in row-major order. Axes that both shapes end or begin with need no division."""
    old = [size for size in operand if size != 1]
    kept = [(position, size) for position, size in zip(index, result, strict=True) if size != 1]
    head: list[Dimension] = []
    tail: list[Dimension] = []
    while old and kept and old[-1] == kept[-1][1]:
        old.pop()
        tail.insert(0, kept.pop()[0])
    while old and kept and old[0] == kept[0][1]:
        old.pop(0)
        head.append(kept.pop(0)[0])
    middle = unflatten(flatten(*map(tuple, zip(*kept, strict=True))) if kept else 0, tuple(old))
    positions = iter((*head, *middle, *tail))
    return tuple(0 if size == 1 else next(positions) for size in operand)


def _transposed(node: Node, index: Shape) -> Shape:
    return tuple(index[node.attributes["permutation"].index(axis)] for axis in range(len(index)))


def _sliced(node: Node, index: Shape) -> Shape:
    spans = zip(index, node.attributes["starts"], node.attributes["steps"], strict=True)
    return tuple(start + position * step for position, start, step in spans)


@primitive
def repeated(x: Value, *, axis: int, times: int) -> TensorType:
    """Each element so many `times` along an axis."""
    return TensorType(x.dtype, replaced(x.shape, axis, x.shape[axis] * times))


def _repeated(node: Node, index: Shape) -> Shape:
    return replaced(index, node.attributes["axis"], index[node.attributes["axis"]] // node.attributes["times"])


VIEWS: dict[Op, Callable[[Node, Shape], Shape]] = {
    ops.reshape: lambda node, index: reshaped(index, node.output.shape, node.inputs[0].shape),
    ops.assume_shape: lambda node, index: index,
    ops.broadcast_to: lambda node, index: stretched(index, node.output.shape, node.inputs[0].shape),
    ops.transpose: _transposed,
    ops.slice: _sliced,
    repeated: _repeated,
}


def keeps_order(node: Node) -> bool:
    """Whether the node is a view of all the operand's elements in the order in which they lie."""
    if node.op is ops.transpose:
        moved = [axis for axis in node.attributes["permutation"] if node.inputs[0].shape[axis] != 1]
        return moved == sorted(moved)
    return node.op in (ops.reshape, ops.assume_shape) or (
        node.op is ops.broadcast_to and node.output.size == node.inputs[0].size
    )


def moves_last_axis(node: Node) -> bool:
    return node.op is ops.transpose and node.attributes["permutation"][-1:] != (node.output.rank - 1,)
