"""What a kernel is given, and the table of kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

from numpy.typing import DTypeLike

from fusewright.codegen.language import Buffer, Expression, join, let, lift, loop, mark, scratch, shuffle, unflatten
from fusewright.ir import Dimension, Node, Op, Shape, Value
from fusewright.ir.dimensions import ceil_divide, minimum
from fusewright.kernels.fusion.composition import Fusion, everywhere
from fusewright.kernels.fusion.indexing import INDEXING_OPS
from fusewright.kernels.fusion.strides import axes_of, strides_of
from fusewright.kernels.fusion.views import moves_last_axis
from fusewright.kernels.scalar.casts import storage
from fusewright.kernels.scalar.table import LONG_OPS
from fusewright.machine import Machine
from fusewright.machine.costs import INTERLEAVED_REGISTERS, LONG_EPILOGUE, size_hint
from fusewright.machine.variants import variant
from fusewright.ops import assume_shape, concatenate

Elements = Sequence[tuple[Dimension, Expression]]
"""Elements of a result, by their row-major offsets. Of two at one offset, the later one counts."""

Writer = Callable[[Elements], None]

INTERLEAVED = variant("interleaved_epilogue", "Takes several rows through a long epilogue as one wide vector.")

Bands = Callable[[Dimension, Dimension, Dimension, Writer], None]
"""Given an image, a first row and a number of rows, computes that band of a result and passes it to a writer."""


class Source:
    """An operand of a kernel, with whatever was fused into it. `source[index]` reads it."""

    def __init__(self, fusion: Fusion, value: Value, feeder: KernelContext | None = None) -> None:
        self.fusion, self.value, self.feeder = fusion, value, feeder
        self.shape, self.dtype = value.shape, storage(value.dtype)

    def __getitem__(self, at: Shape) -> Expression:
        return self.fusion.read(self.value, at)

    def locate(self, at: Shape) -> Buffer:
        """Where an element lies, for a source that has `strides`."""
        place = self.fusion.locate(self.value, at)
        assert place is not None
        return place

    @property
    def memory(self) -> Buffer:
        """For an operand that its kernel takes in memory."""
        return self.locate((0,) * len(self.shape))

    def strides(self) -> Shape | None:
        """The step in memory along each axis, if the source is such a view."""
        axes, at = axes_of(self.shape)
        place = None if self.feeder else self.fusion.locate(self.value, at)
        strides = strides_of(place.offset, axes) if place else None
        return None if strides is None or None in strides else cast(Shape, strides)

    def lanes(self, machine: Machine) -> int:
        """For computing it whole: a register's worth of narrow integers, if they are read in order and fill it."""
        lanes, nodes = machine.vector_bytes // self.dtype.itemsize, self.fusion.nodes_of(self.value)
        plain = not any(node.op in INDEXING_OPS or moves_last_axis(node) for node in nodes)
        fills = bool(self.shape) and size_hint(self.shape[-1], 0) >= lanes > machine.lanes > 1
        return lanes if plain and fills and self.feeder is None and self.value.dtype.kind in "iu" else machine.lanes

    def parts(self) -> Iterator[tuple[Dimension, Source]]:
        """Its pieces along the last axis, with their starts. A vector within one need not choose among them."""
        node = self.value.node if self.value not in self.fusion.buffers else None
        is_joined = node and node.op is concatenate and node.attributes["axis"] == len(self.shape) - 1
        start: Dimension = 0
        for part in node.inputs if node and is_joined else [self.value]:
            yield start, Source(self.fusion, assume_shape(part, shape=(*self.shape[:-1], part.shape[-1])))
            start += part.shape[-1]

    def is_dense(self, axes: int) -> bool:
        """Whether the last so many axes lie in memory in row-major order."""
        strides = self.strides()
        expected: Dimension = 1
        if strides is None:
            return False
        for size, stride in list(zip(self.shape, strides, strict=True))[: -axes - 1 : -1]:
            if size != 1 and stride != expected:
                return False
            expected *= size
        return True


