"""Random layers of realistic sizes. Each is built twice: of ops, and as an estimate of its result."""

import math
from collections.abc import Callable
from functools import reduce
from operator import methodcaller
from typing import NamedTuple

import numpy as np
from fuzzing import estimates, samples
from fuzzing.estimates import Estimate
from scipy.special import erf, expit

from fusewright import ops


class Layer(NamedTuple):
    text: str
    build: Callable
    estimate: Callable


class Case(NamedTuple):
    """A layer and its inputs. Each size in `shapes` is a number, or a name in `sizes` that may be left open."""

    layer: Layer
    shapes: list[tuple]
    sizes: dict[str, tuple[int, int]]
    """The least that each may be, and its usual value."""
    sample: Callable = samples.activations
    dtype: type = np.float32


def pick(random, *choices):
    return choices[random.integers(len(choices))]


def chain(*layers):
    first, *others = layers
    return Layer(
        ", ".join(layer.text for layer in layers),
        lambda *xs: reduce(lambda x, layer: layer.build(x), others, first.build(*xs)),
        lambda *xs: reduce(lambda x, layer: layer.estimate(x), others, first.estimate(*xs)),
    )


def residual(layer):
    return Layer(f"residual({layer.text})", lambda x: x + layer.build(x), lambda x: x.plus(layer.estimate(x)))


def _activation(op, function, slope=1.0, absolute=0.0):
    return Layer(op.name, op, lambda x: x.mapped(function, slope, 8, absolute))


