"""Mixed-radix FFT in float64. Each lane takes another row, so that butterflies need no shuffles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from fusewright.codegen.language import INDEX, Buffer, Expression, let, loop, loops, ramp_in, table, vectors
from fusewright.ir import Array, Dimension, TensorType, Value, primitive
from fusewright.ir.dimensions import ceil_divide, minimum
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


def roots_of_unity(length: int) -> Array:
    """The operand of `transformed_rows`."""
    return np.exp(-2j * np.pi * np.arange(length) / length).view(np.float64)


@primitive
def transformed_rows(real: Value, imaginary: Value, roots: Value) -> TensorType:
    """The transforms of rows whose length is a product of `RADICES`: the real parts, and then the imaginary."""
    return TensorType(np.float64, (2, *real.shape))


def _transform_in_place(memory: Buffer, roots: Buffer, length: int, lanes: int) -> None:
    """Decimation in frequency, which leaves the digits of each position reversed."""
    span = length
    for radix in radices_of(length):
        blocks, span = length // span, span // radix
        for block, position in loops((blocks, span)):
            places = [((block * radix + leg) * span + position) * 2 * lanes for leg in range(radix)]
            results = _butterfly([(memory.load(at, lanes), memory.load(at + lanes, lanes)) for at in places])
            for leg, (at, result) in enumerate(zip(places, results, strict=True)):
                if leg and span > 1:
                    root = 2 * leg * position * blocks
                    result = _times(result, roots[root], roots[root + 1])
                memory.store(at, result[0])
                memory.store(at + lanes, result[1])


@kernel(transformed_rows, in_memory=(2,), read_once=(0, 1), flops=lambda node: 25 * node.output.size)
def transform_rows(context: KernelContext) -> None:
    (*parts, roots), machine, (_, rows, length) = context.inputs, context.machine, context.shape
    assert isinstance(length, int)
    lanes, radices = machine.lanes_of(roots.dtype), radices_of(length)
    while isinstance(rows, int) and lanes >= 2 * rows and lanes > 2:
        lanes //= 2
    padded = math.ceil(length / lanes) * lanes
    memory = context.thread_scratch(np.float64, 2 * padded * lanes)
    positions = np.arange(length, dtype=np.int32).reshape(radices).T.ravel()
    reversed_digits, blocks = (
        table(np.pad(positions, (0, padded - length)) * np.int32(2 * lanes)),
        ceil_divide(rows, lanes),
    )
    for block in each_row(machine, blocks, blocks * length * (20 + 6 * len(radices))):
        lines = [let(minimum(block * lanes + lane, rows - 1), rows) for lane in range(lanes)]
        for column in vectors(length, lanes):
            first: Dimension = used.start if (used := ramp_in(column)) else column
            for number, part in enumerate(parts):
                for step, element in enumerate(transposed([part[line, column] for line in lines])):
                    memory.store((2 * (first + step) + number) * lanes, element)
        _transform_in_place(memory, roots.memory, length, lanes)
        for column in vectors(length, lanes):
            first = used.start if (used := ramp_in(column)) else column
            places = [let(reversed_digits[first + step].to(INDEX)) for step in range(lanes)]
            for number in loop(2):
                results = transposed([memory.load(place + number * lanes, lanes) for place in places])
                results = results if used else [result.lane(0) for result in results]
                offsets = ((number * rows + line) * length + column for line in lines)
                context.write_all(list(zip(offsets, results, strict=True)))
