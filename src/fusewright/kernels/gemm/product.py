"""The inner loops that matmul, convolution, Winograd, attention and recurrent layers share: rows times a panel.

The left operand is read where it lies, one element at a time. The right one is packed by `tiles.pack`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from fusewright.codegen.language import (
    Buffer,
    Condition,
    Expression,
    Variable,
    apply,
    below,
    dot_pairs,
    dot_quads,
    flatten,
    let,
    lift,
    local,
    loop,
    loops,
    mark,
    multiply_add,
    otherwise,
    select,
    unflatten,
    when,
)
from fusewright.ir import Dimension, Shape
from fusewright.ir.dimensions import at_most, ceil_divide, maximum, minimum, product
from fusewright.kernels.gemm.inner_product import FLOAT_INNER_PRODUCT, INNER_PRODUCT, inner_product_step
from fusewright.kernels.gemm.tiles import Tile, pairing, product_dtype
from fusewright.machine import CACHE_LINE
from fusewright.machine.costs import CHAINS, size_hint

LONGEST_SUM, MOST_PARTIAL_SUMS = 384, 64
"""Floats are summed in blocks of so many terms, and those in groups of so many. At worst each term adds a relative
error of 2.2e-8, so this keeps a product of any practical depth within 1e-5.
"""

Addend = Callable[[Dimension, int], Expression]
"""What to add to the sums of a row, for one vector of the tile."""
Totals = dict[tuple[int, int], Variable]
"""The registers of a tile, by row and vector."""


@dataclass(frozen=True)
class Depth:
    """Where a row's elements lie: runs of `length`, `step` apart, one for each index into `runs` with its `strides`."""

    length: Dimension
    runs: Shape = ()
    strides: Shape = ()
    step: Dimension = 1

    @property
    def size(self) -> Dimension:
        return self.length * product(self.runs)

    def start_of(self, run: Shape) -> Dimension:
        return sum(position * stride for position, stride in zip(run, self.strides, strict=True))


class Prefetch(NamedTuple):
    """The panel that comes next, and how many of its elements belong to one step."""

    panel: Buffer
    width: int
    tiles: int = 2
    """The tiles that are expected to share the fetching. If they are fewer, it is left incomplete."""


class Triples(NamedTuple):
    """When a full tile goes as in `float_inner_product.py`, and what its sums then need."""

    applies: Condition
    correction: Addend


