"""Random layers that select, scan, sample or transform, on values with many ties."""

import numpy as np
from fuzzing import estimates, samples
from fuzzing.estimates import Estimate
from fuzzing.layers import Case, Layer, pick
from scipy.ndimage import map_coordinates

from fusewright import ops
from fusewright.ops.sampling import align_regions


def _lines(random, least=1):
    """A shape, its sizes, and the axis of the lines."""
    length = least + int(random.integers(pick(random, 8, 70, 300, 3000)))
    others = [pick(random, 1, 2, 5, 19, 40) for _ in range(pick(random, 0, 1, 1, 2 if length < 300 else 1))]
    sizes = {f"axis{number}": (0, size) for number, size in enumerate(others)}
    shape, axis = list(sizes), int(random.integers(len(others) + 1))
    shape.insert(axis, "length")
    return tuple(shape), sizes | {"length": (least, length)}, axis


def _ordered_case(random, text, build, exact, shape, sizes):
    """Of any dtype. The oracle sees float64, so 64-bit integers are multiples of a power of two."""
    dtype = pick(
        random, np.float32, np.float32, np.float64, np.int8, np.uint8, np.int32, np.uint32, np.int64, np.uint64
    )

    def sample(random, shape):
        if np.dtype(dtype).kind == "f":
            return samples.activations(random, shape).astype(dtype)
        codes = samples.codes(random, shape, np.int8 if np.dtype(dtype).kind == "i" else np.uint8).astype(dtype)
        return codes << dtype(8 * random.integers(codes.itemsize))

    return Case(
        Layer(f"{text} of {dtype}", build, lambda x: Estimate.of(exact(x.exact))), [shape], sizes, sample, dtype
    )


def _order(x, axis, descending):
    """Stable, with NaN as the greatest."""
    keys = np.nan_to_num(x, nan=0, posinf=np.inf, neginf=-np.inf), np.isnan(x) * 1
    return np.lexsort([-key if descending else key for key in keys], axis)


def extreme(random):
    (shape, sizes, axis), name, last = _lines(random), pick(random, "argmax", "argmin"), pick(random, False, True)

    def exact(x):
        find = getattr(np, name)
        return x.shape[axis] - 1 - find(np.flip(x, axis), axis) if last else find(x, axis)

    def build(x):
        return getattr(ops, name)(x, axis=axis, last=last)

    return _ordered_case(random, f"{name}({axis=}, {last=})", build, exact, shape, sizes)


def top_k(random):
    count, largest = pick(random, None, 1, 2, 5, 17, 100, 300), pick(random, False, True)
    shape, sizes, axis = _lines(random, count or 0)

    def build(x):
        if count is None:
            return ops.argsort(x, axis=axis, descending=largest)
        return ops.top_k(x, count=count, axis=axis, largest=largest)[1]

    def exact(x):
        return _order(x, axis, largest)[(*[slice(None)] * axis, slice(count))]

    return _ordered_case(random, f"top_k({count}, {axis=}, {largest=})", build, exact, shape, sizes)


def positions(random):
    (shape, sizes, _), level = _lines(random, 0), pick(random, -3, 0, 2)
    layer = Layer(
        f"positions(x > {level})",
        lambda x: ops.true_positions(ops.flattened(x > level)),
        lambda x: Estimate.of(np.flatnonzero(x.exact > level)),
    )
    return Case(layer, [shape], sizes)


def running_sum(random):
    shape, sizes, axis = _lines(random, 0)
    layer = Layer(
        f"cumulative({axis=})",
        lambda x: ops.cumulative(x, axis=axis),
        lambda x: estimates.total(x, lambda array: np.cumsum(array, axis)),
    )
    return Case(layer, [shape], sizes)


