"""Random tensors. Each time that a node runs it draws one number, from which all its elements follow."""

from __future__ import annotations

import numpy as np
import onnx

from fusewright import ops
from fusewright.errors import GraphError
from fusewright.frontends.onnx_import.host import Source
from fusewright.frontends.onnx_import.node import OnnxNode
from fusewright.frontends.onnx_import.registry import converts
from fusewright.ir import DType, Shape, Value, composite
from fusewright.ops import randomness


@composite
def random_tensor(
    draw: Value,
    x: Value | None = None,
    *,
    source: Source,
    seed: int,
    shape: Shape,
    dtype: DType,
    parameters: tuple[float, ...] = (),
) -> Value:
    """The result of the `source` node, whose input is `x`. It is one node so that a saved model has that op again."""
    op_type, wide = source.proto.op_type, np.float64 if dtype == np.float64 else np.float32
    key = randomness.key_of(seed, draw)
    if op_type.startswith("RandomNormal"):
        mean, scale = parameters
        return ops.as_dtype(randomness.normal(key, shape, wide) * scale + mean, dtype)
    if op_type.startswith("RandomUniform"):
        low, high = parameters
        return ops.as_dtype(randomness.uniform(key, shape, wide) * (high - low) + low, dtype)
    assert x is not None
    if op_type == "Bernoulli":
        return ops.as_dtype(randomness.uniform(key, shape, np.float64) < ops.as_dtype(x, np.float64), dtype)
    return ops.as_dtype(randomness.multinomial(key, x, shape[1]), dtype)


def _drawn(node: OnnxNode, x: Value | None, shape: Shape, dtype: DType, *parameters: float) -> Value:
    seed = int(np.float32(node.number("seed", 0.0)).view(np.uint32))
    draw = randomness.next_draw(draws=randomness.Draws(is_seeded=node.has("seed")))
    source = Source(onnx.NodeProto.FromString(node.proto.SerializeToString()), node.opset)
    return random_tensor(
        draw, x, source=source, seed=seed, shape=shape, dtype=node.dtype("dtype", dtype), parameters=parameters
    )


def _like(node: OnnxNode, x: Value | None) -> tuple[Shape, DType]:
    return (node.integers("shape"), np.dtype(np.float32)) if x is None else (x.shape, x.dtype)


@converts("RandomNormal", "RandomNormalLike")
def _(node: OnnxNode, x: Value | None = None) -> Value:
    return _drawn(node, x, *_like(node, x), node.number("mean", 0.0), node.number("scale", 1.0))


@converts("RandomUniform", "RandomUniformLike")
def _(node: OnnxNode, x: Value | None = None) -> Value:
    return _drawn(node, x, *_like(node, x), node.number("low", 0.0), node.number("high", 1.0))


@converts("Bernoulli")
def _(node: OnnxNode, chances: Value) -> Value:
    return _drawn(node, chances, chances.shape, chances.dtype)


@converts("Multinomial")
def _(node: OnnxNode, logits: Value) -> Value:
    if logits.rank != 2:
        raise GraphError(f"it needs [batch, classes], but got {logits.type}")
    return _drawn(node, logits, (logits.shape[0], node.integer("sample_size", 1)), np.dtype(np.int32))
