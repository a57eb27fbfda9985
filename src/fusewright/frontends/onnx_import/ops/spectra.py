"""Fourier transforms, their windows, and the mel scale."""

from __future__ import annotations

import math
from functools import partial, reduce

import numpy as np

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.node import Branch, Converted, OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import Value
from fusewright.ops.fourier import Complex, cut_or_padded, fourier_transform
from fusewright.ops.movement import normal_axis


def _parts(x: Value) -> Complex:
    """The real and imaginary parts of a tensor whose last axis holds the first, or both."""
    if x.rank < 2 or x.shape[-1] == 0 or (isinstance(x.shape[-1], int) and x.shape[-1] > 2):
        raise GraphError(f"the last axis of {x.type} must hold one or two parts")
    if x.shape[-1] == 1:
        return ops.as_dtype(ops.squeeze(x, -1), np.float64), ops.full(x.shape[:-1], 0, np.float64)
    x = cut_or_padded(ops.as_dtype(x, np.float64), 2)
    return ops.gather(x, np.int64(0), axis=-1), ops.gather(x, np.int64(1), axis=-1)


def _spectrum(real: Value, imaginary: Value, inverse: bool, onesided: bool) -> list[Value]:
    bins = real.shape[-1] // 2 + 1 if onesided else real.shape[-1]
    return [ops.slice_axis(part, -1, 0, bins) for part in fourier_transform(real, imaginary, inverse)]


@converts("DFT")
def _(node: OnnxNode, x: Value, length_input: Value | None = None, axis_input: Value | None = None) -> Converted:
    node.ignore("inverse", "onesided")  # `_along` reads them, perhaps only inside a branch.
    if axis_input is None:
        return _along(node, x, length_input, axis=node.integer("axis", 1 if node.opset < 20 else -2))
    if (known := node.known(axis_input)) is not None:
        return _along(node, x, length_input, axis=known.item())
    chosen = ops.checked_index(ops.checked_index(ops.reshape(axis_input, shape=()), size=x.rank), size=x.rank - 1)

    def from_axis(axis: int, *_: object) -> Converted:
        """Each axis has a branch of its own, since the result's shape depends on it."""
        if axis >= x.rank - 2:
            return _along(node, x, length_input, axis=axis)
        return Branch(ops.equal(chosen, axis), partial(_along, axis=axis), partial(from_axis, axis + 1))

    return from_axis(0)


def _along(node: OnnxNode, x: Value, length_input: Value | None = None, *_: Value, axis: int) -> Value:
    axis = normal_axis(axis, x.rank)
    inverse, onesided = node.flag("inverse"), node.flag("onesided")
    mirrored = inverse and onesided
    length = node.size(length_input) if length_input else 2 * (x.shape[axis] - 1) if mirrored else x.shape[axis]
    real, imaginary = (
        cut_or_padded(ops.move_axis(part, axis, -1), length // 2 + 1 if mirrored else length) for part in _parts(x)
    )
    if mirrored:
        bins = ops.iota(size=length)
        real, imaginary = (ops.gather(part, ops.minimum(bins, length - bins), axis=-1) for part in (real, imaginary))
        parts = _spectrum(real, ops.where(bins * 2 > length, -imaginary, imaginary), True, False)[:1]
    else:
        parts = _spectrum(real, imaginary, inverse, onesided)
    return ops.stack([ops.move_axis(ops.as_dtype(part, x.dtype), -1, axis) for part in parts], -1)


@converts("STFT")
def _(
    node: OnnxNode, x: Value, step_input: Value, window: Value | None = None, length_input: Value | None = None
) -> Value:
    x = ops.unsqueeze(x, 2) if x.rank == 2 else x  # PyTorch leaves out the last axis of a real signal.
    length = node.size(length_input) if length_input else window.size if window else x.shape[1]
    step = node.size(step_input)
    if step == 0:
        raise GraphError("the step between frames must be positive")
    places = ops.unsqueeze(ops.iota(size=(x.shape[1] - length) // step + 1) * step, 1) + ops.iota(size=length)
    real, imaginary = (ops.gather(part, places, axis=1) for part in _parts(x))
    if window is not None:
        weights = ops.as_dtype(ops.assume_shape(window, shape=(length,)), np.float64)
        real, imaginary = real * weights, imaginary * weights
    if x.shape[-1] == 1:  # Said outright, so that `streaming` and the rules can see it.
        imaginary = ops.full(real.shape, 0, np.float64)
    parts = _spectrum(real, imaginary, False, node.flag("onesided", True))
    return ops.stack([ops.as_dtype(part, x.dtype) for part in parts], -1)


@converts("HannWindow", "HammingWindow", "BlackmanWindow")
def _(node: OnnxNode, size_input: Value) -> Value:
    hamming = (node.number("alpha", 0.54), -node.number("beta", 0.46)) if node.opset >= 29 else (25 / 46, -21 / 46)
    terms = {"HannWindow": (0.5, -0.5), "HammingWindow": hamming, "BlackmanWindow": (0.42, -0.5, 0.08)}[node.op_type]
    size = node.size(size_input)
    angles = (
        ops.as_dtype(ops.iota(size=size), np.float64)
        * (2 * math.pi)
        / (size if node.flag("periodic", True) else size - 1)
    )
    window = reduce(ops.add, (ops.cos(angles * order) * weight for order, weight in enumerate(terms[1:], 1))) + terms[0]
    return ops.as_dtype(window, node.dtype("output_datatype", np.float32))


@converts("MelWeightMatrix")
def _(node: OnnxNode, bands_input: Value, length_input: Value, rate: Value, lowest: Value, highest: Value) -> Value:
    bands, length = node.size(bands_input), node.size(length_input)
    low, high = (ops.log1p(ops.as_dtype(hertz, np.float64) / 700) for hertz in (lowest, highest))
    hertz = ops.expm1(ops.as_dtype(ops.iota(size=bands + 2), np.float64) * ((high - low) / (bands + 2)) + low) * 700
    edges = ops.floor(hertz * (length + 1) / ops.as_dtype(rate, np.float64))
    left, centre, right = (ops.slice_axis(edges, 0, start, start + bands) for start in range(3))
    bins = ops.unsqueeze(ops.as_dtype(ops.iota(size=length // 2 + 1), np.float64), 1)
    slopes = ops.where(bins < centre, (bins - left) / (centre - left), (right - bins) / (right - centre))
    weights = ops.where(ops.equal(bins, centre), 1, ops.maximum(slopes, 0))
    return ops.as_dtype(weights, node.dtype("output_datatype", np.float32))
