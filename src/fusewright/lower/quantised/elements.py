"""The quantised ops that work element by element."""

from __future__ import annotations

import numpy as np

from fusewright import ops
from fusewright.ir import Graph, Node, Value
from fusewright.ir.dimensions import at_most, maximum
from fusewright.kernels.machine import Machine
from fusewright.kernels.quantised.rescaling import approximation, rescaled
from fusewright.kernels.quantised.tables import tabulated
from fusewright.lower.quantised.operands import BYTES


def lower_look_up(machine: Machine, node: Node, table: Value, indices: Value) -> Value | None:
    """A gather of bytes by bytes, from a table that has an entry for each."""
    if table.constant is None or table.shape != (256,) or table.dtype not in BYTES or indices.dtype != np.uint8:
        return None
    if indices.constant is not None:
        return None
    return ops.as_dtype(tabulated(indices, entries=table.constant.tobytes()), table.dtype)


def _number(value: Value | None) -> int | None:
    return None if value is None or value.constant is None or value.rank else int(value.constant)


def lower_narrowing(machine: Machine, node: Node, x: Value) -> Value | None:
    """The cast that ends `ops.fixed_point.narrowed` of a `requantize`."""
    if node.output.dtype not in BYTES or x.dtype != np.int32 or not x.node or x.op is not ops.clip:
        return None
    zero: int | None
    steps, zero, limits = x.node.inputs[0], 0, np.iinfo(node.output.dtype)
    low, high = map(_number, x.node.inputs[1:])
    if steps.op is ops.add:
        steps, zero = steps.node.inputs[0], _number(steps.node.inputs[1])
    if steps.op is not ops.requantize or low is None or high is None or zero is None:
        return None
    sums, multiplier, shift = steps.node.inputs
    if not all(item.dtype == np.int32 for item in steps.node.inputs) or sums.shape != x.shape:
        return None
    if multiplier.constant is None or shift.constant is None or low > high:
        return None
    if (
        min(low, zero) < limits.min
        or max(high, zero) > limits.max
        or np.any(multiplier.constant >> shift.constant > 2**31 - 256)
    ):
        return None  # The cast or the zero point could wrap.
    settings = {"rounding": steps.node.attributes["rounding"], "zero": zero, "low": low}
    others = approximation(multiplier.constant, shift.constant, **settings)
    return rescaled(sums, multiplier, shift, *others, high=high, dtype=node.output.dtype, **settings)


def pool_before_rescaling(graph: Graph, node: Node, x: Value) -> Value | None:
    """Rescaling keeps the order of a channel's sums, so only the greatest in each window need it."""
    if not x.node or x.op is not rescaled or len(graph.users[node.inputs[0]]) > 1 or node.inputs[0] in graph.roots:
        return None
    (sums, *constants), placed = x.node.inputs, node.attributes
    by_channel = all(size == 1 for item in constants if item for size in item.shape[2 - x.rank :])
    margins = zip(placed["low"], placed["high"], placed["window"], placed["dilations"], strict=True)
    never_empty = all(at_most(maximum(low, high) + 1, window) and gap == 1 for low, high, window, gap in margins)
    return (
        x.node.with_inputs([node.with_inputs([sums]).output, *constants]).output if by_channel and never_empty else None
    )
