"""Sequences that a loop only appends to. They become tensors that the loop collects, so that it can be compiled."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np
from onnx import GraphProto

from fusewright import ops
from fusewright.frontends.onnx_import.ops.sequences import listed_elements, split_on_host
from fusewright.frontends.onnx_import.structure import names_read
from fusewright.ir import SequenceType, Shape, Symbol, Value
from fusewright.ir.dimensions import product, symbols_of
from fusewright.ops.movement import replaced


class RaggedError(Exception):
    """The elements differ in shape from one iteration to the next, so the sequence must be one of the loop's states."""


class Accumulators:
    """Those of a loop's `states` that start empty, gain one element in each iteration, and are not read in the body.

    The body is given the empty sequence each time, and the one element of its result is collected. An element may
    vary in length only by repeating a slice, as in `repeat_interleave`. The slice and the count are collected then.
    """

    def __init__(self, body: GraphProto, states: Sequence[Value]) -> None:
        readers = Counter(
            [*(name for node in body.node for name in names_read(node)), *(item.name for item in body.output)]
        )
        appends = {
            (node.input[0], node.output[0])
            for node in body.node
            if node.op_type == "SequenceInsert" and not any(node.input[2:])
            if readers[node.input[0]] == readers[node.output[0]] == 1
        }
        ports = zip(states, body.input[2:], body.output[1:], strict=False)
        self._empty = {
            position: state
            for position, (state, before, after) in enumerate(ports)
            if (before.name, after.name) in appends
            if isinstance(state.type, SequenceType) and listed_elements(state) == []
        }
        self._repeated_axes: dict[int, int] = {}
        self._first_inner_symbol = Symbol("").serial

    def without(self, values: Sequence[Value]) -> list[Value]:
        return [value for position, value in enumerate(values) if position not in self._empty]

    def among(self, others: Sequence[Value], collected: Sequence[Value] = ()) -> list[Value]:
        """`others` with the sequences in their places: made of what the loop has `collected`, or else empty."""
        values, tensors = list(others), iter(collected)
        for position, sequence in self._empty.items():
            if collected and (axis := self._repeated_axes.get(position)) is not None:
                slices, counts = next(tensors), next(tensors)
                rows = ops.move_axis(ops.squeeze(slices, axis + 1), 0, axis)
                sequence = split_on_host(ops.gather(rows, _repeated_indices(counts), axis=axis), counts, axis, True)
            elif collected:
                sequence = split_on_host(next(tensors), None, 0, False)
            values.insert(position, sequence)
        return values

    def collected(self, results: Sequence[Value]) -> list[Value]:
        """What the loop must collect of the body's results."""
        values = []
        for position in self._empty:
            (element,) = listed_elements(results[position]) or []
            if not (varying := self._varying_axes(element.shape)):
                values.append(element)
            else:
                self._repeated_axes[position] = axis = varying[0]
                values += [self._repeated_slice(element, axis), ops.as_value(element.shape[axis], np.int64)]
        return values

    def _varying_axes(self, shape: Shape) -> list[int]:
        return [
            axis
            for axis, size in enumerate(shape)
            if any(symbol.serial > self._first_inner_symbol for symbol in symbols_of(size))
        ]

    def _repeated_slice(self, element: Value, axis: int) -> Value:
        stretched = element.node.inputs[0] if element.node and element.op is ops.reshape else element
        varying = self._varying_axes(stretched.shape)
        if stretched.node is None or stretched.op is not ops.broadcast_to or len(varying) != 1:
            raise RaggedError
        source, (place,) = stretched.node.inputs[0], varying
        repeats = place < stretched.rank - source.rank or source.shape[place - stretched.rank] == 1
        same_axis = (product(stretched.shape[:place]), stretched.shape[place]) == (
            product(element.shape[:axis]),
            element.shape[axis],
        )
        if not (repeats and same_axis):
            raise RaggedError
        once = ops.broadcast_to(source, shape=replaced(stretched.shape, place, 1))
        return ops.reshape(once, shape=replaced(element.shape, axis, 1))


def _repeated_indices(counts: Value) -> Value:
    """Each index of `counts`, as many times as its element says."""
    total = ops.as_size(ops.reduce_sum(counts))
    ends, ones = ops.cumulative(counts, axis=0), ops.full(counts.shape, 1, np.int64)
    steps = ops.scatter(ops.full([total + 1], 0, np.int64), ends, ones, reduction="add")
    return ops.slice_axis(ops.cumulative(steps, axis=0), 0, 0, total)
