"""Products, convolutions, pools and normalisations, in either data format."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fusewright import ops
from fusewright.errors import GraphError, UnsupportedError
from fusewright.frontends.tensorflow.conversion import converts
from fusewright.frontends.tensorflow.graph_file import SourceNode
from fusewright.frontends.tensorflow_common.contents import permuted, sizes
from fusewright.frontends.tensorflow_common.windows import (
    channels_first,
    channels_last,
    group_count,
    placement,
    transposed_conv,
)
from fusewright.ir import Shape, Value


def _is_channels_first(node: SourceNode) -> bool:
    return node.attribute("data_format", "NHWC").startswith("NC")


def _on_image(node: SourceNode, x: Value, function: Callable[[Value], Value]) -> Value:
    """`function` takes and gives channels first, whatever the node's format."""
    return function(x) if _is_channels_first(node) else channels_last(function(channels_first(x)))


def _spatial(node: SourceNode, items: Any) -> Any:
    """The entries for the spatial axes, from a list with one for every axis."""
    return items[2:] if _is_channels_first(node) else items[1:-1]


def _steps(node: SourceNode, name: str, *default: Any) -> tuple[int, ...]:
    listed = node.attribute(name, *default)
    if listed and (listed[0], listed[1 if _is_channels_first(node) else -1]) != (1, 1):
        raise UnsupportedError(f"its {name} must be 1 for the batch and the channels")
    return _spatial(node, listed)


def _is_same(node: SourceNode) -> bool:
    if (padding := node.attribute("padding")) not in ("SAME", "VALID"):
        raise GraphError(f"the padding {padding!r} is not supported here")
    return padding == "SAME"


def _placement(node: SourceNode, image: Value, window: Shape) -> dict[str, Any]:
    explicit = node.attribute("padding") == "EXPLICIT"
    same = not explicit and _is_same(node)
    placed = placement(image.shape[2:], window, same, _steps(node, "strides"), _steps(node, "dilations", ()))
    if explicit:
        amounts = node.attribute("explicit_paddings")
        placed |= {"low": _spatial(node, amounts[::2]), "high": _spatial(node, amounts[1::2])}
    return placed


def _filters(weights: Value) -> Value:
    return permuted(weights, weights.rank - 1, weights.rank - 2, *range(weights.rank - 2))


@converts("Conv2D", "Conv3D", "DepthwiseConv2dNative")
def _conv(node: SourceNode, x: Value, weights: Value) -> Value:
    if node.kind == "DepthwiseConv2dNative":
        weights = ops.reshape(weights, shape=(*weights.shape[:2], 1, -1))
    filters = _filters(weights)

    def convolve(image: Value) -> Value:
        placed = _placement(node, image, filters.shape[2:])
        return ops.conv(image, filters, groups=group_count(image, filters), **placed)

    return _on_image(node, x, convolve)


@converts("Conv2DBackpropInput")
def _transposed_conv(node: SourceNode, shape: Value, weights: Value, x: Value) -> Value:
    listed = sizes(shape)
    space = listed if len(listed) == 2 else _spatial(node, listed)
    geometry = _is_same(node), _steps(node, "strides"), _steps(node, "dilations", ())
    return _on_image(node, x, lambda image: transposed_conv(image, _filters(weights), space, *geometry))


@converts("MaxPool", "MaxPool3D", "AvgPool", "AvgPool3D")
def _pool(node: SourceNode, x: Value) -> Value:
    pool, window = ops.max_pool if node.kind.startswith("Max") else ops.average_pool, _steps(node, "ksize")
    return _on_image(node, x, lambda image: pool(image, window=window, **_placement(node, image, window)))


@converts("BiasAdd", "BiasAddV1")
def _bias(node: SourceNode, x: Value, bias: Value) -> Value:
    return x + ops.along_axis(bias, 1 if _is_channels_first(node) else -1, x.rank)


@converts("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def _batch_norm(node: SourceNode, x: Value, scale: Value, offset: Value, *statistics: Value) -> Value:
    def normalise(image: Value) -> Value:
        image, (mean, variance) = ops.as_dtype(image, scale.dtype), statistics
        if node.attribute("is_training", True):
            axes = (0, *range(2, image.rank))
            mean = ops.reduce_mean(image, axes=axes)
            deviation = image - ops.along_axis(mean, 1, image.rank)
            variance = ops.reduce_mean(deviation * deviation, axes=axes)
        result = ops.batch_norm(image, scale, offset, mean, variance, epsilon=node.attribute("epsilon", 1e-4))
        return ops.as_dtype(result, x.dtype)

    return _on_image(node, x, normalise)


@converts("LRN")
def _local_response_norm(node: SourceNode, x: Value) -> Value:
    radius = node.attribute("depth_radius", 5)
    squares = ops.reshape(x * x, shape=(-1, 1, x.shape[-1]))
    total = ops.reshape(ops.sum_pool(squares, window=2 * radius + 1, low=radius, high=radius), shape=x.shape)
    return x / (total * node.attribute("alpha", 1.0) + node.attribute("bias", 1.0)) ** node.attribute("beta", 0.5)


@converts("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def _matmul(node: SourceNode, a: Value, b: Value) -> Value:
    flags = ("transpose_a", "transpose_b") if node.kind == "MatMul" else ("adj_x", "adj_y")
    pairs = zip((a, b), flags, strict=True)
    return ops.matmul(*(ops.move_axis(x, -1, -2) if node.attribute(flag, False) else x for x, flag in pairs))