def suppression(random):
    """The corners are whole numbers, so that no overlap is within rounding of the limit."""
    limit, overlap, threshold = (
        pick(random, 0, 1, 20, 2**62),
        pick(random, 0, 0.31415, 0.7071),
        pick(random, None, 0, 15),
    )
    sizes = {"batch": (0, pick(random, 1, 2)), "classes": (0, pick(random, 1, 3)), "boxes": (0, pick(random, 9, 300))}

    def build(boxes, scores):
        levels = (None if level is None else ops.constant(np.float32(level)) for level in (overlap, threshold))
        return ops.non_max_suppression(boxes, scores, ops.constant(limit), *levels)

    def exact(boxes, scores):
        corners, rows = boxes.exact.reshape(*boxes.exact.shape[:2], 2, 2), []
        for image, label in np.ndindex(scores.exact.shape[:2]):
            low, high, line, kept = corners[image].min(1), corners[image].max(1), scores.exact[image, label], []
            areas = (high - low).prod(1)
            for box in _order(line, 0, True):
                common = np.maximum(np.minimum(high[kept], high[box]) - np.maximum(low[kept], low[box]), 0).prod(1)
                covered = (common / (areas[kept] + areas[box] - common) > overlap).any()
                kept += [box] * bool(len(kept) < limit and not covered and (threshold is None or line[box] > threshold))
            rows += [(image, label, box) for box in kept]
        return Estimate.of(np.reshape(rows, (-1, 3)))

    def sample(random, shape):
        x = np.rint(random.standard_normal(shape) * 10).astype(np.float32)
        return np.where(random.random(shape) < 0.01, np.float32(np.nan), x)

    layer = Layer(f"suppression({limit}, {overlap}, {threshold})", build, exact)
    return Case(layer, [("batch", "boxes", 4), ("batch", "classes", "boxes")], sizes, sample)


def gather_elements(random):
    length = pick(random, 1, 70, 300)
    indices = random.integers(-length, length, (1, pick(random, 1, 40, 333)))

    shared = random.integers(2)

    def build(x):
        if shared:
            return ops.gather(x, indices[0], axis=1)
        return ops.gather_elements(x, ops.broadcast_to(indices, shape=(x.shape[0], indices.size)), axis=1)

    layer = Layer(f"gather_elements({indices.size})", build, lambda x: x.moved(lambda array: array[:, indices[0]]))
    return Case(layer, [("rows", length)], {"rows": (0, pick(random, 1, 9, 500))})


def scatter(random):
    rows, count = pick(random, 1, 7, 900), pick(random, 0, 5, 3000)
    indices, reduction = random.integers(-rows, rows, count), pick(random, None, "maximum")

    def exact(x, updates):
        result = x.exact.copy()
        for row, update in zip(indices, updates.exact, strict=True):
            result[row] = np.maximum(result[row], update) if reduction else update
        return Estimate.of(result)

    layer = Layer(f"scatter({reduction})", lambda x, new: ops.scatter(x, indices, new, reduction=reduction), exact)
    return Case(layer, [(rows, "width"), (count, "width")], {"width": (0, pick(random, 1, 20, 130))}, _finite)


def antialiased_resize(random):
    sizes = pick(random, 1, 7, 40), pick(random, 1, 9, 70)

    def resized(array):
        for axis, size in enumerate(sizes, 1):
            length = array.shape[axis]
            taps = np.arange(-length, 2 * length)
            distances = np.abs(taps - ((np.arange(size)[:, None] + 0.5) * length / size - 0.5))
            weights = np.maximum(1 - distances * min(size / length, 1), 0)
            picked = np.moveaxis(array.take(taps.clip(0, length - 1), axis), axis, -1)
            array = np.moveaxis(picked @ (weights / weights.sum(1, keepdims=True)).T, -1, axis)
        return array

    layer = Layer(
        f"antialiased_resize{sizes}",
        lambda x: ops.resize(x, axes=(1, 2), sizes=sizes, mode="linear", antialias=True),
        lambda x: estimates.total(x, resized),
    )
    lengths = {name: (1, int(random.integers(1, 300))) for name in ("height", "width")}
    return Case(layer, [(2, *lengths)], lengths, _finite)