@dataclass
class KernelContext:
    """A node, and the fused nodes around it, to be turned into code.

    `root` is the value that the kernel stores: the node's result after its epilogue. `feeder` computes the
    first operand band by band, so that it is never stored whole.
    """

    machine: Machine
    node: Node
    root: Value
    fusion: Fusion
    outputs: Sequence[Buffer] = ()
    feeder: KernelContext | None = None
    aligned: Sequence[Buffer] = ()
    """The buffers that the epilogue reads at the offsets of the result."""

    @property
    def inputs(self) -> list[Any]:
        feeders = (self.feeder, *[None] * len(self.node.inputs))
        return [
            value and Source(self.fusion, value, feeder)
            for value, feeder in zip(self.node.inputs, feeders, strict=False)
        ]

    @property
    def shape(self) -> Shape:
        return self.node.output.shape

    def thread_scratch(self, dtype: DTypeLike, count: Dimension) -> Buffer:
        """Memory of which each thread has its own. Ask outside the parallel loop."""
        return scratch(dtype, count, per_thread=self.machine.threaded)

    @cached_property
    def has_long_epilogue(self) -> bool:
        used = [node.op for node in self.fusion.nodes_of(self.root, self.node.output) if node.op.elementwise]
        return bool(used) and INTERLEAVED.wanted(len(used) >= LONG_EPILOGUE or not LONG_OPS.isdisjoint(used))

    def ways(self, lanes: int) -> int:
        """How many vectors of so many lanes are best finished together: a power of two."""
        if lanes == 1 or not self.has_long_epilogue:
            return 1
        return 1 << max(INTERLEAVED_REGISTERS * self.machine.lanes // lanes, 1).bit_length() - 1

    def groups(self, count: Dimension, usual: int, lanes: int) -> Iterator[list[Dimension]]:
        """A loop over `count` vectors, in groups for `finish`. The last vector may come more than once."""
        ways, usual = self.ways(lanes), size_hint(count, usual)
        while -usual % ways > usual // 6:
            ways //= 2
        for group in loop(ceil_divide(count, ways)):
            if ways > 1:
                mark(INTERLEAVED)
            steps = [group * ways + step for step in range(ways)]
            yield steps if count % ways == 0 else [let(minimum(step, count - 1), count) for step in steps]

    def finish(self, elements: Elements) -> Elements:
        """The elements of the node's result, after the epilogue."""
        if self.root is self.node.output:
            return elements
        # Vectors have a power of two lanes. LLVM drops the work on those that only fill up.
        filling = (1 << (len(elements) - 1).bit_length()) - len(elements)
        offsets, values = zip(*elements, *elements[:filling], strict=True)

        places, lanes = tuple(unflatten(offset, self.root.shape) for offset in offsets), values[0].lanes
        fusion = self.fusion.knowing({self.node.output: everywhere(join(values))})
        if len(places) == 1:
            return [(offsets[0], fusion.read(self.root, places[0]))]
        joined = lift(fusion.read_together(self.root, places, lanes), lanes=lanes * len(places))
        return [(offset, shuffle(joined, range(n * lanes, (n + 1) * lanes))) for n, (offset, _) in enumerate(elements)]

    def anticipate(self, offset: Dimension) -> None:
        """Starts to fetch what writing this element will touch."""
        self.outputs[0].prefetch(offset, write=True)
        for buffer in self.aligned:
            buffer.prefetch(offset)

    def write(self, offset: Dimension, element: Expression) -> None:
        self.write_all([(offset, element)])

    def write_all(self, elements: Elements) -> None:
        for offset, element in self.finish(elements):
            self.outputs[0][offset] = element


@dataclass(frozen=True)
class Kernel:
    """How an op is computed. `generate` takes a `KernelContext` and the node's attributes."""

    generate: Callable[..., None]
    in_memory: Sequence[int] = ()
    """The operands that must lie in memory, in row-major order. The others are `Source`s of any kind."""
    bytes_in_memory: bool = False
    """Whether operands of bytes must too: they are cheap to store, and dear to compute more than once."""
    read_once: Sequence[int] = (0,)
    """The operands whose elements it reads about once, so that computing them on the way costs nothing more."""
    epilogue: bool = True
    """Whether it gives each element of its one result once, to `KernelContext.write`."""
    updates_results: bool = False
    """Whether it changes elements of its results after it has first written them."""
    flops: Callable[[Node], Dimension] = field(default=lambda node: node.inputs[0].size)
    bands: Callable[[KernelContext, Dimension], Bands] | None = None
    """For a kernel that can be a feeder: takes its context, and the most rows in a band."""
    takes_bands: Callable[[Node, Node], bool] = field(default=lambda node, feeder: False)


KERNELS: dict[Op, Kernel] = {}


def kernel(*ops: Op, **traits: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def register(generate: Callable[..., None]) -> Callable[..., None]:
        KERNELS.update(dict.fromkeys(ops, Kernel(generate, **traits)))
        for op in ops:
            op.has_kernel = True
        return generate

    return register
