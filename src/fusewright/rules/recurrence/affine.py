"""Reads what goes into a gate as `sum(source @ block) + bias`, however the sums, slices and products were arranged.

Every tensor counts as a matrix here: its last axis gives the columns, and all the others the rows.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from fusewright import ops
from fusewright.ir import Array, Dimension, Shape, Value
from fusewright.ir.dimensions import product
from fusewright.rules.recurrence.views import selection

MOST_NODES_IN_A_GATE = 64
"""Without a limit, the residual stream of a deep network would be read again for each of its activations."""

Rows = tuple[Shape, Shape, Shape, Shape]
"""Some of the rows, as when one product serves all steps: the shape of all the rows, then starts, sizes and steps."""


def row_count(value: Value) -> Dimension:
    return product(value.shape[:-1])


def before_reshapes(value: Value) -> Value:
    """The same matrix, before any reshapes."""
    while value.node and value.op in (ops.reshape, ops.assume_shape):
        if value.node.inputs[0].shape[-1:] != value.shape[-1:]:
            break
        value = value.node.inputs[0]
    return value


def stretches(operand: Value, result: Value) -> bool:
    """Whether broadcasting `operand` to `result` keeps all its rows, or repeats its only one."""
    return row_count(operand) in (1, row_count(result)) or result.rank == 2


def unstretched(value: Value) -> Value:
    """The matrix before any reshapes, and before its only row or column was repeated."""
    while (
        (node := (value := before_reshapes(value)).node)
        and node.op is ops.broadcast_to
        and stretches(node.inputs[0], value)
    ):
        value = node.inputs[0]
    return value


def constant_matrix(value: Value) -> Array | None:
    """The matrix of a constant, before any broadcasts."""
    value = unstretched(value)
    if value.constant is None or not value.size:
        return None
    return value.constant.reshape(-1, *value.constant.shape[-1:] or (1,))


def same_matrix(first: Value, second: Value) -> bool:
    """Whether two values that stretch to one shape are equal there."""
    if unstretched(first) is unstretched(second):
        return True
    left, right = constant_matrix(first), constant_matrix(second)
    return left is not None and right is not None and bool(np.all(left == right))


def is_all(value: Value, number: float) -> bool:
    array = constant_matrix(value)
    return array is not None and bool(np.all(array == number))


@dataclass(frozen=True)
class Block:
    """A rectangle of `matrix`, or of its transpose. Blocks are equal if they hold the same numbers in every run."""

    identity: Value
    transposed: bool
    rows: range
    columns: range
    matrix: Value = field(compare=False)

    def overlaps(self, other: Block) -> bool:
        spans = ((self.rows, other.rows), (self.columns, other.columns))
        same = (self.matrix, self.transposed) == (other.matrix, other.transposed)
        return same and all(max(a.start, b.start) < min(a.stop, b.stop) for a, b in spans)

    @property
    def array(self) -> Array:
        """The numbers in a block of a constant."""
        matrix = np.asarray(self.matrix.constant)
        return (matrix.T if self.transposed else matrix)[np.ix_(self.rows, self.columns)]

    def build(self) -> Value:
        """The block with a row for each of its columns, which is how a layer holds its weights."""
        matrix = self.matrix if self.transposed else ops.move_axis(self.matrix, 0, 1)
        starts, sizes = (self.columns.start, self.rows.start), (len(self.columns), len(self.rows))
        return matrix if sizes == matrix.shape else ops.slice(matrix, starts=starts, sizes=sizes)


@dataclass
class Affine:
    """The sum of each source times its block, of `bias`, and of `others`: values, each from some column on.

    `bias` has one row unless its rows differ.
    """

    bias: Array
    sources: dict[Block, Value] = field(default_factory=dict)
    others: list[tuple[Value, int]] = field(default_factory=list)


class AffineReader:
    """Remembers what it has seen, so that equal weights and equal sources are one object."""

    def __init__(self) -> None:
        self._by_memory: dict[Hashable, Value] = {}
        self._by_sample: dict[Hashable, list[Value]] = {}
        self._selected: dict[tuple[Value, Rows], Value] = {}

    def read(self, gate: Value) -> Affine | None:
        width = gate.shape[-1] if gate.rank else None
        if not isinstance(width, int) or not width:
            return None
        form = Affine(np.zeros((1, width)))
        pending: list[tuple[Value, int, Rows | None]] = [(gate, 0, None)]
        for _ in range(MOST_NODES_IN_A_GATE):
            value, start, rows = pending.pop()
            value, columns = before_reshapes(value), range(start, start + width)
            rows = None if row_count(value) == 1 else rows
            if rows is None and (matrix := constant_matrix(value)) is not None:
                matrix = matrix if matrix.shape[1] == 1 else matrix[:, start : columns.stop]
                form.bias = form.bias + (matrix[:1] if (matrix == matrix[:1]).all() else matrix)
            elif parts := _summands(value, start, rows):
                pending += parts
            elif value.op is ops.matmul and self._add_product(form, value, columns, rows):
                pass
            elif rows is None:
                form.others.append((value, start))
            else:
                return None
            if not pending:
                return form
        return None

    def _add_product(self, form: Affine, value: Value, columns: range, rows: Rows | None) -> bool:
        assert value.node is not None
        source, matrix = value.node.inputs
        if matrix.rank != 2:
            return False
        sources, pending, start = {}, [source], 0
        while pending:
            part = before_reshapes(pending.pop())
            if part.node and part.op is ops.concatenate and part.node.attributes["axis"] == part.rank - 1:
                pending += reversed(part.node.inputs)
            elif isinstance(size := part.shape[-1], int):
                sources[self._block(matrix, range(start, start + size), columns)] = self._select(part, rows)
                start += size
            else:
                return False
        if any(block in form.sources for block in sources):
            return False
        form.sources.update(sources)
        return True

    def _block(self, matrix: Value, rows: range, columns: range) -> Block:
        transposed = False
        while matrix.node and matrix.op is ops.transpose:
            transposed ^= matrix.node.attributes["permutation"] == (1, 0)
            matrix = matrix.node.inputs[0]
        return Block(self._identity(matrix), transposed, rows, columns, matrix)

    def _identity(self, matrix: Value) -> Value:
        """The first equal constant, since some exporters give each step a copy of the weights."""
        if (array := matrix.constant) is None:
            return matrix
        memory = array.ctypes.data, array.shape, array.strides
        if memory not in self._by_memory:
            alike = self._by_sample.setdefault((array.shape, array.flat[:: array.size // 16 + 1].tobytes()), [])
            equal = next((other for other in alike if np.array_equal(np.asarray(other.constant), array)), None)
            if equal is None:
                alike.append(matrix)
            self._by_memory[memory] = equal or matrix
        return self._by_memory[memory]

    def _select(self, value: Value, rows: Rows | None) -> Value:
        if rows is None:
            return value
        if (value, rows) not in self._selected:
            (shape, starts, sizes, steps), width = rows, value.shape[-1]
            source = ops.reshape(value, shape=(*shape, width))
            self._selected[value, rows] = ops.slice(
                source, starts=(*starts, 0), sizes=(*sizes, width), steps=(*steps, 1)
            )
        return self._selected[value, rows]


def _summands(value: Value, start: int, rows: Rows | None) -> list[tuple[Value, int, Rows | None]]:
    """The values whose sum `value` is, each with its first column and its rows. None are given if it is no sum."""
    node = value.node
    if node is None or not value.rank:
        return []
    if node.op in (ops.add, ops.broadcast_to):
        for operand in node.inputs:
            has_columns = operand.shape[-1:] == value.shape[-1:] or constant_matrix(operand) is not None
            has_rows = row_count(operand) in (1, row_count(value)) if rows else stretches(operand, value)
            if not (has_columns and has_rows):
                return []
        return [(operand, start, rows) for operand in reversed(node.inputs)]
    if chosen := selection(node):
        (starts, sizes, steps), source = chosen, node.inputs[0]
        if steps[-1] != 1 or not isinstance(starts[-1], int) or sizes[-1] != value.shape[-1]:
            return []
        if sizes[:-1] == source.shape[:-1] and set(steps) == {1}:
            return [(source, start + starts[-1], rows)]
        if rows is None:
            return [(source, start + starts[-1], (source.shape[:-1], starts[:-1], sizes[:-1], steps[:-1]))]
    return []
