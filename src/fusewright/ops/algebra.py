"""Einstein sums and determinants, built from matrix products and loops."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from fusewright.errors import GraphError
from fusewright.ir import Value
from fusewright.ir.dimensions import broadcast, product
from fusewright.ops.control import while_loop
from fusewright.ops.elementwise import absolute, as_dtype, equal, where
from fusewright.ops.indexing import gather, gather_elements
from fusewright.ops.movement import assume_shape, broadcast_to, full, reshape, transpose, unsqueeze
from fusewright.ops.reductions import argmax, reduce_sum
from fusewright.ops.sources import as_value, iota

Labels = list[str]
Term = tuple[Value, Labels]


def einsum(equation: str, *operands: Value) -> Value:
    """NumPy's `einsum`. The operands are contracted from left to right, each pair by one `matmul`."""
    labelled, wanted = _parse(equation, [operand.rank for operand in operands])
    terms = [_without_repeats(term) for term in zip(operands, labelled, strict=True)]
    result = terms[0]
    for position, term in enumerate(terms[1:], 2):
        result = _contract(result, term, {*wanted, *(label for later in terms[position:] for label in later[1])})
    return _arranged(_summed(result, set(wanted)), wanted)


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[Labels], Labels]:
    """The labels of each operand and of the result. Those under an ellipsis are numbered from the right."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    parts = left.split(",")
    if len(parts) != len(ranks) or not all(re.fullmatch(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*", p) for p in (*parts, right)):
        raise GraphError(f"{equation!r} is no equation for {len(ranks)} operands")

    def spelled(part: str, hidden: int) -> Labels:
        before, dots, after = part.partition("...")
        return [*before, *(str(-number) for number in range(hidden * bool(dots), 0, -1)), *after]

    hidden = [rank - len(part.replace(".", "")) for part, rank in zip(parts, ranks, strict=True)]
    labelled = [spelled(part, count) for part, count in zip(parts, hidden, strict=True)]
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    wanted = spelled(right, max(hidden))
    known = {label for labels in labelled for label in labels}
    if list(map(len, labelled)) != list(ranks) or len(known.intersection(wanted)) != len(wanted):
        raise GraphError(f"{equation!r} does not suit operands of the ranks {list(ranks)}")
    return labelled, wanted


def _arranged(term: Term, order: Labels) -> Value:
    x, labels = term
    return x if labels == order else transpose(x, permutation=[labels.index(label) for label in order])


def _without_repeats(term: Term) -> Term:
    """Takes the diagonal of the axes that share a label."""
    x, labels = term
    while repeated := next((label for label in labels if labels.count(label) > 1), None):
        others = [axis for axis, label in enumerate(labels) if label != repeated]
        shared = [axis for axis, label in enumerate(labels) if label == repeated]
        rest, size = [x.shape[axis] for axis in others], x.shape[shared[0]]
        x = assume_shape(transpose(x, permutation=others + shared), shape=(*rest, *[size] * len(shared)))
        stride = sum(product([size] * power) for power in range(len(shared)))
        x = gather(reshape(x, shape=(*rest, product([size] * len(shared)))), iota(size=size) * stride, axis=-1)
        labels = [*(labels[axis] for axis in others), repeated]
    return x, labels


def _summed(term: Term, kept: set[str]) -> Term:
    x, labels = term
    axes = [axis for axis, label in enumerate(labels) if label not in kept]
    return reduce_sum(x, axes=axes) if axes else x, [label for label in labels if label in kept]


def _contract(first: Term, second: Term, needed: set[str]) -> Term:
    first, second = _summed(first, {*needed, *second[1]}), _summed(second, {*needed, *first[1]})
    left, right = (dict(zip(labels, x.shape, strict=True)) for x, labels in (first, second))
    batch = [label for label in left if label in right and label in needed]
    inner = [label for label in left if label in right and label not in needed]
    rows, columns = [label for label in left if label not in right], [label for label in right if label not in left]
    for label in inner:
        left[label] = right[label] = broadcast(left[label], right[label])
    matrices = []
    for term, sizes, groups in ((first, left, (rows, inner)), (second, right, (inner, columns))):
        order = batch + groups[0] + groups[1]
        x = broadcast_to(_arranged(term, order), shape=[sizes[label] for label in order])
        matrices.append(
            reshape(x, shape=(*x.shape[: len(batch)], *(product(map(sizes.__getitem__, g)) for g in groups)))
        )
    result = matrices[0] @ matrices[1] if inner else matrices[0] * matrices[1]
    shape = (*result.shape[:-2], *(left[label] for label in rows), *(right[label] for label in columns))
    return reshape(result, shape=shape), batch + rows + columns


def determinant(x: Value) -> Value:
    """The determinants of the matrices in the last two axes, by elimination with partial pivoting in float64."""
    if x.rank < 2:
        raise GraphError(f"{x.type} holds no matrix")
    *batch, size, _ = x.shape
    count = product(batch)

    def eliminate(step: Value, matrices: Value, total: Value) -> tuple[Value, ...]:
        rows = iota(size=size)
        best = argmax(where(rows < step, -1, absolute(gather(matrices, step, axis=2))), axis=1, keepdims=True)
        order = where(equal(rows, step), best, where(equal(rows, best), step, rows))
        matrices = gather_elements(matrices, broadcast_to(unsqueeze(order, 2), shape=matrices.shape), axis=1)
        row = gather(matrices, step, axis=1)
        pivot = unsqueeze(gather(row, step, axis=1), 1)
        factors = where((rows <= step) | equal(pivot, 0), 0, gather(matrices, step, axis=2) / pivot)
        total = total * where(equal(best, step), pivot, -pivot)
        return as_value(True), matrices - unsqueeze(factors, 2) * unsqueeze(row, 1), total

    matrices = reshape(as_dtype(assume_shape(x, shape=(*batch, size, size)), np.float64), shape=(count, size, size))
    _, total = while_loop(eliminate, [matrices, full((count, 1), 1, np.float64)], size)
    return as_dtype(reshape(total, shape=batch), x.dtype)