@dataclass(frozen=True)
class Product:
    """`rows` rows, each found by `locate`, times panels."""

    tile: Tile
    rows: Dimension
    locate: Callable[[Dimension], Buffer]
    depth: Depth
    target_stride: Dimension | None = None
    """Between the rows that `into` stores, if not the tile's width."""
    remainder: int | None = None
    """A promise that the last tile has this many rows, unless it is full."""
    line_starts: Buffer | None = None
    """For a panel that is not packed: where each of its lines begins."""
    triples: Triples | None = None
    unrolled: int = 2
    """The steps in a pass of the inner loop. One compiles faster, and suits a step that is long or seldom runs."""

    @property
    def tiles(self) -> Dimension:
        return ceil_divide(self.rows, self.tile.rows)

    def depth_block(self, number: Dimension, count: int) -> Product:
        """One of `count` equal parts of the depth, each of which lies within a run."""
        if count == 1:
            return self
        depth, length = self.depth, self.depth.size // count
        *run, piece = unflatten(number, (*depth.runs, depth.length // length))
        start = let(depth.start_of(tuple(run)) + piece * length * depth.step)
        return replace(self, locate=lambda row: self.locate(row) + start, depth=Depth(length, step=depth.step))

    def height(self, number: Dimension) -> Dimension:
        full = self.tile.rows
        return full if self.rows % full == 0 else minimum(full, self.rows - number * full)

    def row_groups(self, number: Dimension) -> Iterator[tuple[Dimension, list[Dimension]]]:
        """The rows of tile `number` that go through the registers together, with the place of the first in the tile.

        The last row may come twice.
        """
        height, first = self.tile.rows, number * self.tile.rows
        rest = self.rows % height if self.remainder is None else self.remainder
        with when(is_full := rest == 0 or below(number, self.rows // height)):
            if is_full is not False:
                yield 0, [first + row for row in range(height)]
        with otherwise():
            if not isinstance(rest, int):
                size = 2 - height % 2
                for pair in loop(ceil_divide(self.rows - first, size)):
                    start = let(first + pair * size, self.rows)
                    yield pair * size, [start, minimum(start + 1, self.rows - 1)][:size]
            elif rest and is_full is not True:
                yield 0, [first + row for row in range(rest)]

    def into(
        self,
        target: Buffer,
        panel: Buffer,
        number: Dimension,
        ahead: Prefetch | None = None,
        addend: Addend | None = None,
    ) -> None:
        """Stores tile `number`, and may write a whole tile's worth. The tiles of a panel together fetch `ahead`."""
        stride = self.tile.width if self.target_stride is None else self.target_stride
        for place, rows in self.row_groups(number):
            operands, where = (self, rows, panel, number, ahead), (target + place * stride, stride)
            triples = self.triples if len(rows) == self.tile.rows else None
            with when(applies := triples is not None and triples.applies):
                if triples:
                    _SumsByTriples(*operands).store(*where, triples.correction)
            with otherwise():
                if applies is not True:
                    _Sums(*operands).store(*where, addend)


class _Sums:
    """The microkernel proper: a few rows times a panel, in registers."""

    def __init__(
        self, parent: Product, rows: list[Dimension], panel: Buffer, number: Dimension, ahead: Prefetch | None
    ) -> None:
        self.parent, self.numbers, self.number, self.ahead = parent, rows, number, ahead
        self.tile, self.depth, self.dtype = parent.tile, parent.depth, product_dtype(panel.dtype)
        self.group = pairing(panel.dtype)
        self.rows, self.panel = [parent.locate(row) for row in rows], panel
        quads = partial(apply, "dot_signed_quads") if self.rows[0].dtype.kind == "i" else dot_quads
        self.combine: Callable[..., Expression] = (
            quads if self.group == 4 else dot_pairs if self.group == 2 else multiply_add
        )
        if self.group > 1:
            self.rows, self.panel = [row.view(self.dtype) for row in self.rows], panel.view(self.dtype)
        self.length = self.depth.length // (self.group * self.words)
        self.cells = [(row, vector) for row in range(len(rows)) for vector in range(self.tile.vectors)]
        # Few rows would wait for their own sums, so alternate steps go to separate sets of them.
        self.ways = max(min(CHAINS // len(self.cells), size_hint(self.length) // 4), 1) if self.tile.lanes > 1 else 1
        usual = max(self.ways, parent.unrolled)
        self.unrolled = self.length if isinstance(self.length, int) and 0 < self.length <= 6 else usual

    @property
    def words(self) -> int:
        """How many words of a row one step takes."""
        return 2 if self.tile.inner_product else 1

    def store(self, target: Buffer, stride: Dimension, addend: Addend | None) -> None:
        places = [target + row * stride + vector * self.tile.lanes for row, vector in self.cells]
        if self.dtype.kind != "f" or at_most(self.depth.size, LONGEST_SUM * self.ways):
            sums = self._sum(loops(self.depth.runs), 0, self.length // self.unrolled, True)
            for place, total, (row, vector) in zip(places, sums, self.cells, strict=True):
                place.store(0, total + addend(self.numbers[row], vector) if addend else total)
            return
        for place, (row, vector) in zip(places, self.cells, strict=True):
            place.store(0, addend(self.numbers[row], vector) if addend else 0, self.tile.lanes)
        for sums in self._partial_sums(target, stride):
            for place, total in zip(places, sums, strict=True):
                place.store(0, place.load(0, self.tile.lanes) + total)

    def _partial_sums(self, target: Buffer, stride: Dimension) -> Iterator[list[Expression]]:
        """A loop over blocks of the depth: several short runs, or a piece of a long one."""
        longest = LONGEST_SUM * self.ways // self.words
        runs, passes = product(self.depth.runs), self.length // self.unrolled
        together = let(minimum(maximum(longest // maximum(self.length, 1), 1), maximum(runs, 1)))
        pieces = let(maximum(ceil_divide(self.length, longest), 1))
        size = let(ceil_divide(passes, pieces))
        for block in self._blocks(ceil_divide(runs, together) * pieces, target, stride):
            first, piece = let(block // pieces) * together, let(block % pieces, pieces)
            count = together if runs % together == 0 else minimum(together, runs - first)
            chosen = (unflatten(let(first + run, runs), self.depth.runs) for run in loop(count))
            length = size if size * pieces == passes else minimum(size, passes - piece * size)
            yield self._sum(chosen, piece * size, length, below(piece, 1))

    def _blocks(self, count: Dimension, target: Buffer, stride: Dimension) -> Iterator[Dimension]:
        """`loop(count)`, which after each group of partial sums sets the target's aside and starts them afresh."""
        if at_most(count, MOST_PARTIAL_SUMS):
            yield from loop(count)
            return
        lanes, groups = self.tile.lanes, ceil_divide(count, MOST_PARTIAL_SUMS)
        saved = local(self.dtype, len(self.cells) * lanes)
        for group in loop(groups):
            for block in loop(minimum(MOST_PARTIAL_SUMS, count - group * MOST_PARTIAL_SUMS)):
                yield let(group * MOST_PARTIAL_SUMS + block, count)
            with when(below(1, groups), rarely=True):
                for row, vector in loops((len(self.rows), self.tile.vectors)):
                    fresh, old = target + row * stride + vector * lanes, saved + row * self.tile.width + vector * lanes
                    total = Variable(fresh.load(0, lanes))
                    with when(below(0, group)):
                        total.value += old.load(0, lanes)
                    old.store(0, total.value)
                    fresh.store(0, select(below(group, groups - 1), 0, total.value), lanes)

    def _sum(
        self, runs: Iterable[Shape], first: Dimension, passes: Dimension, with_rest: Condition
    ) -> list[Expression]:
        """Over so many `passes` of the unrolled loop from the `first`, in each run, and perhaps the steps left over."""
        totals = [{cell: Variable(0, self.dtype, self.tile.lanes) for cell in self.cells} for _ in range(self.ways)]
        if self.tile.inner_product:
            mark(INNER_PRODUCT)
        for run in runs:
            left = self.depth.start_of(run) // (self.group * self.words)
            right = flatten(run, self.depth.runs) * self.length
            for turn in loop(passes):
                start = (first + turn) * self.unrolled
                self._prefetch((right + start) * self.words, self.unrolled * self.words)
                for step in range(self.unrolled):
                    self._step(totals[step % self.ways], left + (start + step) * self.depth.step, right + start + step)
            self._finish_run(totals[0], left, right, with_rest)
        return [sum((way[cell].value for way in totals[1:]), totals[0][cell].value) for cell in self.cells]

    def _finish_run(self, totals: Totals, left: Dimension, right: Dimension, with_rest: Condition) -> None:
        with when((rest := self.length % self.unrolled) != 0 and with_rest):
            for extra in loop(rest):
                position = self.length - rest + extra
                self._step(totals, left + position * self.depth.step, right + position)

    def _step(self, totals: Totals, left: Dimension, right: Dimension) -> None:
        self._add_words(totals, left * self.words, right * self.words, range(self.words))

    def _add_words(self, totals: Totals, left: Dimension, right: Dimension, words: Sequence[Dimension]) -> None:
        """One word, or two by the inner product. Loads come just before their first use, to keep registers free."""
        tile = self.tile
        scalars: dict[int, list[Expression]] = {}
        vectors: dict[int, list[Expression]] = {}
        lines, table = [right + word for word in words], self.parent.line_starts
        starts = [let(table[line]) if table else line * tile.width for line in lines]
        for row, vector in (
            self.cells if len(self.rows) >= tile.vectors else sorted(self.cells, key=lambda cell: cell[1])
        ):
            if vector not in vectors:
                vectors[vector] = [self.panel.load(start + vector * tile.lanes, tile.lanes) for start in starts]
            if row not in scalars:
                scalars[row] = [lift(self.rows[row].load(left + word), lanes=tile.lanes) for word in words]
            total, a, b = totals[row, vector], scalars[row], vectors[vector]
            total.value = inner_product_step(a, b, total.value) if a[1:] else self.combine(*a, *b, total.value)

    def _prefetch(self, position: Dimension, steps: int) -> None:
        """Spreads the next panel's fetch evenly over this panel's arithmetic."""
        if self.ahead is None:
            return
        (panel, width, tiles), size = self.ahead, self.depth.size // self.group
        pace, line = let(ceil_divide(width, self.parent.tiles)), CACHE_LINE // panel.dtype.itemsize
        for part in range(ceil_divide(steps * size_hint(pace, math.ceil(width / tiles)), line)):
            panel.prefetch((self.number * size + position) * pace + part * line)


class _SumsByTriples(_Sums):
    """The first two thirds of the depth go in pairs, and the last plainly. The rows lie in order, in one run."""

    words = 3

    def store(self, target: Buffer, stride: Dimension, addend: Addend | None) -> None:
        mark(FLOAT_INNER_PRODUCT)
        super().store(target, stride, addend)

    def _step(self, totals: Totals, left: Dimension, right: Dimension) -> None:
        self._add_words(totals, left, right, (0, self.length))
        self._add_words(totals, left, right, (2 * self.length,))

    def _finish_run(self, totals: Totals, left: Dimension, right: Dimension, with_rest: Condition) -> None:
        super()._finish_run(totals, left, right, with_rest)
        with when((rest := self.depth.length % 3) != 0 and with_rest):
            for extra in loop(rest):
                self._add_words(totals, extra, extra, (3 * self.length,))
