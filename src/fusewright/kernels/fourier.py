"""Mixed-radix FFT in float64. Each lane takes another row, so that butterflies need no shuffles."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from fusewright.codegen.language import (
    INDEX,
    Buffer,
    Expression,
    Variable,
    below,
    either,
    forever,
    let,
    loop,
    loops,
    ramp_in,
    scratch,
    stop,
    vectors,
)
from fusewright.ir import Dimension, TensorType, Value, primitive
from fusewright.ir.dimensions import at_most, ceil_divide, minimum
from fusewright.kernels.context import KernelContext, kernel
from fusewright.kernels.tasks import each_row
from fusewright.kernels.transpose import transposed

Complex = tuple[Expression, Expression]
RADICES = (8, 4, 2, 3, 5, 7, 11, 13)


def radices_of(length: int) -> list[int]:
    """Its factors among the `RADICES`, whose product is less than the length if it has a larger prime factor."""
    radix = next((radix for radix in RADICES if length % radix == 0), None)
    return [radix, *radices_of(length // radix)] if radix and length else []


def _times(x: Complex, real: Expression | float, imaginary: Expression | float) -> Complex:
    return x[0] * real - x[1] * imaginary, x[0] * imaginary + x[1] * real


def _plus(x: Complex, y: Complex) -> Complex:
    return x[0] + y[0], x[1] + y[1]


def _minus(x: Complex, y: Complex) -> Complex:
    return x[0] - y[0], x[1] - y[1]


def _turned(x: Complex, step: int, order: int) -> Complex:
    """Clockwise by `step / order` of a turn, which is less than half."""
    if 4 * step % order == 0:
        return (x[1], -x[0]) if step else x
    return _times(x, math.cos(2 * math.pi * step / order), -math.sin(2 * math.pi * step / order))


def _butterfly(x: Sequence[Complex]) -> list[Complex]:
    """The transform of a few elements, unrolled."""
    radix, half = len(x), len(x) // 2
    if radix % 2 == 0:
        even, odd = _butterfly(x[::2]), [_turned(item, step, radix) for step, item in enumerate(_butterfly(x[1::2]))]
        return [*map(_plus, even, odd), *map(_minus, even, odd)]
    # Opposite elements share their cosines, and so do opposite results.
    sums, differences = ([combine(x[at], x[-at]) for at in range(1, half + 1)] for combine in (_plus, _minus))
    results = [reduce(_plus, sums, x[0])] * radix
    for frequency in range(1, half + 1):
        angles = [2 * math.pi * (at * frequency % radix) / radix for at in range(1, half + 1)]
        cosines = [(a * math.cos(angle), b * math.cos(angle)) for (a, b), angle in zip(sums, angles, strict=True)]
        sines = [(b * math.sin(angle), a * -math.sin(angle)) for (a, b), angle in zip(differences, angles, strict=True)]
        symmetric, skew = reduce(_plus, cosines, x[0]), reduce(_plus, sines)
        results[frequency], results[-frequency] = _plus(symmetric, skew), _minus(symmetric, skew)
    return results


@primitive
def transformed_rows(real: Value, imaginary: Value, roots: Value) -> TensorType:
    """The transforms of rows: the real parts, and then the imaginary. `roots` are those of unity, as [length, 2].

    The length is a product of `RADICES`, or a power of two if it is open.
    """
    return TensorType(np.float64, (2, *real.shape))


def _stages(length: Dimension) -> Iterator[tuple[int, Dimension, Dimension]]:
    """For each pass: its radix, the number of blocks, and the distance between the legs of a butterfly."""
    if isinstance(length, int):
        radices = radices_of(length)
        for number, radix in enumerate(radices):
            yield radix, math.prod(radices[:number]), math.prod(radices[number + 1 :])
        return
    blocks, span = Variable(1), Variable(length)
    for radix in (8, 4, 2):
        with forever():
            stop(span.value < radix)
            span.value /= radix
            yield radix, let(blocks.value), let(span.value)
            blocks.value *= radix


def _transform_in_place(memory: Buffer, roots: Buffer, length: Dimension, lanes: int) -> None:
    """Decimation in frequency, which leaves the digits of each position reversed."""
    for radix, blocks, span in _stages(length):
        for block, position in loops((blocks, span)):
            places = [((block * radix + leg) * span + position) * 2 * lanes for leg in range(radix)]
            results = _butterfly([(memory.load(at, lanes), memory.load(at + lanes, lanes)) for at in places])
            for leg, (at, result) in enumerate(zip(places, results, strict=True)):
                if leg and span != 1:
                    root = 2 * leg * position * blocks
                    result = _times(result, roots[root], roots[root + 1])
                memory.store(at, result[0])
                memory.store(at + lanes, result[1])


def _reversed_digits(length: Dimension, spare: int) -> Buffer:
    """Where `_transform_in_place` leaves each frequency. So many `spare` zeros follow."""
    positions = scratch(INDEX, length + spare)
    positions.store(length, 0, spare)
    positions[0] = 0
    for radix, blocks, span in _stages(length):
        for leg, block in loops((radix - 1, blocks)):
            positions[(leg + 1) * blocks + block] = positions[block] + (leg + 1) * span
    return positions


@kernel(transformed_rows, in_memory=(2,), read_once=(0, 1), flops=lambda node: 25 * node.output.size)
def transform_rows(context: KernelContext) -> None:
    (*parts, roots), machine, (_, rows, length) = context.inputs, context.machine, context.shape
    widest = machine.lanes_of(roots.dtype)
    positions = _reversed_digits(length, widest)

    def transform(lanes: int) -> None:
        memory, blocks = context.thread_scratch(np.float64, 2 * (length + lanes) * lanes), ceil_divide(rows, lanes)
        for block in each_row(machine, blocks, 50 * blocks * length):
            lines = [let(minimum(block * lanes + lane, rows - 1), rows) for lane in range(lanes)]
            for column in vectors(length, lanes):
                first = used.start if (used := ramp_in(column)) else column
                for number, part in enumerate(parts):
                    for step, element in enumerate(transposed([part[line, column] for line in lines])):
                        memory.store((2 * (first + step) + number) * lanes, element)
            _transform_in_place(memory, roots.memory, length, lanes)
            for column in vectors(length, lanes):
                first = used.start if (used := ramp_in(column)) else column
                places = [let(positions[first + step]) for step in range(lanes)]
                for side in loop(2):
                    results = transposed([memory.load((2 * place + side) * lanes, lanes) for place in places])
                    results = results if used else [result.lane(0) for result in results]
                    offsets = ((side * rows + line) * length + column for line in lines)
                    context.write_all(list(zip(offsets, results, strict=True)))

    # Idle lanes take memory too, which matters only where the length has no bound.
    has_few_rows = widest > 2 and (at_most(rows, 2) if isinstance(length, int) else below(rows, 3))
    either(has_few_rows, lambda: transform(2), lambda: transform(widest))
