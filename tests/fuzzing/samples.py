"""Values for the layer fuzzer: ordinary ones, and those that make a fast path go wrong."""

import numpy as np


def activations(random, shape, channel_axis=1, finite=False):
    """float32, with up to three of the traits that real data has."""
    x = random.standard_normal(shape)
    traits = [*TRAITS, *[_not_finite] * (not finite)]
    for number in random.choice(len(traits), random.integers(4), replace=False) if x.size else ():
        x = traits[number](random, x, channel_axis % len(shape))
    return x.astype(np.float32)


def _somewhere(random, x):
    return random.integers(x.size, size=random.integers(1, 5))


def _outliers(random, x, axis):
    x.flat[_somewhere(random, x)] = random.choice([30, 300, -9999, 1e9, -1e15])
    return x


def _odd_pixels(random, x, axis):
    at = tuple(slice(None) if other == axis else random.integers(size) for other, size in enumerate(x.shape))
    x[at] *= random.choice([4, 8, 16, 32, 1000])
    return x


def _not_finite(random, x, axis):
    places = _somewhere(random, x)
    x.flat[places] = random.choice([np.nan, np.inf, -np.inf], len(places))
    return x


def _blank_region(random, x, axis):
    ends = [
        np.sort(random.integers(size + 1, size=2)) if other > axis else (0, size) for other, size in enumerate(x.shape)
    ]
    x[tuple(slice(start, end + 1) for start, end in ends)] *= random.choice([0, 0, 1e-3, 0.1])
    return x


def _uneven_channels(random, x, axis):
    scales = 10 ** random.uniform(-3, 3, x.shape[axis]) if random.integers(2) else np.ones(x.shape[axis])
    scales[random.integers(len(scales))] = 1000
    return x * scales.reshape(-1, *[1] * (x.ndim - 1 - axis))


TRAITS = [
    _outliers,
    _odd_pixels,
    _blank_region,
    _uneven_channels,
    lambda random, x, axis: np.rint(x * 3),
    lambda random, x, axis: np.maximum(x - random.choice([0, 2]), 0),
    lambda random, x, axis: x + random.choice([10, 1000, -1e5]),
    lambda random, x, axis: np.full_like(x, random.uniform(0.1, 3)),
]


def weights(random, shape):
    """float32 of [outputs, inputs, ...]."""
    w = random.standard_normal(shape) / np.sqrt(max(np.prod(shape[1:]), 1))
    trailing = [1] * (len(shape) - 2)
    match random.integers(17):
        case 0:
            w = random.integers(-2, 4, shape)
        case 1:
            w = np.abs(w)
        case 2:
            w = w * (random.random(shape) < 0.2)
        case 3:
            w = w * 10 ** random.uniform(-3, 3, (shape[1], *trailing))
        case 4:
            w = w * 10 ** random.uniform(-3, 3, (shape[0], 1, *trailing))
        case 5:
            w = w * (random.random((*shape[:2], *trailing)) < random.choice([0.7, 0.98]))
        case 6:
            w = w.astype(np.float16)
        case 7:
            w = (w.astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)
        case 8:
            w = np.full(shape, random.uniform(0.01, 0.3))
        case 9:
            w = w * np.exp(random.choice([0.5, 1, 2]) * random.standard_normal(shape))
        case 10:
            w = w * 10.0 ** random.choice([-12, -6, 6])
    return w.astype(np.float32)


def codes(random, shape, dtype, centre=0):
    """Bytes: of the whole range, at its ends, or bunched around a centre."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    match random.integers(4):
        case 0:
            x = random.integers(low, high + 1, shape)
        case 1:
            x = np.where(random.random(shape) < random.choice([0.03, 0.5, 0.97]), low, high)
        case _:
            x = np.clip(random.standard_normal(shape) * random.choice([5, 15, 25]) + centre, low, high)
    return x.astype(dtype)
