"""What a GPU kernel is given, and the table of these kernels."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from fusewright.codegen.language import INDEX, emit, let, unflatten
from fusewright.ir import Dimension, Op, Shape, Symbol
from fusewright.ir.dimensions import product
from fusewright.kernels import context as context
from fusewright.machine import Machine


@dataclass(frozen=True)
class Gpu(Machine):
    """A card, by default an H100. `precision` is that of the factors in float32 matrix products."""

    vector_bytes: int = 16
    registers: int = 255
    capability: int = 90
    multiprocessors: int = 132
    shared_bytes: int = 227 << 10
    """The most shared memory that one program may have."""
    precision: str = "float32"

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel can start while the one before it ends: CUDA's programmatic dependent launch."""
        return self.capability >= 90


@dataclass
class Grid:
    """A kernel runs as `programs` that never wait for each other. Its `launches` run one after another.

    A program has so many `warps`, and loads the operands of a product so many `stages` ahead.
    """

    programs: Dimension = 0
    launches: Dimension = 1
    warps: int = 4
    stages: int = 2
    launch: Symbol = field(default_factory=lambda: Symbol("launch"))

    def spread(self, *counts: Dimension) -> Shape:
        """Asks for a program for each index of this shape, and returns the running program's."""
        self.programs = product(counts)
        at = unflatten(
            let(emit("program", INDEX, detail=context.size_hint(self.programs, 2**31)), self.programs), counts
        )
        return tuple(map(let, at, counts))

    def repeat(self, count: Dimension) -> Dimension:
        """Asks for this many launches, and returns the number of the running one."""
        self.launches = count
        return let(self.launch.dimension, count)


@dataclass
class KernelContext(context.KernelContext):
    machine: Gpu
    grid: Grid = field(default_factory=Grid)


KERNELS: dict[Op, context.Kernel] = {}


def kernel(
    *ops: Op, read_once: tuple[int, ...] = (0,), epilogue: bool = True
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def register(generate: Callable[..., None]) -> Callable[..., None]:
        KERNELS.update(dict.fromkeys(ops, context.Kernel(generate, read_once=read_once, epilogue=epilogue)))
        return generate

    return register
