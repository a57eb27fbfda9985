"""Convolutions, pools and normalisations, in either data format."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from fusewright import ops
from fusewright.errors import GraphError, UnsupportedError
from fusewright.frontends.shape_arithmetic import sizes
from fusewright.frontends.tensorflow.conversion import CONVERTERS
from fusewright.frontends.tensorflow.graph_file import SourceNode
from fusewright.frontends.tensorflow_common.windows import (
    Placement,
    channels_first,
    channels_last,
    filters_first,
    group_count,
    placement,
    transposed_conv,
)
from fusewright.ir import Shape, Value

Item = TypeVar("Item")


def _is_channels_first(node: SourceNode) -> bool:
    if (layout := node.option("data_format", "NHWC")) not in ("NHWC", "NCHW", "NDHWC", "NCDHW"):
        raise UnsupportedError(f"the data format {layout} is not supported")
    return layout.startswith("NC")


def _on_image(node: SourceNode, x: Value, function: Callable[[Value], Value]) -> Value:
    """`function` takes and gives channels first, whatever the node's format."""
    return function(x) if _is_channels_first(node) else channels_last(function(channels_first(x)))


def _spatial(node: SourceNode, items: Sequence[Item]) -> tuple[Item, ...]:
    """The entries for the spatial axes, from a list with one for every axis."""
    return tuple(items[2:] if _is_channels_first(node) else items[1:-1])


def _steps(node: SourceNode, name: str, *default: object) -> tuple[int, ...]:
    listed = node.option(name, *default)
    if listed and (listed[0], listed[1 if _is_channels_first(node) else -1]) != (1, 1):
        raise UnsupportedError(f"its {name} must be 1 for the batch and the channels")
    return _spatial(node, listed)


def _is_same(node: SourceNode) -> bool:
    if (padding := node.option("padding")) not in ("SAME", "VALID"):
        raise GraphError(f"the padding {padding!r} is not supported here")
    return padding == "SAME"


def _placement(node: SourceNode, image: Value, window: Shape) -> Placement:
    explicit = node.option("padding") == "EXPLICIT"
    same = not explicit and _is_same(node)
    placed = placement(image.shape[2:], window, same, _steps(node, "strides"), _steps(node, "dilations", ()))
    if explicit:
        amounts = node.option("explicit_paddings")
        if any(amounts[:2] + (amounts[2:4] if _is_channels_first(node) else amounts[-2:])):
            raise UnsupportedError("it cannot pad the batch or the channels")
        placed |= {"low": _spatial(node, amounts[::2]), "high": _spatial(node, amounts[1::2])}
    return placed


@CONVERTERS("Conv2D", "Conv3D", "DepthwiseConv2dNative")
def _conv(node: SourceNode, x: Value, weights: Value) -> Value:
    if node.kind == "DepthwiseConv2dNative":
        weights = ops.reshape(weights, shape=(*weights.shape[:2], 1, -1))
    filters = filters_first(weights)

    def convolve(image: Value) -> Value:
        placed = _placement(node, image, filters.shape[2:])
        return ops.conv(image, filters, groups=group_count(image, filters), **placed)

    return _on_image(node, x, convolve)


@CONVERTERS("Conv2DBackpropInput")
def _transposed_conv(node: SourceNode, shape: Value, weights: Value, x: Value) -> Value:
    listed = sizes(shape)
    space = tuple(listed) if len(listed) == 2 else _spatial(node, listed)
    geometry = _is_same(node), _steps(node, "strides"), _steps(node, "dilations", ())
    return _on_image(node, x, lambda image: transposed_conv(image, filters_first(weights), space, *geometry))


@CONVERTERS("MaxPool", "MaxPool3D", "AvgPool", "AvgPool3D")
def _pool(node: SourceNode, x: Value) -> Value:
    pool, window = ops.max_pool if node.kind.startswith("Max") else ops.average_pool, _steps(node, "ksize")
    return _on_image(node, x, lambda image: pool(image, window=window, **_placement(node, image, window)))


@CONVERTERS("BiasAdd", "BiasAddV1")
def _bias(node: SourceNode, x: Value, bias: Value) -> Value:
    return x + ops.along_axis(bias, 1 if _is_channels_first(node) else -1, x.rank)


@CONVERTERS("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def _batch_norm(node: SourceNode, x: Value, scale: Value, offset: Value, *statistics: Value) -> Value:
    def normalise(image: Value) -> Value:
        image, (mean, variance) = ops.as_dtype(image, scale.dtype), statistics
        if node.option("is_training", True):
            axes = (0, *range(2, image.rank))
            mean = ops.reduce_mean(image, axes=axes)
            deviation = image - ops.along_axis(mean, 1, image.rank)
            variance = ops.reduce_mean(deviation * deviation, axes=axes)
        result = ops.batch_norm(image, scale, offset, mean, variance, epsilon=node.option("epsilon", 1e-4))
        return ops.as_dtype(result, x.dtype)

    return _on_image(node, x, normalise)
