"""Random tensors. They are drawn on the host, from a stream that each node keeps from one call to the next."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.host import run_on_host
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import Array, Shape, TensorType, Value


@dataclass(eq=False)
class Draw:
    """Calls the method `distribution`. Without a seed each call starts afresh, so that copies do not agree."""

    distribution: str
    parameters: tuple[Any, ...]
    shape: Any
    stream: np.random.Generator | None

    def __call__(self, x: Any = None) -> list[Array]:
        return [getattr(self, self.distribution)(self.stream or np.random.default_rng(), x, *self.parameters)]

    def normal(self, stream: np.random.Generator, x: Any, mean: float, scale: float) -> Any:
        return stream.standard_normal(self.shape if x is None else x.shape) * scale + mean

    def uniform(self, stream: np.random.Generator, x: Any, low: float, high: float) -> Any:
        return stream.random(self.shape if x is None else x.shape, np.float32) * (high - low) + low

    def bernoulli(self, stream: np.random.Generator, chances: Array) -> Any:
        return stream.random(chances.shape) < chances

    def multinomial(self, stream: np.random.Generator, logits: Array, samples: int) -> Any:
        weights = np.exp(logits.astype(np.float64) - logits.max(axis=1, keepdims=True))
        rows = [np.searchsorted(totals, stream.random(samples) * totals[-1], "right") for totals in weights.cumsum(1)]
        return np.reshape(rows, (len(logits), samples))


def _drawn(node: OnnxNode, shape: Shape, dtype: Any, distribution: str, *parameters: Any) -> Sequence[Value]:
    seed, type = node.attribute("seed", None), TensorType(node.dtype("dtype", dtype), shape)
    stream = None if seed is None else np.random.default_rng(int(np.float32(seed).view(np.uint32)))
    draw = Draw(distribution, parameters, node.attribute("shape", None), stream)
    return run_on_host(node, types=[type], run=draw)


def _like(node: OnnxNode, x: Value | None) -> tuple[Shape, Any]:
    return (node.attribute("shape"), np.float32) if x is None else (x.shape, x.dtype)


@converts("RandomNormal", "RandomNormalLike")
def _(node: OnnxNode, x: Value | None = None) -> Sequence[Value]:
    return _drawn(node, *_like(node, x), "normal", node.attribute("mean", 0.0), node.attribute("scale", 1.0))


@converts("RandomUniform", "RandomUniformLike")
def _(node: OnnxNode, x: Value | None = None) -> Sequence[Value]:
    return _drawn(node, *_like(node, x), "uniform", node.attribute("low", 0.0), node.attribute("high", 1.0))


@converts("Bernoulli")
def _(node: OnnxNode, chances: Value) -> Sequence[Value]:
    return _drawn(node, chances.shape, chances.dtype, "bernoulli")


@converts("Multinomial")
def _(node: OnnxNode, logits: Value) -> Sequence[Value]:
    if logits.rank != 2:
        raise GraphError(f"it needs [batch, classes], but got {logits.type}")
    samples = node.attribute("sample_size", 1)
    return _drawn(node, (logits.shape[0], samples), np.int32, "multinomial", samples)
