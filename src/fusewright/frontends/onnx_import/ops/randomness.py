"""Random tensors. They are drawn on the host, from a stream that each node keeps from one call to the next."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.host import run_on_host
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import Array, Shape, TensorType, Value


@dataclass(eq=False)
class Draw:
    """Calls the method `distribution`. Without a seed each call starts afresh, so that copies do not agree."""

    distribution: str
    parameters: tuple[float, ...]
    shape: tuple[int, ...]
    stream: np.random.Generator | None

    def __call__(self, x: Array | None = None) -> list[Array]:
        like = np.broadcast_to(0, self.shape) if x is None else x
        return [getattr(self, self.distribution)(self.stream or np.random.default_rng(), like, *self.parameters)]

    def normal(self, stream: np.random.Generator, like: Array, mean: float, scale: float) -> Array:
        return stream.standard_normal(like.shape) * scale + mean

    def uniform(self, stream: np.random.Generator, like: Array, low: float, high: float) -> Array:
        return stream.random(like.shape, np.float32) * (high - low) + low

    def bernoulli(self, stream: np.random.Generator, chances: Array) -> Array:
        return stream.random(chances.shape) < chances

    def multinomial(self, stream: np.random.Generator, logits: Array, samples: int) -> Array:
        weights = np.exp(logits.astype(np.float64) - logits.max(axis=1, keepdims=True))
        rows = [np.searchsorted(totals, stream.random(samples) * totals[-1], "right") for totals in weights.cumsum(1)]
        return np.reshape(rows, (len(logits), samples))


def _drawn(node: OnnxNode, shape: Shape, dtype: DTypeLike, distribution: str, *parameters: float) -> Sequence[Value]:
    stream = np.random.default_rng(int(np.float32(node.number("seed")).view(np.uint32))) if node.has("seed") else None
    draw = Draw(distribution, parameters, node.integers("shape", ()), stream)
    return run_on_host(node, types=[TensorType(node.dtype("dtype", dtype), shape)], run=draw)


def _like(node: OnnxNode, x: Value | None) -> tuple[Shape, DTypeLike]:
    return (node.integers("shape"), np.float32) if x is None else (x.shape, x.dtype)


@converts("RandomNormal", "RandomNormalLike", runs="host")
def _(node: OnnxNode, x: Value | None = None) -> Sequence[Value]:
    return _drawn(node, *_like(node, x), "normal", node.number("mean", 0.0), node.number("scale", 1.0))


@converts("RandomUniform", "RandomUniformLike", runs="host")
def _(node: OnnxNode, x: Value | None = None) -> Sequence[Value]:
    return _drawn(node, *_like(node, x), "uniform", node.number("low", 0.0), node.number("high", 1.0))


@converts("Bernoulli", runs="host")
def _(node: OnnxNode, chances: Value) -> Sequence[Value]:
    return _drawn(node, chances.shape, chances.dtype, "bernoulli")


@converts("Multinomial", runs="host")
def _(node: OnnxNode, logits: Value) -> Sequence[Value]:
    if logits.rank != 2:
        raise GraphError(f"it needs [batch, classes], but got {logits.type}")
    samples = node.integer("sample_size", 1)
    return _drawn(node, (logits.shape[0], samples), np.int32, "multinomial", samples)
