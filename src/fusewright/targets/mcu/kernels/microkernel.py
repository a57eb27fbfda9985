"""The int8 GEMM microkernel: products of a few pixels and filters, two multiplications to an instruction.

The weights stay bytes, four to a word. Each four inputs become two words of int16 pairs, in one of two ways:

- Plain: bytes 0 and 2, then bytes 1 and 3. A word of weights is widened twice to match.
- Merged: each half of a word of weights is the int16 `256 * v + w`, whose low byte is `w`. The inputs `a` and `b`
  become `a - 127` and `256 * b - (a - 127)`, which are multiplied by the half itself and by its low byte. That
  adds up to `256 * (v * (a - 127) + w * b)`, with one widening less. It needs sums that fit 24 bits.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fusewright.codegen.c.intrinsics import WORD, AddWidenedBytes, DotPairs, Intrinsic, WidenBytes
from fusewright.codegen.language import POINTER, VOID, Buffer, Expression, Variable, let, loop
from fusewright.ir import Array

MERGED_OFFSET = 127
MERGED_MASK = MERGED_OFFSET * 0x10001
MERGED_ADDEND = -MERGED_OFFSET << 16 | -MERGED_OFFSET & 0xFFFF


def widen_inputs(word: Expression, merged: bool) -> tuple[Expression, Expression]:
    if merged:
        return AddWidenedBytes()(MERGED_ADDEND, word), word ^ MERGED_MASK
    return WidenBytes(0)(word), WidenBytes(1)(word)


def merged_excess(weights: Array) -> Array | None:
    """For [filters, depth]: how much 1/256 of each merged sum exceeds the true one. None if they cannot merge."""
    excess = -MERGED_OFFSET * weights[:, ::2].sum(1, np.int64)
    reach = np.abs(excess) + 128 * np.abs(weights).sum(1, np.int64)
    return excess if weights[:, ::2].min() > -128 and reach.max() < 2**23 else None


def pack_words(weights: Array, filters: int, merged: bool, in_order: bool) -> Array:
    """int16 [filters, depth] as words of [groups, depth / 4, filters]. `in_order` suits inputs paired 0 1, 2 3."""
    weights = np.pad(weights, [(0, -len(weights) % filters), (0, -weights.shape[1] % 4)])
    quads = weights.reshape(-1, filters, weights.shape[1] // 4, 4).swapaxes(1, 2)
    if merged:
        return np.ascontiguousarray(quads[..., ::2] * 256 + quads[..., 1::2], "<i2").view("<i4")[..., 0]
    return np.ascontiguousarray(quads[..., [0, 2, 1, 3]] if in_order else quads, np.int8).view("<i4")[..., 0]


@dataclass(frozen=True)
class MultiplyTile(Intrinsic):
    """Fills `sums` of [groups, filters, pixels], from inputs of [2 * quads, pixels] and packed weights.

    If `raw`, the inputs are the bytes of one pixel, and are widened on the way.
    """

    pixels: int
    filters: int
    quads: int
    merged: bool
    raw: bool
    parameters = (POINTER, POINTER, POINTER, WORD)
    result = VOID

    def define(self, *arguments: Expression) -> None:
        inputs, weights, sums = (Buffer(pointer, WORD) for pointer in arguments[:3])
        for group in loop(let(arguments[3].to(np.int64))):
            totals = [Variable(0, WORD) for _ in range(self.filters * self.pixels)]
            for quad in loop(self.quads):
                if self.raw:
                    pairs = list(widen_inputs(inputs[quad], self.merged))
                else:
                    pairs = [inputs[2 * quad * self.pixels + place] for place in range(2 * self.pixels)]
                for number in range(self.filters):
                    word = weights[(group * self.quads + quad) * self.filters + number]
                    halves = (word, WidenBytes(0)(word)) if self.merged else widen_inputs(word, False)
                    for place, pair in enumerate(pairs):
                        total = totals[number * self.pixels + place % self.pixels]
                        total.value = DotPairs()(pair, halves[place // self.pixels], total.value)
            for place, total in enumerate(totals):
                sums[group * len(totals) + place] = total.value
