"""How the memory that a fused value reads lies along the value's axes. Loops choose their order by it."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright import ops
from fusewright.codegen.language import flatten
from fusewright.ir import Dimension, Shape, Symbol, Value
from fusewright.ir.dimensions import from_terms, terms_of
from fusewright.kernels.fusion.composition import Fusion, is_literal
from fusewright.kernels.fusion.indexing import INDEXING_OPS
from fusewright.kernels.fusion.views import VIEWS, stretched

Strides = tuple[Dimension | None, ...]
"""The step in memory along each axis. None where it is not the same throughout."""


def axes_of(shape: Shape) -> tuple[list[Symbol], Shape]:
    """A symbol for each axis, and the index that they make."""
    axes = [Symbol("axis", limit=size) for size in shape]
    return axes, tuple(axis.dimension for axis in axes)


def strides_of(offset: Dimension, axes: Sequence[Symbol]) -> Strides:
    def stride(axis: Symbol) -> Dimension | None:
        total: Dimension = 0
        for monomial, coefficient in terms_of(offset).items():
            if any(axis in atom.symbols for atom in monomial):
                others = tuple(atom for atom in monomial if atom is not axis)
                if len(others) != len(monomial) - 1 or any(atom.symbols.intersection(axes) for atom in others):
                    return None
                total += from_terms({others: coefficient})
        return total

    return tuple(map(stride, axes))


def operand_strides(fusion: Fusion, root: Value) -> list[Strides]:
    """For each buffer that computing `root` reads. A pad or a concatenation counts as one of no strides."""
    axes, index = axes_of(root.shape)
    found, seen, pending = [], set(), [(root, index)]
    while pending:
        value, at = item = pending.pop()
        if item in seen or is_literal(value) or value.size == 0:
            continue
        seen.add(item)
        if value in fusion.buffers:
            found.append(strides_of(flatten(at, value.shape), axes))
        elif (node := value.node) and node.op is ops.gather:
            (x, indices), axis = node.inputs, node.attributes["axis"]
            picks = at[axis : axis + indices.rank]
            unknown = sum(place * place for place in picks)  # Any position that has no stride will do.
            pending += [(x, (*at[:axis], unknown, *at[axis + indices.rank :])), (indices, picks)]
        elif node is None or node.op in INDEXING_OPS:
            found.append((None,) * root.rank)
        elif node.op in VIEWS:
            pending.append((node.inputs[0], VIEWS[node.op](node, at)))
        else:
            pending += [(operand, stretched(at, value.shape, operand.shape)) for operand in node.operands]
    return found


def merge_axes(shape: Shape, operands: Sequence[Strides]) -> tuple[Shape, list[Strides]]:
    """Drops axes of length 1, and merges neighbours that every operand runs through as if they were one."""
    sizes: list[Dimension] = []
    kept: list[int] = []
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        if kept and all((step := item[axis]) is not None and item[kept[-1]] == step * size for item in operands):
            sizes[-1], kept[-1] = sizes[-1] * size, axis
        else:
            sizes.append(size)
            kept.append(axis)
    return tuple(sizes), [tuple(item[axis] for axis in kept) for item in operands]
