"""The discrete Fourier transform in O(n log n), for any length, known or not.

A complex tensor is a pair of float64 values: float32 would lose the small bins beside the large ones.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from fusewright.ir import Array, Dimension, Value, composite
from fusewright.ir import dimensions as size_algebra
from fusewright.ops.control import while_loop
from fusewright.ops.elementwise import as_dtype, ceil, cos, log, maximum, minimum, modulo, shift_left, sin
from fusewright.ops.indexing import gather
from fusewright.ops.movement import move_axis, pad, replaced, reshape, slice_axis
from fusewright.ops.sources import as_size, as_value, iota

Complex = tuple[Value, Value]
LARGEST_RADIX = 64
"""Up to this length, a transform is one matrix product."""


def fourier_transform(real: Value, imaginary: Value, inverse: bool = False) -> Complex:
    """The transform along the last axis, in float64. The `inverse` divides by the length."""
    shape, length = real.shape, real.shape[-1]
    rows = size_algebra.product(shape[:-1])
    real, imaginary = _each((real, imaginary), lambda part: reshape(as_dtype(part, np.float64), shape=(rows, length)))
    if inverse:  # Swapping the parts before and after conjugates the roots of unity.
        imaginary, real = _each(_transform((imaginary, real)), lambda part: part / length)
    else:
        real, imaginary = _transform((real, imaginary))
    return reshape(real, shape=shape), reshape(imaginary, shape=shape)


def cut_or_padded(x: Value, length: Dimension) -> Value:
    """`x` with its last axis cut to `length`, or filled up to it with zeros."""
    if x.shape[-1] == length:
        return x
    x = slice_axis(x, -1, 0, size_algebra.minimum(x.shape[-1], length))
    return pad(x, low=(0,) * x.rank, high=replaced((0,) * x.rank, x.rank - 1, length - x.shape[-1]))


def _each(x: Complex, function: Callable[[Value], Value]) -> Complex:
    return function(x[0]), function(x[1])


def _times(x: Complex, y: tuple[Value | Array, Value | Array]) -> Complex:
    return x[0] * y[0] - x[1] * y[1], x[0] * y[1] + x[1] * y[0]


def _roots(rows: int, columns: int, order: int) -> tuple[Value | Array, Value | Array]:
    table = np.exp(-2j * np.pi * (np.outer(range(rows), range(columns)) % order) / order)
    return table.real.copy(), table.imag.copy()


def _turned(steps: Value, half_turn: Value) -> Complex:
    """The points `steps / half_turn` of the way clockwise from 1 to -1."""
    angles = as_dtype(modulo(steps, half_turn * 2), np.float64) * -math.pi / as_dtype(half_turn, np.float64)
    return cos(angles), sin(angles)


def _transform(x: Complex) -> Complex:
    real, imaginary = fourier_rows(*x)
    return real, imaginary


@composite
def fourier_rows(real: Value, imaginary: Value) -> Complex:
    """Transforms the rows of a matrix."""
    x, length = (real, imaginary), real.shape[1]
    if not isinstance(length, int):
        return _by_convolution(x)
    if length <= LARGEST_RADIX:
        cosines, sines = _roots(length, length, max(length, 1))
        return real @ cosines - imaginary @ sines, real @ sines + imaginary @ cosines
    radices = [radix for radix in range(2, LARGEST_RADIX + 1) if length % radix == 0]
    if not radices:
        return _by_convolution(x)
    return in_two_steps(x, min(radices, key=lambda radix: radix + length // radix))


def in_two_steps(x: Complex, radix: int) -> Complex:
    """Cooley and Tukey's split into transforms of length `radix`, then of the rest."""
    rows, length = x[0].shape
    assert isinstance(length, int)
    rest = length // radix

    def transposed(parts: Complex, old: int, new: int, shape: tuple[Dimension, ...]) -> Complex:
        return _each(parts, lambda part: reshape(move_axis(reshape(part, shape=(rows, old, new)), 1, 2), shape=shape))

    x = _transform(transposed(x, radix, rest, (rows * rest, radix)))
    x = _times(transposed(x, rest, radix, (rows, radix, rest)), _roots(radix, rest, length))
    x = _transform(_each(x, lambda part: reshape(part, shape=(rows * radix, rest))))
    return transposed(x, radix, rest, (rows, length))


def _by_convolution(x: Complex) -> Complex:
    """Bluestein's transform of any length: a circular convolution with a chirp, whose length is a power of two."""
    length = x[0].shape[1]
    if isinstance(length, int):
        padded: Dimension = 1 << (2 * length - 2).bit_length()
        transform: Callable[..., Complex] = fourier_rows
    else:
        padded, transform = as_size(shift_left(1, _doublings(2 * length - 1))), power_of_two_rows

    def chirp(steps: Value) -> Complex:
        return _turned(steps * steps, as_value(size_algebra.maximum(length, 1), np.int64))

    places, window = iota(size=padded), chirp(iota(size=length))
    real, imaginary = chirp(reshape(minimum(places, padded - places), shape=(1, padded)))
    spectrum = transform(*_each(_times(x, window), lambda part: cut_or_padded(part, padded)))
    real, imaginary = _times(spectrum, transform(real, -imaginary))
    imaginary, real = transform(imaginary, real)
    return _times(_each((real, imaginary), lambda part: slice_axis(part, 1, 0, length) / padded), window)


def _doublings(length: Dimension) -> Value:
    """The least exponent of two that reaches `length`. The half keeps the logarithm's rounding out of it."""
    least = as_value(size_algebra.maximum(length, 1), np.float64) - 0.5
    return maximum(as_dtype(ceil(log(least) / math.log(2)), np.int64), 0)


def roots_of_unity(length: Dimension) -> Complex:
    return _turned(iota(size=length) * 2, as_value(size_algebra.maximum(length, 1), np.int64))


@composite
def power_of_two_rows(real: Value, imaginary: Value) -> Complex:
    """Stockham's transform as a loop, for a length that is known only at run time, and is a power of two."""
    x, length = (real, imaginary), real.shape[1]

    def step(stage: Value, real: Value, imaginary: Value) -> tuple[Value, ...]:
        done, places = shift_left(1, stage), iota(size=length)
        sources = places / (done * 2) * done + modulo(places, done)
        first = _each((real, imaginary), lambda part: gather(part, sources, axis=1))
        second = _each((real, imaginary), lambda part: gather(part, sources + length // 2, axis=1))
        second = _times(second, _turned(places, done))
        return as_value(True), first[0] + second[0], first[1] + second[1]

    real, imaginary = while_loop(step, x, _doublings(length))
    return real, imaginary
