"""Stream compaction: the positions at which a condition holds, packed to the left."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce

import numpy as np

from fusewright.codegen.language import (
    BOOL,
    BYTE,
    INDEX,
    Buffer,
    Expression,
    Variable,
    emit,
    let,
    lift,
    loop,
    ramp,
    shuffle,
    table,
    vectors,
    when,
)
from fusewright.ir import Dimension, TensorType, Value, primitive
from fusewright.kernels.context import KernelContext, kernel
from fusewright.machine import Machine

_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
SET_BITS, BIT_COUNTS = np.argsort(1 - _BITS, axis=1, kind="stable").astype(np.uint8), _BITS.sum(1, dtype=np.uint8)
"""For each byte: the numbers of its bits, those that are set first, and how many are set."""
GROUP = 64
"""So many positions are skipped by one branch, if the condition holds at none."""


def any_lane(flags: Expression) -> Expression:
    return flags if flags.lanes == 1 else emit("any", BOOL, 1, [flags])


def collect_positions(
    machine: Machine, places: Buffer, length: Dimension, holds: Callable[[Dimension, Expression], Expression]
) -> Dimension:
    """Writes the positions below `length` at which the condition `holds`, in order, and gives their number.

    The condition gets a position, and how many were found before its group. This writes eight at a time without a
    branch, so it may spoil the rest of the first `length` places.
    """
    lanes, count = max(machine.lanes, 8), Variable(0)
    set_bits, bit_counts = table(SET_BITS), table(BIT_COUNTS)

    def scan(start: Dimension, size: int) -> None:
        found, positions = count.value, (ramp(start + step, lanes, limit=length) for step in range(0, size, lanes))
        flags = [lift(holds(position, found), lanes=lanes) for position in positions]
        with when(any_lane(reduce(operator.or_, flags))):
            for step in range(0, size, 8):
                eight = shuffle(flags[step // lanes], range(step % lanes, step % lanes + 8))
                byte = let(emit("bitcast", BYTE, 1, [eight]).to(INDEX), 256)
                places.store(let(count.value), set_bits.load(byte * 8, 8).to(INDEX) + (start + step))
                count.value += bit_counts[byte].to(INDEX)

    groups = length // GROUP
    for group in loop(groups):
        scan(group * GROUP, GROUP)
    for step in loop(length % GROUP // lanes):
        scan(groups * GROUP + step * lanes, lanes)
    for step in loop(length % lanes):
        position = let(length // lanes * lanes + step, length)
        places[let(count.value)] = lift(position)
        count.value += holds(position, count.value).to(INDEX)
    return let(count.value, length + 1)


@primitive
def compacted_positions(mask: Value) -> tuple[TensorType, TensorType]:
    """`ops.packed_positions`, by a kernel."""
    return TensorType(np.int64, mask.shape), TensorType(np.int64, ())


@kernel(compacted_positions, epilogue=False, updates_results=True)
def compact(context: KernelContext) -> None:
    (mask,), (places, number) = context.inputs, context.outputs
    (length,) = mask.shape
    count = collect_positions(context.machine, places, length, lambda position, _: mask[(position,)])
    for position in vectors(length - count, context.machine.lanes):
        places[count + position] = 0
    number[0] = lift(count)