def _image_sizes(random):
    sizes = {"batch": (1, pick(random, 1, 2)), "channels": (1, pick(random, 1, 3, 17, 40))}
    return sizes | {name: (1, int(random.integers(1, 20))) for name in ("height", "width")}


def _finite(random, shape):
    return samples.activations(random, shape, finite=True)


def _interpolated(image, rows, columns, order=1, mode="nearest"):
    return np.array([map_coordinates(plane, [rows, columns], order=order, mode=mode) for plane in image])


def sampling(random):
    """The places are odd multiples of 1/16, so that their weights are exact and the nearest pixel is clear."""
    order, padding = pick(random, 0, 1, 1), pick(random, "zeros", "border", "reflection")
    places = (random.integers(-60, 200, (2, pick(random, 1, 17, 150))) / 8 + 1 / 16).astype(np.float32)
    mode = {"zeros": "grid-constant", "border": "nearest", "reflection": "reflect"}[padding]

    def build(x):
        spread = [ops.broadcast_to(along, shape=(x.shape[0], along.size)) for along in places]
        return ops.sample(x, spread, ("nearest", "linear")[order], padding)

    def estimate(x):
        return estimates.total(x, lambda array: np.array([_interpolated(item, *places, order, mode) for item in array]))

    sizes = _image_sizes(random)
    return Case(Layer(f"sample({order}, {padding}, {places.shape})", build, estimate), [tuple(sizes)], sizes, _finite)


def regions(random):
    """Each bin is as many pixels wide as it has samples, so that their places are exact."""
    bins, fixed, count = (pick(random, 1, 2), pick(random, 1, 3, 17)), pick(random, 0, 2), pick(random, 1, 6)
    starts = (random.integers(-80, 80, (2, count)) / 8 + 1 / 16).astype(np.float32)
    pitches = np.full((2, count), fixed) if fixed else random.choice([0, 1, 2, 5, 60], (2, count))
    extents = (pitches * np.array(bins)[:, None]).astype(np.float32)

    def pooled(x):
        result = np.zeros((count, x.shape[1], *bins))
        for region, *at in np.ndindex(count, *bins):
            spans = zip(starts[:, region], pitches[:, region], at, x.shape[2:], strict=True)
            axes = [(start + pitch * number + np.arange(pitch) + 0.5, size) for start, pitch, number, size in spans]
            grid = np.meshgrid(*(along[(along >= -1) & (along <= size)] for along, size in axes))
            total = _interpolated(x[0], *map(np.ravel, grid)).sum(1)
            result[region, :, at[0], at[1]] = total / max(pitches[:, region].prod(), 1)
        return result

    def build(x):
        return align_regions(x, np.zeros(count, np.int64), *starts, *extents, bins=bins, samples=fixed, mode="avg")

    sizes, layer = _image_sizes(random), Layer(f"regions({bins}, {fixed})", build, lambda x: estimates.total(x, pooled))
    return Case(layer, [tuple(sizes)], sizes, _finite)


def fourier(random):
    length = pick(random, 1, 2, 9, 16, 77, 130, 400, 1024, 8192, int(random.integers(1, 200)))

    def estimate(real, imaginary):
        spectrum = np.fft.fft(real.exact + 1j * imaginary.exact)
        slack = 1e-13 * (real.size + imaginary.size).sum(1, keepdims=True)
        return Estimate.of(np.stack([spectrum.real, spectrum.imag], -1), slack[..., None])

    layer = Layer("fourier_transform", lambda *parts: ops.stack(ops.fourier_transform(*parts), -1), estimate)
    return Case(layer, [("rows", "length")] * 2, {"rows": (0, pick(random, 1, 3, 19)), "length": (1, length)}, _finite)


FAMILIES = [
    extreme,
    top_k,
    positions,
    running_sum,
    suppression,
    gather_elements,
    scatter,
    antialiased_resize,
    sampling,
    regions,
    fourier,
]
