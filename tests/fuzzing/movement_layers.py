"""Random chains of ops that move elements, in the manner of `layers.py`. They must be exact."""

import numpy as np
from fuzzing import layers
from fuzzing.estimates import Estimate
from fuzzing.layers import Case, Layer, chain, pick

from fusewright import ops


def _moving(text, build, move):
    return Layer(text, build, lambda x: x.moved(move))


def _transpose(random, rank):
    order = tuple(random.permutation(rank).tolist())
    return _moving(f"transpose{order}", lambda x: ops.transpose(x, permutation=order), lambda x: x.transpose(order))


def _slice(random, rank):
    steps = [pick(random, 1, 1, 2, 3, 5, -1, -2) for _ in range(rank)]

    def build(x):
        starts = [0 if step > 0 else size - 1 for step, size in zip(steps, x.shape, strict=True)]
        sizes = [(size + abs(step) - 1) // abs(step) for step, size in zip(steps, x.shape, strict=True)]
        return ops.slice(x, starts=starts, sizes=sizes, steps=steps)

    return _moving(f"slice{steps}", build, lambda x: x[tuple(slice(None, None, step) for step in steps)])


def _pad(random, rank):
    mode, (low, high) = (
        pick(random, "constant", "reflect", "edge", "wrap"),
        random.choice([0, 0, 1, 4, 19], (2, rank)).tolist(),
    )
    return _moving(
        f"pad({low}, {high}, {mode})",
        lambda x: ops.pad(x, low=low, high=high, mode=mode),
        lambda x: np.pad(x, list(zip(low, high, strict=True)), mode),
    )


def _upsample(random, rank):
    axis, times = int(random.integers(rank)), pick(random, 2, 2, 3, 4)
    return _moving(
        f"upsample({axis}, {times})",
        lambda x: ops.gather(x, ops.iota(size=x.shape[axis] * times) / times, axis=axis),
        lambda x: x.repeat(times, axis),
    )


def _rotate(random, rank):
    axis, shift = int(random.integers(rank)), pick(random, 1, 5)
    return _moving(
        f"rotate({axis}, {shift})",
        lambda x: ops.gather(
            x, ops.modulo(ops.iota(size=x.shape[axis]) + shift, ops.as_value(x.shape[axis], np.int64)), axis=axis
        ),
        lambda x: np.roll(x, -shift, axis),
    )


def _tile(random, rank):
    counts = [pick(random, 1, 2, 4) for _ in range(rank)]

    def build(x):
        pairs = list(zip(counts, x.shape, strict=True))
        spaced = ops.reshape(x, shape=[size for _, length in pairs for size in (1, length)])
        repeated = ops.broadcast_to(spaced, shape=[size for pair in pairs for size in pair])
        return ops.reshape(repeated, shape=[count * size for count, size in pairs])

    return _moving(f"tile{counts}", build, lambda x: np.tile(x, counts))


def _concatenate(random, rank):
    axis = int(random.integers(rank))
    return Layer(
        f"concatenate({axis})",
        lambda x: ops.concatenate(x, ops.relu(x), axis=axis),
        lambda x: Estimate(*(np.concatenate(pair, axis) for pair in zip(x, layers.RELU.estimate(x), strict=True))),
    )


def _refold(random, rank):
    """The last two axes trade sizes after a padding or a slice, as in the relative shift of a Conformer."""

    def folded(shape):
        return (*shape[:-2], *shape[:-3:-1])

    reshape = _moving("refold", lambda x: ops.reshape(x, shape=folded(x.shape)), lambda x: x.reshape(folded(x.shape)))
    return chain(pick(random, _pad, _slice, _concatenate)(random, rank), reshape)


def _round_to_half(random, rank):
    return Layer(
        "float16",
        lambda x: ops.cast(ops.cast(x, dtype=np.float16), dtype=np.float32),
        lambda x: Estimate.of(x.exact.astype(np.float16), x.slack),
    )


def movement(random):
    usual = pick(random, (70, 130), (40, 50, 3), (3, 33, 64), (2, 3, 70), (2, 24, 17, 20), (300,))
    kinds = [
        _transpose,
        _transpose,
        _slice,
        _pad,
        _upsample,
        _rotate,
        _tile,
        _concatenate,
        _refold,
        _round_to_half,
        lambda *_: layers.residual(layers.RELU),
    ]
    steps = [
        kinds[number](random, len(usual)) for number in random.choice(len(kinds), random.integers(1, 4), replace=False)
    ]
    sizes = {f"axis{axis}": (1, size + pick(random, 0, 0, 1, 7)) for axis, size in enumerate(usual)}
    return Case(chain(*steps), [tuple(sizes)], sizes, layers.by_last_axis)


FAMILIES = [movement] * 4
