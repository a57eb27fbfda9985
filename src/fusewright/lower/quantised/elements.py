"""The quantised ops that work element by element."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from fusewright import ops
from fusewright.ir import Array, Graph, Node, Value
from fusewright.ir.dimensions import at_most, maximum
from fusewright.kernels.conv.winograd.kernel import winograd_conv
from fusewright.kernels.requantize import approximation, rescaled
from fusewright.kernels.scalar.lookup_tables import tabulated
from fusewright.kernels.scalar.rounding import ROUNDER_REACH, float_rescaled, fuses
from fusewright.lower.qdq.scaled_integers import EXACT_IN_FLOAT32
from fusewright.lower.quantised.operands import BYTES
from fusewright.lower.ranges import Range, range_of
from fusewright.machine import Machine
from fusewright.machine.variants import variant

TABLE_IN_EPILOGUE = variant("table_in_epilogue", "A table of 256 bytes is read by the kernel that makes its indices.")
BY_FMA = variant("requantize_by_fma", "Sums become bytes by one fused multiply-add, where float32 holds them exactly.")
BY_ESTIMATE = variant("requantize_by_estimate", "Sums become bytes in float32, and in integers only near a tie.")
POOL_FIRST = variant("pool_before_requantize", "A max pool takes the 32-bit sums, so that fewer are requantised.")


def lower_look_up(machine: Machine, node: Node, table: Value, indices: Value) -> Value | None:
    """A gather of bytes by bytes, from a table that has an entry for each."""
    if table.constant is None or table.shape != (256,) or table.dtype not in BYTES or indices.dtype != np.uint8:
        return None
    if indices.constant is not None or not TABLE_IN_EPILOGUE.chosen():
        return None
    shuffled = 64 if machine.vector_bytes == 64 and machine.has("avx512bw") else 32 if machine.has("avx2") else 0
    return ops.as_dtype(tabulated(indices, entries=table.constant.tobytes(), shuffled=shuffled), table.dtype)


def _number(value: Value | None) -> int | None:
    return None if value is None or value.constant is None or value.rank else int(value.constant)


def lower_requantize(machine: Machine, ranges: Mapping[Value, Range], node: Node, x: Value) -> Value | None:
    """The cast that ends `Quantisation.requantize`. `ranges` are for the graph of `node`."""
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
    if multiplier.constant is None or shift.constant is None or low > high or np.any(shift.constant < 0):
        return None
    if (
        min(low, zero) < limits.min
        or max(high, zero) > limits.max
        or np.any(multiplier.constant >> shift.constant > 2**31 - 256)
    ):
        return None  # The cast or the zero point could wrap.
    if fuses(machine) and (factor := _float_factor(node, steps.node, ranges)) is not None and BY_FMA.chosen():
        return float_rescaled(sums, factor, zero=zero, low=low, high=high, dtype=node.output.dtype)
    if not BY_ESTIMATE.chosen():
        return None
    rounding = steps.node.attributes["rounding"]
    operands = sums, multiplier, shift, *approximation(multiplier.constant, shift.constant, rounding, zero, low)
    return rescaled(*operands, rounding=rounding, zero=zero, low=low, high=high, dtype=node.output.dtype)


def _float_factor(cast: Node, rescaling: Node, ranges: Mapping[Value, Range]) -> Array | None:
    """The factor in float32, if that gives the same bytes: sums too large for it must saturate or vanish."""
    multiplier, shift = (value.constant for value in rescaling.inputs[1:])
    source = cast
    while source.op is not ops.requantize:
        source = source.inputs[0].node
    least, greatest = range_of(source.inputs[0], ranges)
    factor, largest = multiplier * 0.5 ** (31 + shift), np.maximum(-least, greatest)
    fits = (factor.astype(np.float32) == factor) & (largest * factor < ROUNDER_REACH)
    fits &= (largest <= EXACT_IN_FLOAT32) | (factor * EXACT_IN_FLOAT32 >= 256) | (largest * factor < 0.25)
    return factor.astype(np.float32) if rescaling.attributes["rounding"] == "exact" and fits.all() else None


def pool_before_rescaling(graph: Graph, node: Node, x: Value) -> Value | None:
    """Rescaling keeps the order of a channel's sums, so only the greatest in each window need it."""
    if not x.node or x.op not in (rescaled, float_rescaled) or not graph.only_user(node.inputs[0]):
        return None
    (sums, *constants), placed = x.node.inputs, node.attributes
    source = sums
    while source.node and (source.op.elementwise or source.op is ops.transpose):
        source = source.node.inputs[0]
    if source.op is winograd_conv:  # It cannot hand its sums to the pool, and bytes are cheaper to store.
        return None
    by_channel = all(size == 1 for item in constants if item for size in item.shape[2 - x.rank :])
    margins = zip(placed["low"], placed["high"], placed["window"], placed["dilations"], strict=True)
    never_empty = all(at_most(maximum(low, high) + 1, window) and gap == 1 for low, high, window, gap in margins)
    if not (by_channel and never_empty and POOL_FIRST.chosen()):
        return None
    return x.node.with_inputs([node.with_inputs([sums]).output, *constants]).output