RELU = Layer("relu", ops.relu, lambda x: Estimate.of(np.maximum(x.exact, 0), x.slack))
DOUBLED = Layer(
    "doubled",
    lambda x: ops.concatenate(x, ops.relu(x), axis=1),
    lambda x: Estimate(*(np.concatenate(pair, 1) for pair in zip(x, RELU.estimate(x), strict=True))),
)
STRETCHED = Layer(
    "stretched",
    lambda x: ops.gather(x, ops.iota(size=2 * x.shape[-1]) * 2 / 5, axis=-1),
    lambda x: x.moved(lambda array: array[..., np.arange(2 * array.shape[-1]) * 2 // 5]),
)


def _shuffled(x, reshape, transpose):
    batch, channels, *space = x.shape
    halves = reshape(x, (batch, 2, channels // 2, *space))
    return reshape(transpose(halves, (0, 2, 1, *range(3, len(space) + 3))), x.shape)


SHUFFLED = Layer(
    "shuffled",
    lambda x: _shuffled(
        x, lambda x, to: ops.reshape(x, shape=to), lambda x, order: ops.transpose(x, permutation=order)
    ),
    lambda x: x.moved(lambda array: _shuffled(array, np.reshape, np.transpose)),
)
ACTIVATIONS = [
    RELU,
    _activation(ops.sigmoid, expit, 0.25, 8),
    _activation(ops.tanh, np.tanh),
    _activation(ops.silu, lambda x: x * expit(x), 1.1),
    _activation(ops.gelu, lambda x: x * (0.5 + 0.5 * erf(x / math.sqrt(2))), 1.2),
    Layer(
        "mish",
        lambda x: x * ops.tanh(ops.softplus(x)),
        lambda x: x.mapped(lambda x: x * np.tanh(np.logaddexp(x, 0)), 1.1, 8),
    ),
    _activation(ops.hard_swish, lambda x: x * np.clip(x / 6 + 0.5, 0, 1), 1.5),
]


def epilogue(random, shape):
    """Up to seven elementwise layers. `shape` is that of a constant for each channel."""

    def affine():
        scale, shift = (random.uniform(0.5, 2, shape).astype(np.float32) for _ in range(2))
        return Layer("affine", lambda x: x * scale + shift, lambda x: x.mapped(lambda x: x * scale, 2).plus(shift))

    return [pick(random, affine(), RELU, pick(random, *ACTIVATIONS)) for _ in range(pick(random, 0, 0, 1, 2, 4, 7))]


def placement(random, rank, keeps_size=False):
    longest = (0, 31, 7, 3)[rank]
    lengths = [length for length in (1, 2, 3, 3, 3, 3, 3, 4, 5, 5, 7, 7, 9, 11, 31) if length <= longest]
    window = [pick(random, *lengths)] * rank if random.integers(3) else [pick(random, *lengths) for _ in range(rank)]
    strides = [1 if keeps_size else pick(random, 1, 1, 1, 2, 2, 3)] * rank
    dilations = [pick(random, 1, 1, 1, 1, 1, 2, 3, 5, 12 if max(window) <= 3 and rank < 3 else 2)] * rank
    if not random.integers(4):
        strides[-1], dilations[0] = 1, 1
    reach = [(length - 1) * gap for length, gap in zip(window, dilations, strict=True)]
    low = [pick(random, size // 2, size // 2, size, 0) for size in reach]
    high = [size - before if keeps_size or random.integers(3) else 0 for size, before in zip(reach, low, strict=True)]
    return tuple(window), {
        "strides": tuple(strides),
        "dilations": tuple(dilations),
        "low": tuple(low),
        "high": tuple(high),
    }


def image_sizes(random, window, where):
    """A batch and spatial axes, at which each window has room."""
    usual = (0, 300, 34, 10)[len(window)]
    sizes = {"batch": (0, pick(random, 1, 1, 1, 2, 3))}
    for axis, (length, gap, low, high) in enumerate(
        zip(window, where["dilations"], where["low"], where["high"], strict=True)
    ):
        least = max((length - 1) * gap + 1 - low - high, 1)
        sizes[f"axis{axis}"] = least, least + int(random.integers(usual))
    return sizes


def channel_count(random):
    return pick(random, 1, 3, 8, 16, 24, 32, 48, 64, 64, 96, 128, int(random.integers(2, 100)))


def grouping(random, square=False):
    """Channels, filters and groups."""
    channels = channel_count(random)
    filters = channels if square else channel_count(random)
    if random.integers(4):
        return channels, filters, 1
    if random.integers(2):
        return channels, channels * (1 if square else pick(random, 1, 1, 2)), channels
    groups = pick(random, 2, 3, 4)
    return -(-channels // groups) * groups, -(-filters // groups) * groups, groups


def conv(random, channels, filters, window, where, groups=1):
    weights = samples.weights(random, (filters, channels // groups, *window))
    return Layer(
        f"conv({weights.shape}, groups={groups}, {where})",
        lambda x: ops.conv(x, weights, groups=groups, **where),
        lambda x: estimates.conv(x, weights, groups, **where),
    )


def plain_placement(rank):
    return {"strides": (1,) * rank, "dilations": (1,) * rank, "low": (0,) * rank, "high": (0,) * rank}


def pointwise(random, channels, filters, rank):
    return conv(random, channels, filters, (1,) * rank, plain_placement(rank))


def max_pool(window, where):
    def greatest(x):
        exact = estimates.window_maximum(x.exact, window, -np.inf, **where)
        return Estimate.of(exact, estimates.window_maximum(x.slack, window, **where))

    return Layer(f"max_pool({window}, {where})", lambda x: ops.max_pool(x, window=window, **where), greatest)


def pool(random, window, where):
    if random.integers(2):
        return max_pool(window, where)

    def mean(array):
        return sum(part for _, part in estimates.taps(array, window, **where)) / math.prod(window)

    return Layer(
        f"average_pool({window}, {where})",
        lambda x: ops.average_pool(x, window=window, count_padding=True, **where),
        lambda x: estimates.total(x, mean),
    )


def small_pool(random, rank):
    step = pick(random, 1, 2)
    return pool(
        random,
        (3,) * rank,
        {**plain_placement(rank), "strides": (step,) * rank, "low": (1,) * rank, "high": (1,) * rank},
    )


def image_case(random, layer, channels, window, where, **options):
    sizes = image_sizes(random, window, where)
    return Case(layer, [("batch", channels, *list(sizes)[1:])], sizes, **options)


def convolution(random):
    rank, is_residual = pick(random, 1, 1, 2, 2, 2, 2, 3), not random.integers(3)
    (channels, filters, groups), (window, where) = grouping(random, is_residual), placement(random, rank, is_residual)
    layer = chain(conv(random, channels, filters, window, where, groups), *epilogue(random, (filters, *[1] * rank)))
    layers = [residual(layer), *epilogue(random, ())[:1]] if is_residual else [layer]
    # Only between other layers does a convolution meet channels-last memory that it may overwrite.
    if random.integers(2):
        inner, channels = channels, pick(random, 4, 8)
        doubles = inner % 2 == 0 and not random.integers(3)
        layers[:0] = [pointwise(random, channels, inner // (1 + doubles), rank), *[DOUBLED] * doubles]
        if doubles and random.integers(2):
            layers.insert(2, SHUFFLED)
    layers += pick(
        random,
        [],
        [],
        [small_pool(random, rank)],
        [pointwise(random, filters, channel_count(random), rank)],
        [STRETCHED],
    )
    return image_case(random, chain(*layers), channels, window, where)


def transposed_convolution(random):
    rank, channels, filters = pick(random, 1, 2), channel_count(random), channel_count(random)
    step, length = pick(random, (2, 2), (2, 3), (2, 4), (1, 3), (3, 7), (4, 8))
    weights, crop = samples.weights(random, (filters, channels, *[length] * rank)), pick(random, 0, (length - 1) // 2)
    around = {**plain_placement(rank), "low": (length - 1 - crop,) * rank, "high": (length - 1 - crop,) * rank}

    def spread(array):
        result = np.zeros((*array.shape[:2], *((size - 1) * step + 1 for size in array.shape[2:])))
        result[(..., *[slice(None, None, step)] * rank)] = array
        return result

    layer = Layer(
        f"conv_transpose({weights.shape}, {step}, {crop})",
        lambda x: ops.conv_transpose(x, weights.swapaxes(0, 1), strides=step, low=crop, high=crop),
        lambda x: estimates.conv(x.moved(spread), np.flip(weights, range(2, 2 + rank)), **around),
    )
    return image_case(random, layer, channels, (1,) * rank, plain_placement(rank))


def pooling(random):
    rank = pick(random, 1, 2, 2, 3)
    window, where = placement(random, rank)
    where |= {"low": tuple(min(size, (length - 1) // 2) for size, length in zip(where["low"], window, strict=True))}
    where |= {"high": where["low"], "dilations": (1,) * rank}
    if rank < 3 and not random.integers(5):
        window, where = pick(random, [(5000,), (70, 90)][rank - 1]), {**plain_placement(rank), "strides": (40,) * rank}
    return image_case(random, pool(random, window, where), pick(random, 1, 3, 8, 20), window, where)


def by_last_axis(random, shape, finite=False):
    return samples.activations(random, shape, -1, finite)


def product_sizes(random):
    """Rows, depth and columns."""
    if not random.integers(8):
        return pick(random, 1, 3, 9), pick(random, 5000, 30_000, 140_000), pick(random, 1, 8, 17)
    rows, depth = pick(random, 1, 2, 3, 7, 32, 50, 250), pick(random, 1, 7, 64, 96, 129, 384, 500, 1024, 1536)
    return rows, depth, pick(random, 1, 10, 32, 48, 64, 77, 192, 400)


def dense(random):
    rows, depth, columns = product_sizes(random)
    weights = np.ascontiguousarray(samples.weights(random, (columns, depth)).T)
    layer = Layer(f"dense({weights.shape})", lambda x: x @ weights, lambda x: estimates.matmul(x, weights))
    layers = [*epilogue(random, ())[:1], layer, *epilogue(random, (columns,))]
    return Case(chain(*layers), [(*pick(random, (), (2,)), "rows", depth)], {"rows": (0, rows)}, by_last_axis)


def wide_convolution(random):
    """With channels enough for the inner product and for blocks of the depth."""
    rank, channels, filters = pick(random, 1, 2), pick(random, 97, 128, 192, 448, 1024), pick(random, 50, 96, 200, 1100)
    window, where = (
        placement(random, rank) if channels < 200 and filters < 200 else ((1,) * rank, plain_placement(rank))
    )
    layers = [conv(random, channels, filters, window, where), *epilogue(random, (filters, *[1] * rank))[:2]]
    layers += pick(random, [], [], [small_pool(random, rank)])
    case = image_case(random, chain(*layers), channels, window, where)
    return case._replace(sizes={name: (least, min(usual, least + 11)) for name, (least, usual) in case.sizes.items()})


def product(random):
    (rows, depth, columns), batch = product_sizes(random), pick(random, (), (), (3,))
    flips = random.integers(2, size=2).tolist()

    def turned(operands, turn):
        return [turn(x) if flip else x for x, flip in zip(operands, flips, strict=True)]

    layer = Layer(
        f"product(transposed={flips})",
        lambda *xs: ops.matmul(*turned(xs, lambda x: ops.move_axis(x, -1, -2))),
        lambda *xs: estimates.matmul(*turned(xs, lambda x: x.moved(lambda array: array.swapaxes(-1, -2)))),
    )
    shapes = [(*batch, *axes) for axes in turned([("rows", "depth"), ("depth", "columns")], reversed)]
    return Case(layer, shapes, {"rows": (0, rows), "depth": (0, depth), "columns": (0, columns)}, by_last_axis)


def reduction(random):
    shape = pick(random, (3, 900, 700), (2, 32, 40, 50), (200_000, 5), (5, 200_000), (60, 384), (7, 3, 11), (3, 500, 4))
    axes = tuple(sorted(random.choice(len(shape), random.integers(1, len(shape) + 1), replace=False).tolist()))
    last = tuple(range(int(random.integers(1, len(shape))), len(shape)))
    swap = methodcaller("swapaxes", axes[0], -1)
    layer = pick(
        random,
        Layer(
            f"sum{axes}", lambda x: ops.reduce_sum(x, axes=axes), lambda x: estimates.total(x, lambda a: a.sum(axes))
        ),
        Layer(f"layer_norm{last}", lambda x: ops.layer_norm(x, axes=last), lambda x: estimates.layer_norm(x, last)),
        Layer("softmax", ops.softmax, estimates.softmax),
        Layer(
            f"softmax({axes[0]})",
            lambda x: ops.softmax(x, axis=axes[0]),
            lambda x: estimates.softmax(x.moved(swap)).moved(swap),
        ),
        Layer(
            f"cumulative({axes[0]})",
            lambda x: ops.cumulative(x, axis=axes[0]),
            lambda x: estimates.total(x, lambda array: array.cumsum(axes[0])),
        ),
    )
    sizes = {
        f"axis{axis}": (1, int(size * random.uniform(0.7, 1.3)) if random.integers(2) else size)
        for axis, size in enumerate(shape)
    }
    return Case(layer, [tuple(sizes)], sizes, lambda random, shape: by_last_axis(random, shape, "norm" in layer.text))


def group_norm(random):
    groups, width = pick(random, (1, 16), (4, 8), (24, 1), (3, 5))

    def grouped(shape):
        return shape[0], groups, width * shape[2] * shape[3]

    def estimate(x):
        result = estimates.layer_norm(x.moved(lambda array: array.reshape(grouped(array.shape))), (2,))
        return result.moved(lambda array: array.reshape(x.exact.shape))

    norm = Layer(
        f"group_norm({groups})",
        lambda x: ops.reshape(ops.layer_norm(ops.reshape(x, shape=grouped(x.shape)), axes=2), shape=x.shape),
        estimate,
    )
    sizes = {"batch": (0, 1), "height": (1, int(random.integers(1, 200))), "width": (1, int(random.integers(1, 200)))}
    layer = chain(pointwise(random, 4, 8, 2), pointwise(random, 8, groups * width, 2), norm)
    return Case(
        layer, [("batch", 4, "height", "width")], sizes, lambda *given: samples.activations(*given, finite=True)
    )


def attention(random):
    (heads, shared), depth = pick(random, (1, 1), (4, 4), (6, 2)), pick(random, 8, 20, 32, 64)
    width, is_causal, is_masked = pick(random, depth, depth, 13), random.integers(2), random.integers(2)
    queries = pick(random, 1, 1, 3, 17, 64, 130)
    keys = pick(random, queries, queries + 50, 300, 40_000 // queries)

    # A mask hides the keys past a diagonal, and may also change the other scores.
    reach, noise = pick(random, 0, 100, 10**6), pick(random, 0, 0, 1)

    def build(query, key, value, mask=None):
        if mask:
            ahead = ops.iota(size=key.shape[2]) - ops.unsqueeze(ops.iota(size=query.shape[2]), 1)
            mask = ops.where(ahead > reach, np.float32(-np.inf), mask * noise)
        causal = key.shape[2] - query.shape[2] if is_causal else None
        return ops.attention(query, key, value, mask, scale=depth**-0.5, causal=causal, zero_masked_rows=True)

    def estimate(query, key, value, mask=None):
        key, value = (x.moved(lambda array: array.repeat(heads // shared, 1)) for x in (key, value))
        scores = estimates.matmul(query.mapped(lambda x: x * depth**-0.5), key.moved(lambda a: a.swapaxes(2, 3)))
        scores = scores.plus(mask.exact * noise) if mask else scores
        count, length = scores.exact.shape[2:]
        seen = np.tri(count, length, length - count if is_causal else length, bool)
        seen &= np.tri(count, length, reach if mask else length, bool)
        weights = estimates.softmax(Estimate.of(np.where(seen, scores.exact, -np.inf), scores.slack))
        return estimates.matmul(weights.moved(np.nan_to_num), value)

    shapes = [("batch", heads, "queries", depth), ("batch", shared, "keys", depth), ("batch", shared, "keys", width)]
    return Case(
        Layer(f"attention(causal={is_causal})", build, estimate),
        shapes + [("batch", 1, "queries", "keys")] * is_masked,
        {"batch": (0, pick(random, 1, 2)), "queries": (0, queries), "keys": (1, keys)},
        lambda random, shape: (random.standard_normal(shape) + pick(random, 0, 0, 1)).astype(np.float32),
    )


def recurrent(random):
    (cell, gates), resets_after = pick(random, ("lstm", 4), ("gru", 3)), bool(random.integers(2))
    features, width, directions = pick(random, 5, 32), pick(random, 7, 32, 64, 100, 160), pick(random, 1, 2)
    shapes = [
        (directions, gates * width, features),
        (directions, gates * width, width),
        (directions, 2 * gates * width),
    ]
    inputs, hidden, bias = (random.normal(0, 0.5 / math.sqrt(shape[-1]), shape).astype(np.float32) for shape in shapes)
    options = {
        "cell": cell,
        "direction": ("forward", "bidirectional")[directions - 1],
        "reset_after": resets_after and cell == "gru",
    }

    def run(x, way):
        state = memory = np.zeros((x.shape[1], width))
        states, (input_bias, hidden_bias) = np.zeros((*x.shape[:2], width)), bias[way].reshape(2, -1)
        for step in range(len(x))[:: 1 - 2 * way]:
            fed, kept = (
                np.split(part, gates, 1)
                for part in (x[step] @ inputs[way].T + input_bias, state @ hidden[way].T + hidden_bias)
            )
            first, second, third = (expit(fed[gate] + kept[gate]) for gate in range(3))
            if cell == "lstm":
                memory = third * memory + first * np.tanh(fed[3] + kept[3])
                state = second * np.tanh(memory)
            else:
                reset = (
                    second * kept[2]
                    if resets_after
                    else ((second * state) @ hidden[way].T + hidden_bias)[:, 2 * width :]
                )
                state = (1 - first) * np.tanh(fed[2] + reset) + first * state
            states[step] = state
        return states

    layer = Layer(
        f"recurrent({shapes}, {options})",
        lambda x: ops.recurrent(x, inputs, hidden, bias, **options)[0],
        lambda x: Estimate.of(
            np.concatenate([run(x.exact, way) for way in range(directions)], -1), estimates.TOLERANCE
        ),
    )
    sizes = {"time": (1, pick(random, 1, 6, 30)), "batch": (0, pick(random, 1, 1, 3, 9, 35))}
    return Case(
        layer, [("time", "batch", features)], sizes, lambda random, shape: random.standard_normal(shape, np.float32)
    )


FAMILIES = [
    *[convolution] * 8,
    wide_convolution,
    transposed_convolution,
    pooling,
    dense,
    dense,
    dense,
    product,
    reduction,
    group_norm,
    attention,
    attention,
    recurrent,
]
