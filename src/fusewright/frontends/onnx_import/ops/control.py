"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.conversion import call_subgraph
from fusewright.frontends.onnx_import.node import Branch, Converted, OnnxNode
from fusewright.frontends.onnx_import.ops.accumulators import Accumulators, RaggedError
from fusewright.frontends.onnx_import.ops.sequences import retyped
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import Dimension, SequenceType, Value
from fusewright.ir.dimensions import maximum
from fusewright.ops.movement import normal_axis, replaced


@converts("If")
def conditional(node: OnnxNode, condition: Value) -> Branch:
    if condition.dtype != np.bool_:
        raise GraphError(f"the condition must be boolean, not {condition.type}")
    then, otherwise = node.graph("then_branch"), node.graph("else_branch")
    return Branch(
        condition, lambda node, _: call_subgraph(node.scope, then), lambda node, _: call_subgraph(node.scope, otherwise)
    )


@converts("Loop")
def loop(node: OnnxNode, limit: Value | None = None, condition: Value | None = None, *states: Value) -> Converted:
    count: Value | Dimension = ops.constant(np.iinfo(np.int64).max) if limit is None else ops.reshaped(limit, ())
    if limit is not None and (sizes := node.scope.shapes.dimensions(limit)) and not _is_endless(sizes[0]):
        count = maximum(sizes[0], 0)
    start = True if condition is None else node.scope.shapes.folded(ops.reshaped(condition, ()))
    with suppress(RaggedError):
        return _loop(node, count, start, states, Accumulators(node.graph("body"), states))
    return _loop(node, count, start, states, Accumulators(node.graph("body"), ()))


def _loop(
    node: OnnxNode, count: Value | Dimension, start: Value | bool, states: Sequence[Value], lists: Accumulators
) -> list[Value]:
    body, carried = node.graph("body"), lists.without(states)
    following: list[Value] = []

    def step(iteration: Value, *carried: Value) -> list[Value]:
        counter, flag = ([1] * len(port.type.tensor_type.shape.dim) for port in body.input[:2])
        arguments = [ops.reshaped(iteration, counter), ops.constant(np.ones(flag, np.bool_)), *lists.among(carried)]
        again, *results = call_subgraph(node.scope, body, arguments)
        following[:] = lists.without(results)
        return [node.scope.shapes.folded(ops.reshaped(again, ())), *following, *lists.collected(results)]

    results = ops.while_loop(step, carried, count, start)
    # What a sequence holds may show only in the body, which can then make use of it.
    widened = [
        retyped(old, new.type) if isinstance(old.type, SequenceType) else old
        for old, new in zip(carried, following, strict=False)
    ]
    results = results if widened == carried else ops.while_loop(step, widened, count, start)
    return lists.among(results[: len(following)], results[len(following) :])


def _is_endless(count: Dimension) -> bool:
    """Exporters write a huge count for a loop that only its condition ends."""
    return isinstance(count, int) and count >= 2**31 - 1


@converts("Scan")
def scan(node: OnnxNode, *inputs: Value) -> Sequence[Value]:
    count = node.integer("num_scan_inputs")
    if not 0 < count <= len(inputs):
        raise GraphError(f"num_scan_inputs is {count}, but there are {len(inputs)} inputs")
    if node.opset < 9:
        return _batched_scan(node, inputs[0], inputs[1:-count], inputs[-count:])
    states, sequences = inputs[:-count], inputs[-count:]
    axes = node.integers("scan_input_axes", (0,) * count)
    sequences = tuple(ops.move_axis(sequence, axis, 0) for sequence, axis in zip(sequences, axes, strict=True))
    results = _scan(node, states, sequences, node.integers("scan_input_directions", (0,) * count))
    collected = results[len(states) :]
    axes, directions = (
        node.integers(name, (0,) * len(collected)) for name in ("scan_output_axes", "scan_output_directions")
    )
    arranged = [
        ops.move_axis(ops.flip(value, [0]) if backwards else value, 0, axis)
        for value, axis, backwards in zip(collected, axes, directions, strict=True)
    ]
    return [*results[: len(states)], *arranged]


def _scan(
    node: OnnxNode, states: Sequence[Value], sequences: Sequence[Value], directions: Sequence[int]
) -> Sequence[Value]:
    length = sequences[0].shape[normal_axis(0, sequences[0].rank)]
    sequences = [x if x.shape[0] == length else ops.assume_shape(x, shape=(length, *x.shape[1:])) for x in sequences]

    def step(iteration: Value, *states: Value) -> list[Value]:
        pairs = zip(sequences, directions, strict=True)
        rows = [ops.gather(sequence, -1 - iteration if backwards else iteration) for sequence, backwards in pairs]
        return [ops.constant(True), *call_subgraph(node.scope, node.graph("body"), [*states, *rows])]

    return ops.while_loop(step, states, length)


def _batched_scan(
    node: OnnxNode, lengths: Value | None, states: Sequence[Value], sequences: Sequence[Value]
) -> Sequence[Value]:
    """In opset 8 every operand has a leading batch axis, and each row may have a length of its own."""
    batch, longest = sequences[0].shape[:2]
    directions = node.integers("directions", (0,) * len(sequences))

    def step(row: Value) -> list[Value]:
        initial, parts = ([ops.gather(value, row) for value in values] for values in (states, sequences))
        if lengths is None:
            return [ops.constant(True), *_scan(node, initial, parts, directions)]
        length = ops.as_size(ops.gather(lengths, row))
        results = list(_scan(node, initial, [ops.slice_axis(part, 0, 0, length) for part in parts], directions))
        for position, value in enumerate(results[len(states) :], len(states)):
            none = (0,) * value.rank
            results[position] = ops.pad(value, low=none, high=replaced(none, 0, longest - length))
        return [ops.constant(True), *results]

    return ops.while_loop(step, [], batch)
