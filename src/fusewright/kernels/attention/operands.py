"""What both attention kernels read: keys and values that may lie partly in a KV cache, and the mask."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fusewright.codegen.language import Expression, clamp, let, lift, loop, select
from fusewright.ir import Dimension, Node
from fusewright.ir.dimensions import ceil_divide, maximum, minimum
from fusewright.kernels.context import KernelContext, Source
from fusewright.machine import CACHE_LINE


def flops(node: Node) -> Dimension:
    return 2 * (node.inputs[0].size + node.output.size) * node.attributes["keys"]


class Row(NamedTuple):
    """One position of one head's keys or values. Without a source it holds zeros."""

    source: Source | None
    at: tuple[Dimension, ...] = ()

    def read(self, column: Dimension) -> Expression:
        return self.source[(*self.at, column)] if self.source else lift(0.0, np.dtype(np.float32))

    def prefetch(self, ahead: int = 0) -> None:
        """Starts to fetch the row that lies so far ahead, which need not exist."""
        if self.source and (strides := self.source.strides()) and strides[3] == 1:
            first, width = self.source.locate((*self.at, 0)) + ahead * strides[2], self.source.shape[3]
            line = CACHE_LINE // self.source.dtype.itemsize
            for number in range(ceil_divide(width, line)) if isinstance(width, int) else loop(width // line):
                first.prefetch(number * line)


class Operands:
    def __init__(self, context: KernelContext) -> None:
        self.query, self.key, self.value, self.mask, self.past_key, self.past_value = context.inputs[:6]
        self.starts, self.summary = context.inputs[6:]
        self.batch, self.queries, self.heads, self.width = context.shape
        self.shared_heads, self.depth = self.key.shape[1], self.key.shape[3]
        options = context.node.attributes
        self.keys, self.scale, self.causal, self.fill = (options[name] for name in ("keys", "scale", "causal", "fill"))
        self.zero_masked_rows, self.zero_nan_rows = options["zero_masked_rows"], options["zero_nan_rows"]

    def seen_by(self, queries: Dimension) -> Dimension:
        """How many keys the first so many queries may see."""
        if self.causal is None:
            return self.keys
        return let(maximum(minimum(self.keys, queries + self.causal), 0), self.keys + 1)

    def rows(
        self, image: Dimension, head: Dimension, start: Dimension, size: Dimension
    ) -> Iterator[tuple[Dimension, Row, Row]]:
        """Loops over a block of positions. It gives each one's place in the block, its key and its value."""
        if self.past_key is None:
            for row in loop(size):
                at = image, head, let(start + row, self.key.shape[2])
                yield row, Row(self.key, at), Row(self.value, at)
            return
        past, new = self.past_key.shape[2], self.key.shape[2]
        spans = [(0, past, self.past_key, self.past_value), (past, past + new, self.key, self.value)]
        if self.starts:
            first = let(clamp(self.starts[(image,)], 0, lift(self.keys)), self.keys + 1)
            spans = [(0, minimum(past, first), *spans[0][2:]), (first, first + new, *spans[1][2:])]
            spans += [(past, first, None, None), (first + new, self.keys, None, None)]
        for low, high, key, value in spans:
            begin = let(maximum(low, start))
            for step in loop(let(minimum(high, start + size) - begin)):
                at = image, head, let(begin + step - low, key.shape[2] if key else None)
                yield let(begin + step - start, size), Row(key, at), Row(value, at)

    def masked(self, score: Expression, *at: Dimension) -> Expression:
        """The score, after the mask's element at [image, head, key, query]."""
        mask = self.mask[at]
        return select(mask, score, self.fill) if mask.dtype == np.bool_ else score + mask

    def guarded(self, weight: Expression) -> Expression:
        """A weight as the values get it. The total keeps any NaN, so that `reciprocal` zeroes the whole row."""
        return select(weight.equals(weight), weight, 0.0) if self.zero_nan_rows else weight

    def reciprocal(self, total: Expression) -> Expression:
        if self.zero_nan_rows:
            return select(total > 0.0, 1.0 / total, 0.0)
        return select(total.equals(0.0) & (self.zero_masked_rows or lift(self.keys).equals(0)), 0.0, 1.0 / total)


def finite(greatest: Expression) -> Expression:
    """What to subtract from scores. Where all are minus infinity their weights must be 0, not NaN."""
    return select(greatest.equals(-np.inf), 0.0, greatest)
